"""Any request, translated and fixed in any way, gets an answer or a 4xx."""

import json

import httpx

from fuzz.exchange import DIALECTS, STORED_STATE, as_events, exchange, response, route_of
from fuzz.mutation import Choices, damaged, mutated
from fuzz.samples import REPLIES, REQUESTS, STREAMS

# Words that ask for each kind of fix.
REFUSALS = [
    *(f"Unsupported parameter: '{name}'" for name in ("max_tokens", "temperature", "seed", "user")),
    *(
        f"Unknown parameter: '{name}'"
        for name in ("reasoning_effort", "stream_options", "verbosity")
    ),
    "Use the Responses API.",
    "This server does not support the Responses API.",
    "`temperature` and `top_p` cannot both be specified",
    "This model supports at most 4096 completion tokens",
    "thinking.type.enabled is not supported",
    "thinking.type.disabled is not supported",
    "enable_thinking must be set to false for non-streaming calls",
    "messages must contain the word 'json'",
    "when using `tool_choice`, `tools` must be set",
    "unknown variant `developer`",
    "System message must be at the beginning.",
    "Unexpected role 'user' after role 'tool'",
    "property 'reasoning_content' is unsupported",
    "function_response.name: Name cannot be empty",
    "The id must be a-z, A-Z, 0-9, with a length of 9",
    "id: string too long",
    "tool_use.id: String should match pattern",
    "This model does not support images.",
    "A function call is missing a thought_signature",
    "Corrupted thought signature",
    "Missing `reasoning_content` field",
    "messages.1.content.0: Invalid `signature` in `thinking` block",
    "thinking.signature: Field required",
    "Expected `thinking` or `redacted_thinking`, but found `text`",
    "invalid_encrypted_content",
    "Invalid tool_choice type: 'object'",
    "This model does not support this tool_choice",
    "For 'integer' type, property 'minimum' is not supported",
    "input_schema does not support oneOf, allOf, or anyOf at the top level",
    "'required' is required to be supplied",
    "This response_format type is unavailable",
    "field MaxTokens invalid, should be in [1, 100]",
    "Invalid 'max_output_tokens': expected a value >= 16",
    "Invalid 'user': string too long",
    "Unknown parameter: 'messages[0].cache_control'",
    "invalid beta flag",
    "Unknown parameter: 'thinking'",
    "reasoning_effort must be one of 'minimal' or 'max'",
    "adaptive thinking is not supported",
    "array schema missing items",
    "Image URLs are only allowed for messages with role 'user'",
    "Too many strict tools (2). The maximum number of strict tools supported is 1.",
    "The compiled grammar is too large",
    "output_config.format: Extra inputs are not permitted",
]


def check(data: bytes) -> None:
    choose = Choices(data)
    route, dialect = choose.of([*DIALECTS, *REQUESTS]), choose.of(DIALECTS)
    body, *parts = REQUESTS[route]
    for part in parts:
        body = body | part if choose.below(2) else body
    body = mutated(body | {"model": "m", "stream": bool(choose.below(2))}, choose)
    # Several at once, as most do not apply to any one request.
    refusals = [" ".join(choose.of(REFUSALS) for _ in range(8)) for _ in range(choose.below(3))]
    sent = []

    def provider(request):
        sent.append(asked := json.loads(request.content))
        api = route_of(request)
        if refusals:
            return httpx.Response(400, json={"error": {"message": refusals.pop()}})
        if api == "embeddings":
            vector = {"embedding": [1.0] * min(asked.get("dimensions") or 2, 2)}
            if asked.get("dimensions") not in (None, 1, 2):
                return httpx.Response(400, json={"error": {"message": "Too many dimensions."}})
            return httpx.Response(200, json={"data": [vector] * len(asked["input"])})
        if asked.get("stream"):
            return response(as_events(STREAMS[api]), "text/event-stream")
        return httpx.Response(200, json=REPLIES[api])

    content = damaged(json.dumps(body).encode(), choose)
    status = exchange(route, content, provider, {"dialect": dialect}, choose.of(STORED_STATE))
    assert status == 200 or 400 <= status < 500, status
    assert all(each["model"] == "m" and "seawall_state" not in each for each in sent)
