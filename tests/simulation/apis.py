"""The three APIs as callers write and read them, and what hosts refuse in them.

It shares no code with the runtime's own readers and writers.
"""

import msgspec

import seawall

PATHS = {
    "openai": "/v1/chat/completions",
    "anthropic": "/v1/messages",
    "responses": "/v1/responses",
}
API_AT = {path: api for api, path in PATHS.items()}
LIMITS = {
    "openai": ("max_tokens", "max_completion_tokens"),
    "anthropic": ("max_tokens",),
    "responses": ("max_output_tokens",),
}
SAMPLING = {"temperature": 0.5, "top_p": 0.9}  # every API has these
# More than one call may have fixed. None of them keeps a chat request from another API.
PARAMETERS = SAMPLING | {
    "seed": 1,
    "store": False,
    "user": "u",
    "service_tier": "auto",
    "prompt_cache_key": "k",
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_SERVER = {"type": "mcp", "server_label": "shop", "server_url": "http://shop/mcp"}
HOSTED_TOOLS = {
    "responses": {"tools": [_SERVER]},
    "anthropic": {"mcp_servers": [{"type": "url", "name": "shop", "url": "http://shop/mcp"}]},
}
# By the parameter or the API that is refused.
REFUSALS = {name: (400, f"Unknown parameter: '{name}'.") for name in PARAMETERS} | {
    "temperature": (400, "`temperature` is deprecated for this model."),
    "top_p": (400, "Unsupported parameter: 'top_p' is not supported with this model."),
    "max_tokens": (400, "Unsupported parameter: 'max_tokens' is not supported with this model."),
    "openai": (404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    "responses": (404, "404 page not found"),
}


def some_quirks(rng, dialect):
    quirks = [name for name in (*SAMPLING, "max_tokens") if rng.random() < 0.3]
    if dialect == "openai":
        if rng.random() < 0.25:
            quirks = list(PARAMETERS)
        quirks[:0] = rng.choice(((), ("responses",), ("responses",), ("openai",)))
    return quirks


def is_refused(name, request):
    """Whether a host with that quirk has cause to refuse the request."""
    if name in PATHS:
        return request.api == name
    return name in request.body and (name in SAMPLING or request.api == "openai")


def body_of(call, limit):
    field = "input" if call.api == "responses" else "messages"
    return {
        field: [{"role": "user", "content": call.prompt}],
        LIMITS[call.api][0]: limit,
    } | call.extras


def prompt_of(body):
    return _text_of(turns_of(body)[0])


def turns_of(body):
    return body.get("messages") or body["input"]


def said_in(body):
    """The text that a request for the rest of an answer goes on from."""
    return "".join(_text_of(turn) for turn in turns_of(body) if turn["role"] == "assistant")


def _text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


# Reading. An error in the API's own form is raised as an AgentError, and anything else is a fault.


def text_of_whole(api, status, whole):
    match api, status, whole:
        case "openai", 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}:
            return text
        case "anthropic", 200, {"content": [{"text": text}], "stop_reason": "end_turn"}:
            return text
        case "responses", 200, {"output": [{"content": [{"text": text}]}], "status": "completed"}:
            return text
        case _, _, {"error": {"message": message}} if status >= 400:
            assert (whole.get("type") == "error") == (api == "anthropic"), whole
            raise seawall.AgentError(message)
    raise AssertionError(f"not {api}: {status} {whole}")


def text_of_stream(api, stream):
    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    events = [
        {"type": "done"} if each == b"[DONE]" else msgspec.json.decode(each) for each in lines
    ]
    match api, events[-1]:
        case (
            ("openai", {"error": {"message": message}})
            | ("anthropic", {"type": "error", "error": {"message": message}})
            | (
                "responses",
                {"type": "response.failed", "response": {"error": {"message": message}}},
            )
        ):
            raise seawall.AgentError(message)
    return _STREAMS[api](events)


def _chat_stream(events):
    *chunks, last = events
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert last == {"type": "done"}, events
    assert [each["finish_reason"] for each in choices if each.get("finish_reason")] == ["stop"]
    return "".join(each["delta"].get("content") or "" for each in choices)


def _messages_stream(events):
    frame = [each["type"] for each in events if each["type"] not in ("ping", "content_block_delta")]
    blocks = ["content_block_start", "content_block_stop"]
    assert frame == ["message_start", *blocks, "message_delta", "message_stop"], events
    return "".join(
        each["delta"]["text"] for each in events if each["type"] == "content_block_delta"
    )


def _responses_stream(events):
    events = [each for each in events if each["type"] != "keepalive"]
    kinds = [each["type"].removeprefix("response.") for each in events]
    assert kinds[0] == "created" and kinds.count("created") == 1, kinds
    numbers = [each["sequence_number"] for each in events]
    assert numbers == sorted(set(numbers)), events
    text = "".join(each["delta"] for each in events if each["type"].endswith("output_text.delta"))
    assert kinds[-1] == "completed", kinds
    assert text == text_of_whole("responses", 200, events[-1]["response"]), events
    return text


_STREAMS = {"openai": _chat_stream, "anthropic": _messages_stream, "responses": _responses_stream}
