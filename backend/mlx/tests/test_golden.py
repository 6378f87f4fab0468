"""The keys and bytes that releases have stored. If one of these moves, users' stores stop hitting: never update it.

A fingerprint hashes the printed form of classes and fields, so even a rename can move it. This file runs with each
engine's Python, and goes through that engine's own way of fingerprinting a model.
"""

import hashlib
import json
import tempfile
import unittest
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from rekindle_mlx.model import Model, Weights
from stub import CACHES, Network

ENGINE = "vllm-mlx" if find_spec("vllm_mlx") else "mlx"
TOKENS = list(range(1, 151))  # two whole blocks and a short one


def mlx_lm_model(folder, network, disk_bits=0, *, kv_bits=None, adapter=None, draft=None):
    from mlx_lm.server import ModelProvider
    from rekindle_mlx.provider import Provider

    def load(provider, *key):
        provider.model_key, provider.model, provider.draft_model = key, network, draft and network

    options = Namespace(model=folder, adapter_path=None, draft_model=None, trust_remote_code=False, chat_template="")
    options.kv_bits, options.kv_group_size, options.quantized_kv_start = kv_bits, 64, 0
    served = []
    with mock.patch.object(ModelProvider, "_load", load):
        Provider(options, "0.32.2", disk_bits, served.append)._load(folder, adapter, draft)
    return served[0]


def vllm_mlx_model(folder, network, disk_bits=0):
    from rekindle_vllm_mlx import plugin

    model = Model(folder, network)
    with mock.patch.object(plugin, "Store"), mock.patch.object(plugin, "Saver"):
        plugin.Plugin(("0.6.0", "0.31.3"), disk_bits).attach(model, Weights(folder), network.make_cache(), None)
    return model


def stored(layout, cache):
    """The chain that the store is given, and digests of the blocks and of the snapshot."""
    chain, frozen = layout.chain("", TOKENS), layout.freeze(TOKENS, cache)
    blocks = [b"".join(payload) for payload in layout.payloads(frozen, range(3))] if frozen.columns else []
    payloads = [*blocks, b"".join(frozen.snapshot)]
    digests = [f"{len(each)}:{hashlib.sha256(each).hexdigest()[:16]}" for each in payloads]
    return " ".join([chain.fingerprint, str(chain.block_tokens), repr(chain.variant), *digests])


def everything_stored(folder):
    (Path(folder) / "model.safetensors").write_bytes(b"weights")
    (Path(folder) / "config.json").write_text("{}")
    load = mlx_lm_model if ENGINE == "mlx" else vllm_mlx_model
    cases = {kind: (Network(kind), {}) for kind in CACHES}
    cases |= {f"dense in {name}": (Network("dense", getattr(mx, name)), {}) for name in ("float16", "float32")}
    for bits in (4, 8):
        cases |= {f"{kind} as q{bits}": (Network(kind), {"disk_bits": bits}) for kind in ("hybrid", "two tables")}
    if ENGINE == "mlx":
        cases["an adapter"] = Network("dense"), {"adapter": folder}
        cases["a draft"] = Network("dense"), {"draft": folder}
        cases["a quantized live cache"] = Network("hybrid"), {"kv_bits": 8}
        cases["two tables under --kv-bits"] = Network("two tables"), {"kv_bits": 8}
    found = {}
    for name, (network, options) in cases.items():
        cache = network.computed(TOKENS) * (2 if "draft" in options else 1)
        maybe_quantize_kv_cache(cache, 0, 64, options.get("kv_bits"))
        model = load(folder, network, **options)
        layout = next(each for each in model.layouts if each.fits(cache))  # the one that a save takes
        if earlier := model.earlier_layouts:
            found[f"{name}, in blocks"] = stored(layout, cache)
        found[name] = stored(earlier[0] if earlier else layout, cache)
    return found


class Golden(unittest.TestCase):
    def test_keys_and_payloads_are_those_that_were_released(self):
        released = json.loads(Path(__file__).with_name("golden.json").read_text())[ENGINE]
        with tempfile.TemporaryDirectory() as folder:
            found = everything_stored(folder)
        for name, want in released.items():
            with self.subTest(name):
                self.assertEqual(found[name], want)
        self.assertEqual(set(found), set(released))


if __name__ == "__main__":
    unittest.main()
