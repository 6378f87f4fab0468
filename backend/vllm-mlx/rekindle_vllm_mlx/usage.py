"""Writes the counts of prompt and cached tokens into a reply. vllm-mlx gives none of the latter, or always 0."""

import json
import re
from typing import Any

_HAS_USAGE = re.compile(rb'"usage": ?\{')


def counted_reply(body: bytes, prompt: int, cached: int) -> bytes:
    """Corrects a whole reply, or one event's data, of any of the four APIs. Anything else stays as it is."""
    if not _HAS_USAGE.search(body):
        return body
    try:
        reply = json.loads(body)
        usage = reply.get("response", reply)["usage"]
        _count(usage, str(reply.get("type", "")).startswith("message"), prompt, cached)
    except (ValueError, LookupError, TypeError, AttributeError):
        return body
    return json.dumps(reply, separators=(",", ":")).encode()


def counted_events(chunk: bytes, prompt: int, cached: int) -> bytes:
    """Corrects a part of a stream. The server sends only whole events."""
    if not _HAS_USAGE.search(chunk):
        return chunk
    return re.sub(rb"(?m)(?<=^data: ).*", lambda data: counted_reply(data[0], prompt, cached), chunk)


def _count(usage: dict[str, Any], is_messages: bool, prompt: int, cached: int) -> None:
    if is_messages:  # in this API, input_tokens are only those that were not cached
        usage |= {"input_tokens": prompt - cached, "cache_read_input_tokens": cached}
        return
    given, made = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    usage |= {
        f"{given}_tokens": prompt,
        f"{given}_tokens_details": {"cached_tokens": cached},
        "total_tokens": prompt + usage[f"{made}_tokens"],
    }
