"""Fingerprints each model that the server loads."""

import math
import threading
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.server import ModelProvider
from mlx_lm.utils import _download, hf_repo_to_path
from rekindle_store import Announcement, DeclinedError, Store, fingerprint, weights_digest

from .layout import Layout

_STATE_FORMAT = 1
_DEFAULT = "default_model"


class Provider(ModelProvider):
    """The server's model loader, which also tells the proxy what it has loaded."""

    def __init__(
        self, cli_args: Namespace, store: Store, announcement: Announcement, version: str, disk_bits: int
    ) -> None:
        super().__init__(cli_args)
        self.digest = ""
        self.layouts: list[Layout] = []  # none if the model is declined; with --kv-bits, a second for long prompts
        self.started = threading.Event()
        self._store = store
        self._announcement = announcement
        self._version = version
        self._disk_bits = disk_bits

    def layout_for(self, tokens: int) -> Layout:
        """The layout that the server's cache has at this length."""
        return self.layouts[-1 if tokens >= self.cli_args.quantized_kv_start else 0]

    def load_default(self) -> None:
        """Loads the model of --model, if there is one."""
        try:
            super().load_default()
            if self.model is None:
                self._store.announce(self._announcement)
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
        return super().load(model_path, adapter_path, draft_model_path)

    def _load(self, model_path: str, adapter_path: str | None = None, draft_model_path: str | None = None) -> None:
        self.digest, self.layouts, declined = "", [], ""
        began = time.time() if Path(model_path).exists() else math.inf  # a download is part of loading
        super()._load(model_path, adapter_path, draft_model_path)
        try:
            if self.is_distributed or draft_model_path:
                raise DeclinedError("it is distributed" if self.is_distributed else "a draft model shares its cache")
            folder = Path(model_path) if Path(model_path).exists() else hf_repo_to_path(model_path)
            adapter = adapter_path and weights_digest(Path(adapter_path))
            self.digest = fingerprint(_STATE_FORMAT, self._version, weights_digest(folder, began), adapter)
            self.layouts = self._learn_layouts()
        except DeclinedError as error:
            declined = str(error)
        except Exception as error:  # the model still serves
            declined = f"the plugin does not understand its cache: {error!r}"
        self._store.announce(
            replace(
                self._announcement,
                model=model_path,
                fingerprints=[layout.fingerprint for layout in self.layouts],
                lossy=any(layout.codec.bits for layout in self.layouts),
                declined=declined,
            )
        )

    def _learn_layouts(self) -> list[Layout]:
        sample = make_prompt_cache(self.model)
        mx.eval(self.model(mx.array([[0, 0]]), cache=sample))
        layouts = [Layout(sample, self.digest, self._disk_bits)]
        options = self.cli_args
        if options.kv_bits:
            quantized = list(sample)
            maybe_quantize_kv_cache(quantized, 0, options.kv_group_size, options.kv_bits)
            layouts.append(Layout(quantized, fingerprint(self.digest, options.kv_bits, options.kv_group_size), 0))
        return layouts
