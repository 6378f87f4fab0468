"""vllm-mlx's own caches for what mlx-vlm serves know no salt."""

import unittest
from types import SimpleNamespace

import mlx.core as mx
from mlx_lm.models.cache import KVCache
from rekindle_store import Ticket
from rekindle_vllm_mlx.multimodal import keep_salts_apart
from rekindle_vllm_mlx.request import Request, current
from vllm_mlx import mllm_batch_generator, mllm_cache


class Salts(unittest.TestCase):
    def setUp(self) -> None:
        keep_salts_apart()

    def test_a_prefix_is_found_only_under_its_salt_and_the_tokens_left_are_the_prompts(self) -> None:
        def turn_to(salt: str) -> None:
            request = SimpleNamespace(request_id=SimpleNamespace(salt=salt))
            mllm_batch_generator.is_text_only_prefix_cache_request(request)

        memory, layer, prompt = mllm_batch_generator.MemoryAwarePrefixCache(object()), KVCache(), list(range(300))
        layer.update_and_fetch(mx.ones((1, 1, 200, 8)), mx.ones((1, 1, 200, 8)))
        turn_to("a")
        self.assertTrue(memory.store(prompt[:200], [layer]))
        for salt, cached in (("b", 0), ("", 0), ("a", 200)):
            turn_to(salt)
            cache, rest = memory.fetch(prompt)
            self.assertEqual((cache[0].offset if cache else 0, rest), (cached, prompt[cached:]))

    def test_an_images_kv_is_found_only_under_its_salt(self) -> None:
        memory, images = mllm_cache.MLLMPrefixCacheManager(), ["data:image/png;base64,AAAA"]
        current.set(Request(Ticket.parse({"id": "1", "salt": "a"})))
        memory.store_cache(images, "What is this?", [KVCache()])
        for salt, found in (("b", False), ("", False), ("a", True)):
            current.set(Request(Ticket.parse({"id": "2", "salt": salt})))
            self.assertEqual(memory.fetch_cache(images, "What is this?")[1], found)


if __name__ == "__main__":
    unittest.main()
