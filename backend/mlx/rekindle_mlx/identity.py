"""What shapes a model's KV on MLX, apart from how one machine rounds.

No version is part of it. The source that computes the KV is, so the KV outlives an upgrade that leaves that alone.
"""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from rekindle_store import Identity, Sample, digest_trait

from .layout import Layout, PromptCache, members

_SUMS, _GROUPS, _WITHIN = 64, 4, 0.25
_VALUES_OF_AN_ARRAY = 1 << 14  # a recurrent state can have millions
_CACHES = "mlx_lm.models.cache"


def describe(
    traits: dict[str, str], networks: Sequence[Any], layouts: Sequence[Layout], sample: PromptCache
) -> Identity:
    """Completes a server's own traits. `sample` is a cache that holds the same few tokens at every start."""
    traits = traits | {"KV layout": digest_trait([layout.description for layout in layouts])}
    if bits := layouts[0].codec.bits:
        traits["KV type on disk"] = f"{bits} bits"
    # Plain rows are copied as they are. All else is kept in the form that the cache's own class gives it.
    has_plain_rows = "KV type" not in traits and not layouts[0].has_snapshots
    try:
        modules = {type(module).__module__ for network in networks for module in network.modules()}
        traits["model code"] = digest_trait(_sources(modules if has_plain_rows else modules | {_CACHES}))
        return Identity(traits, known=True, probe=list(_probe(sample)))
    except Exception as error:  # its KV is still kept, under its exact fingerprint
        return Identity(traits, why_unknown=f"its code or its probe cannot be read ({type(error).__name__})")


def _sources(names: set[str]) -> dict[str, str]:
    """The modules' text, and that of those beside them whose functions they use. MLX's own layers only round."""
    texts: dict[str, str] = {}
    waiting = [name for name in names if name.split(".")[0] != "mlx"]
    while waiting:
        if (name := waiting.pop()) in texts:
            continue
        module = sys.modules.get(name) or import_module(name)
        texts[name] = Path(getattr(module, "__file__", "")).read_text(encoding="utf-8")
        used = (
            each.__name__ if type(each) is type(sys) else getattr(each, "__module__", "")
            for each in vars(module).values()
        )
        waiting += [each for each in used if isinstance(each, str) and ".models." in each and each != _CACHES]
    return texts


def _probe(sample: PromptCache) -> Iterator[Sample]:
    """Sketches the layers in a few groups. Each value goes, with a sign, into one of a few sums."""
    layers = members(sample)
    groups = min(len(layers), _GROUPS)
    for group in range(groups):
        states = [layer.state for layer in layers[group * len(layers) // groups : (group + 1) * len(layers) // groups]]
        arrays = [each for _, each in tree_flatten(states) if isinstance(each, mx.array)]
        arrays = [each[:, :, :2] if each.ndim == 4 else each for each in arrays]  # some versions include spare rows
        parts = [np.array(array.flatten()[:_VALUES_OF_AN_ARRAY].astype(mx.float32)) for array in arrays if array.size]
        values = np.concatenate([np.zeros(0), *parts])
        mixed = np.arange(1, len(values) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = ((mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(57)).astype(np.int64)
        yield Sample(_WITHIN, Sample.rounded(np.bincount(mixed >> 1, values * (1 - 2 * (mixed & 1)), _SUMS).tolist()))
