"""Send a tool-using conversation with reasoning through each API, with the official SDKs.

    sdk_client.py URL twice|stream [MODEL [API...]]

`twice` asks unstreamed, twice, so that the second reply is a memory hit's.
Prints {api: {id, text, prompt, cached}}.
"""

import json
import random
import string
import sys

import anthropic
import openai

URL, MODE = sys.argv[1:3]
MODEL = sys.argv[3] if len(sys.argv) > 3 else "tiny"
STREAM = MODE == "stream"
OPENAI = openai.OpenAI(base_url=URL + "/v1", api_key="unused", max_retries=0)
ANTHROPIC = anthropic.Anthropic(base_url=URL, api_key="unused", max_retries=0)
# Not in alphabetical order, and with characters that encoders like to escape.
PROPERTIES = {"path": {"type": "string", "description": "<é>"}, "limit": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOL = {"name": "read", "description": "Read a file"}
ARGUMENTS = {"path": "a.txt", "limit": 3}


def text(seed, words):
    rng = random.Random(seed)
    return "".join(" " + "".join(rng.choices(string.ascii_lowercase, k=2)) for _ in range(words))


def report(raw, reply, prompt, cached):
    return {"id": raw.headers["x-request-id"], "text": reply, "prompt": prompt, "cached": cached}


def from_choices(raw, text_of):
    chunks = list(raw.parse()) if STREAM else [raw.parse()]
    usage = chunks[-1].usage
    reply = "".join(text_of(choice) or "" for chunk in chunks for choice in chunk.choices)
    return report(raw, reply, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def common():
    options = {"stream_options": {"include_usage": True}} if STREAM else {}
    return {"model": MODEL, "max_tokens": 8, "temperature": 0, "stream": STREAM, **options}


def chat():
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}
    raw = OPENAI.chat.completions.with_raw_response.create(
        tools=[{"type": "function", "function": {**TOOL, "name": "chat_read", "parameters": SCHEMA}}],
        messages=[
            {"role": "system", "content": text(1, 100)},
            {"role": "user", "content": [{"type": "text", "text": text(2, 20)}]},
            {"role": "assistant", "content": None, "reasoning_content": text(3, 20), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": text(4, 200)},
        ],
        **common(),
    )
    return from_choices(raw, lambda choice: (choice.delta if STREAM else choice.message).content)


def completions():
    raw = OPENAI.completions.with_raw_response.create(prompt=text(5, 320), **common())
    return from_choices(raw, lambda choice: choice.text)


def responses():
    thought = [{"type": "reasoning_text", "text": text(8, 20)}]
    raw = OPENAI.responses.with_raw_response.create(
        model=MODEL,
        max_output_tokens=8,
        temperature=0,
        stream=STREAM,
        instructions=text(6, 100),
        tools=[{"type": "function", **TOOL, "name": "responses_read", "parameters": SCHEMA}],
        input=[
            {"role": "user", "content": text(7, 20)},
            {"type": "reasoning", "id": "r1", "summary": [], "content": thought},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c1", "output": text(9, 200)},
        ],
    )
    response = list(raw.parse())[-1].response if STREAM else raw.parse()
    usage = response.usage
    return report(raw, response.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens)


def messages():
    request = {
        "model": MODEL,
        "system": [{"type": "text", "text": text(10, 100), "cache_control": {"type": "ephemeral"}}],
        "tools": [{**TOOL, "name": "messages_read", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": text(11, 20)},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": text(12, 20), "signature": ""},
                    {"type": "tool_use", "id": "c1", "name": "read", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": text(13, 200)}]},
        ],
    }
    greedy = {"max_tokens": 8, "extra_body": {"temperature": 0}}
    if STREAM:
        with ANTHROPIC.messages.stream(**request, **greedy) as stream:
            raw, message = stream.response, stream.get_final_message()
    else:
        raw = ANTHROPIC.messages.with_raw_response.create(**request, **greedy)
        message = raw.parse()
    cached = message.usage.cache_read_input_tokens or 0
    prompt = message.usage.input_tokens + cached + (message.usage.cache_creation_input_tokens or 0)
    assert ANTHROPIC.messages.count_tokens(**request).input_tokens == prompt
    return report(raw, "".join(block.text for block in message.content if block.type == "text"), prompt, cached)


APIS = {api.__name__: api for api in (chat, completions, responses, messages)}
results = {}
for name in sys.argv[4:] or APIS:
    for _ in range(1 if STREAM else 2):
        results[name] = APIS[name]()
print(json.dumps(results))
