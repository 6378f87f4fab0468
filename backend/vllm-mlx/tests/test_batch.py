"""A gated delta net, as in Qwen3.5, relies on its mask to skip padding."""

import unittest
from unittest import mock

import mlx.core as mx
from mlx_lm.models import qwen3_5
from rekindle_vllm_mlx.generation import StoredBatchGenerator

CONFIG = {
    "model_type": "qwen3_5",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


class Padding(unittest.TestCase):
    def test_a_prompt_has_the_same_state_beside_a_longer_one_as_alone(self):
        mx.random.seed(1)
        model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(CONFIG))
        StoredBatchGenerator.plugin = mock.MagicMock()

        def state_of_first(*lengths):
            batch = StoredBatchGenerator(model, max_tokens=1)
            for length in lengths:
                batch.insert([list(range(length))])
            return batch.next_generated()[0].prompt_cache[0].state

        for alone, beside in zip(state_of_first(10), state_of_first(10, 30), strict=True):
            self.assertLess(mx.abs(alone - beside).max().item(), 1e-4)


if __name__ == "__main__":
    unittest.main()
