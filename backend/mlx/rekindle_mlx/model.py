"""A loaded model, as the store knows it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_lm.utils import hf_repo_to_path
from rekindle_store import Announcement, DeclinedError, Identity, digest_trait, weights_digest, with_lineage

from .identity import describe
from .layout import Layout, PromptCache
from .legacy import earlier_layouts


@dataclass
class Model:
    """The model that requests are served by, and the formats of its KV."""

    name: str = ""
    network: Any = None
    key: tuple[object, ...] = ()  # tells it from the other models that have been in this memory
    can_batch: bool = False
    has_draft: bool = False  # the engine then prefills in its own way, which cannot be stopped between batches
    layouts: list[Layout] = field(default_factory=list)  # none if it is declined
    earlier_layouts: list[Layout] = field(default_factory=list)  # what earlier releases stored it as
    quantized_from: int = 0  # with a quantized live cache, the length from which the last layout holds
    declined: str = ""
    # The engine's own ways to begin a cache, and to quantize one that has grown.
    new_cache: Callable[[], PromptCache] = list
    after_step: Callable[[PromptCache], None] = lambda _: None
    identity: Identity = field(default_factory=Identity)

    @property
    def has_snapshots(self) -> bool:
        """Whether its cache may be one that cannot be cut back to a prefix."""
        return not self.layouts or self.layouts[0].has_snapshots

    def learn_layout(self, sample: PromptCache, digest: str, disk_bits: int) -> None:
        """Takes its formats from a cache that holds a few tokens."""
        self.layouts = [Layout(sample, digest, disk_bits)]
        self.earlier_layouts = earlier_layouts(self.layouts[0], sample, digest, disk_bits)

    def learn_identity(self, weights: "Weights", traits: dict[str, str], sample: PromptCache, *drafts: Any) -> None:
        """Runs once it has all its layouts. `traits` are what its server adds to the weights."""
        traits = traits | {"weights": digest_trait(weights.digest)}
        identity = describe(traits, (self.network, *drafts), self.layouts + self.earlier_layouts, sample)
        self.identity = with_lineage(identity, weights.folder, weights.digest)
        if "adapter" in traits:  # clients choose adapters by the request, so each is a model of its own
            self.identity = replace(self.identity, lineage=digest_trait(self.identity.lineage, traits["adapter"]))

    def layout_for(self, tokens: int) -> Layout:
        """The layout that the engine's cache has at this length."""
        return self.layouts[-1 if tokens >= self.quantized_from else 0]

    @contextmanager
    def declining(self) -> Iterator[None]:
        """Takes any error as the reason to keep no KV. The model still serves."""
        try:
            yield
        except DeclinedError as error:
            self.declined = str(error)
        except Exception as error:
            self.declined = f"the plugin does not understand its cache: {error!r}"
        if self.declined:
            self.layouts, self.earlier_layouts = [], []

    def announced(self, engine: Announcement) -> Announcement:
        """What to tell the proxy while this model serves."""
        return replace(
            engine,
            model=self.name,
            fingerprints=[layout.fingerprint for layout in self.layouts + self.earlier_layouts],
            lossy=any(layout.codec.bits for layout in self.layouts),
            declined=self.declined,
            identity=self.identity,
            ahead="" if self.has_draft else "ask",
            recomputes=True,
        )


class Weights:
    """A folder or a Hugging Face name. Make it before loading, so that a change during the load shows."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._began = time.time() if Path(name).exists() else math.inf  # a download is part of loading

    @property
    def folder(self) -> Path:
        """Where its files are, once they have been loaded."""
        return Path(self._name) if Path(self._name).exists() else Path(hf_repo_to_path(self._name))

    @cached_property
    def digest(self) -> str:
        """Hashes the files that were loaded."""
        return weights_digest(self.folder, self._began)
