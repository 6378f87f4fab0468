"""Read each kind of translated reply with the official SDKs, which check every field against their own types.

    translated_client.py URL

The question names the script that the chat server is to follow. Exits with an error at the first difference.
"""

import json
import sys

import anthropic
import openai

URL = sys.argv[1]
SETTINGS = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
OPENAI = openai.OpenAI(base_url=URL + "/v1", **SETTINGS)
ANTHROPIC = anthropic.Anthropic(base_url=URL, **SETTINGS)
CALLS = [("read", {"path": "é.txt"}), ("list", {"depth": 2})]
# By script: the reasoning, the text, the calls, and how each API says that it ended.
WANT = {
    "text": ("", "Hello there.", [], "end_turn", "completed"),
    "nothing": ("", "", [], "end_turn", "completed"),
    "reasoning": ("Hm.", "Yes.", [], "end_turn", "completed"),
    "calls": ("", "Looking.", CALLS, "tool_use", "completed"),
    "interleaved": ("", "", CALLS, "tool_use", "completed"),
    "length": ("", "And so", [], "max_tokens", "incomplete"),
}


def same(got, want):
    assert got == want, f"got {got}, want {want}"


def raises(kind, words, call):
    try:
        call()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def message(script, stream):
    request = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": script}]}
    if not stream:
        return ANTHROPIC.messages.create(**request)
    with ANTHROPIC.messages.stream(**request) as events:
        return events.get_final_message()


def response(script, stream, **more):
    if not stream:
        return OPENAI.responses.create(model="m", input=script, **more)
    with OPENAI.responses.stream(model="m", input=script, **more) as events:
        return list(events)[-1].response


for stream in (False, True):
    for script, (thought, text, calls, stop_reason, status) in WANT.items():
        m = message(script, stream)
        same("".join(b.thinking for b in m.content if b.type == "thinking"), thought)
        same("".join(b.text for b in m.content if b.type == "text"), text)
        same([(b.name, b.input) for b in m.content if b.type == "tool_use"], calls)
        same(m.stop_reason, stop_reason)
        same((m.usage.input_tokens, m.usage.cache_read_input_tokens, m.usage.output_tokens), (10, 90, 7))

        r = response(script, stream)
        same("".join(i.content[0].text for i in r.output if i.type == "reasoning"), thought)
        same([(i.name, json.loads(i.arguments)) for i in r.output if i.type == "function_call"], calls)
        same((r.output_text, r.status), (text, status))
        same((r.usage.input_tokens, r.usage.input_tokens_details.cached_tokens), (100, 90))

    same(response("invalid", stream).output[0].arguments, "{'path': ")
    patch = response("custom", stream, tools=[{"type": "custom", "name": "patch"}]).output[0]
    same((patch.type, patch.input), ("custom_tool_call", "a\nb"))

# Anthropic's helper would parse these arguments itself. Its plain stream hands them on.
asked = [{"role": "user", "content": "invalid"}]
events = ANTHROPIC.messages.create(model="m", max_tokens=99, messages=asked, stream=True)
same("".join(e.delta.partial_json for e in events if e.type == "content_block_delta"), "{'path': ")

raises(anthropic.APIStatusError, "broke off", lambda: message("cut", True))
raises(openai.APIError, "broke off", lambda: response("cut", True))
raises(openai.BadRequestError, "tools[0].type", lambda: response("text", False, tools=[{"type": "code_interpreter"}]))
same(ANTHROPIC.messages.count_tokens(model="m", messages=[{"role": "user", "content": "text"}]).input_tokens, 100)
same(OPENAI.responses.input_tokens.count(model="m", input="text").input_tokens, 100)

first = response("calls", True)
results = [{"type": "function_call_output", "call_id": i.call_id, "output": "text"} for i in first.output[1:]]
second = response(results, False, previous_response_id=first.id)
same((second.output_text, OPENAI.responses.retrieve(second.id)), ("Hello there.", second))
raises(openai.BadRequestError, "cancelled", lambda: OPENAI.responses.cancel(second.id))
OPENAI.responses.delete(second.id)
raises(openai.NotFoundError, "keep_responses", lambda: OPENAI.responses.retrieve(second.id))
