"""Fingerprints each model that the server loads."""

import threading
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.server import ModelProvider
from mlx_lm.utils import _download
from rekindle_store import DeclinedError, digest_trait, fingerprint

from .layout import Layout, PromptCache
from .model import Model, Weights

_STATE_FORMAT = 1
_DEFAULT = "default_model"


class Provider(ModelProvider):
    """The server's model loader, which tells `serve` of each model that it has loaded."""

    def __init__(self, cli_args: Namespace, version: str, disk_bits: int, serve: Callable[[Model], None]) -> None:
        super().__init__(cli_args)
        self.started = threading.Event()
        self._version = version
        self._disk_bits = disk_bits
        self._serve = serve
        self._served = Model()

    def load_default(self) -> None:
        """Loads the model of --model, if there is one."""
        try:
            super().load_default()
            if self.model is None:
                self._serve(Model())
        finally:
            self.started.set()

    def load(self, model_path: str, adapter_path: str | None = None, draft_model_path: str | None = None) -> Any:
        """Keeps the loaded model when a request names one that cannot be had.

        A bare name such as "gpt-4o" is neither a folder nor a repository: it gets the default model.
        """
        loaded = self.model_key[0] if self.model_key else None
        if (
            model_path not in (_DEFAULT, self.cli_args.model, loaded)
            and not (Path(model_path) / "config.json").exists()
        ):
            if "/" not in model_path and self.cli_args.model:
                model_path = _DEFAULT
            else:
                try:
                    _download(model_path)
                except Exception as error:
                    raise ValueError(
                        f"no model {model_path!r} here or on the Hugging Face Hub; "
                        "map the name with `models` in rekindle's config"
                    ) from error
        if adapter_path and model_path == _DEFAULT:  # under that name the server would answer without the adapter
            model_path = self.cli_args.model or _DEFAULT
        return super().load(model_path, adapter_path, draft_model_path)

    def reset(self) -> None:
        """Lets go of the weights."""
        super().reset()
        self._served.network, self._served.layouts = None, []

    def _load(self, model_path: str, adapter_path: str | None = None, draft_model_path: str | None = None) -> None:
        weights, draft = Weights(model_path), [Weights(draft_model_path)] if draft_model_path else []
        adapter = Weights(adapter_path) if adapter_path else None
        super()._load(model_path, adapter_path, draft_model_path)
        model = self._served = Model(model_path, self.model, self.model_key, self.is_batchable)
        model.quantized_from, model.has_draft = self.cli_args.quantized_kv_start, self.draft_model is not None
        with model.declining():
            if self.is_distributed:
                raise DeclinedError("it is distributed")
            parts = weights.digest, adapter and adapter.digest, *(each.digest for each in draft)
            digest = fingerprint(_STATE_FORMAT, self._version, *parts)
            model.key += (digest,)
            sample = self._learn_layouts(model, digest)
            traits = {"state format": str(_STATE_FORMAT)}
            if adapter:
                traits["adapter"] = digest_trait(adapter.digest)
            if draft:
                traits["draft model"] = digest_trait(draft[0].digest)
            if len(model.layouts) > 1:
                traits["KV type"] = f"{self.cli_args.kv_bits} bits in groups of {self.cli_args.kv_group_size}"
            model.learn_identity(weights, traits, sample, *([self.draft_model] if draft else []))
        self._serve(model)

    def _learn_layouts(self, model: Model, digest: str) -> PromptCache:
        sample: PromptCache = []  # the server joins the two models' layers in one list
        for network in (self.model,) if self.draft_model is None else (self.model, self.draft_model):
            layers = make_prompt_cache(network)
            mx.eval(network(mx.array([[0, 0]]), cache=layers))
            sample += layers
        model.learn_layout(sample, digest, self._disk_bits)
        model.new_cache = lambda: make_prompt_cache(model.network)
        options = self.cli_args
        if self.draft_model is not None:
            if model.has_snapshots:
                raise DeclinedError("mlx-lm cannot take back a draft's tokens from recurrent or sliding-window layers")
        elif options.kv_bits:  # with a draft model, the cache that the server keeps is never the quantized one
            start, group, bits = options.quantized_kv_start, options.kv_group_size, options.kv_bits
            model.after_step = lambda cache: maybe_quantize_kv_cache(cache, start, group, bits)
            quantized = list(sample)
            maybe_quantize_kv_cache(quantized, 0, options.kv_group_size, options.kv_bits)
            if not model.layouts[0].fits(quantized):  # mlx-lm leaves a CacheList as it is, and recurrent layers
                model.layouts.append(Layout(quantized, fingerprint(digest, options.kv_bits, options.kv_group_size), 0))
        return sample
