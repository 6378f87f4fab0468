"""What a model's identity follows, on mlx-lm's own Llama."""

import math
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import mlx.core as mx
from mlx_lm.models import llama
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache
from rekindle_mlx.identity import describe
from rekindle_mlx.layout import Layout


def identity(seed=1, dtype=mx.float32, window=False):
    mx.random.seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 8}
    network = llama.Model(llama.ModelArgs("llama", num_hidden_layers=2, rms_norm_eps=1e-5, **sizes))
    network.set_dtype(dtype)
    sample = [RotatingKVCache(8), RotatingKVCache(8)] if window else make_prompt_cache(network)
    mx.eval(network(mx.array([[0, 0]]), cache=sample))
    return describe({}, [network], [Layout(sample, "any version", 0)], sample)


def distance(one, other):
    return max(
        math.dist(a.values, b.values) / math.hypot(*a.values) for a, b in zip(one.probe, other.probe, strict=True)
    )


class Identities(unittest.TestCase):
    def test_the_probe_tells_rounding_from_other_weights(self):
        first = identity()
        self.assertTrue(first.known)
        self.assertLess(distance(first, identity(dtype=mx.bfloat16)), 0.05)
        self.assertGreater(distance(first, identity(seed=2)), 0.8)

    def test_the_code_that_shapes_kv_counts_and_no_other(self):
        for module, window, counts in (
            ("models.llama", False, True),
            ("models.rope_utils", False, True),
            ("models.cache", True, True),
            ("models.cache", False, False),
            ("utils", False, False),
        ):
            with self.subTest(module), tempfile.TemporaryDirectory() as folder:
                before, changed = identity(window=window).traits, Path(folder, "changed.py")
                changed.write_text("changed = True")
                with mock.patch.object(sys.modules[f"mlx_lm.{module}"], "__file__", str(changed)):
                    self.assertEqual(identity(window=window).traits != before, counts)


if __name__ == "__main__":
    unittest.main()
