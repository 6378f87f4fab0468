"""The counts in a reply change, and nothing else does."""

import json
import random
import unittest

from rekindle_vllm_mlx.usage import counted_events, counted_reply


class Counts(unittest.TestCase):
    def test_a_stream_keeps_its_other_events_and_its_text(self):
        text = 'data: {"usage": {"input_tokens": 1}}\né \ud83d'
        before = f"event: delta\ndata: {json.dumps({'text': text, 'usage': None})}\n\n: ping\n\nevent: end\ndata: "
        last = {"type": "message_delta", "text": text, "usage": {"output_tokens": 3}}
        got = counted_events(f"{before}{json.dumps(last)}\n\ndata: [DONE]\n\n".encode(), 100, 90).decode()
        last["usage"] |= {"input_tokens": 10, "cache_read_input_tokens": 90}
        self.assertEqual(json.loads(got.removeprefix(before).removesuffix("\n\ndata: [DONE]\n\n")), last)

    def test_a_usage_that_a_client_wrote_is_not_the_replys(self):
        event = b'{"type":"response.created","response":{"metadata":{"usage":{"input_tokens":1}},"usage":null}}'
        self.assertEqual(counted_reply(event, 100, 90), event)

    def test_a_damaged_reply_is_either_counted_or_passed_on(self):
        whole, rng = b'{"type":"x","response":{"usage":{"input_tokens":1,"output_tokens":2}}}', random.Random(1)
        for _ in range(20000):
            body = bytearray(whole)
            at = rng.randrange(len(body))
            body[at : at + rng.randrange(4)] = rng.choice([b"", b"[", b"{}", b'"', b"null", b"\xff", b"1"])
            if (got := counted_reply(bytes(body), 100, 90)) != body:
                self.assertEqual(json.loads(got)["response"]["usage"]["input_tokens_details"], {"cached_tokens": 90})


if __name__ == "__main__":
    unittest.main()
