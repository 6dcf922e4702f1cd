"""Valid requests, replies and streams in each API."""

_SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1}, "p": {"$ref": "#/$defs/p"}},
    "anyOf": [{"required": ["n"]}, {"properties": {"q": {"enum": ["a"]}}}],
    "$defs": {"p": {"type": "array", "items": {"type": "string"}, "minItems": 2}},
}
_PNG, _PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_FORMAT = {"name": "out", "schema": _SCHEMA, "strict": True}
_ARGUMENTS = '{"n": 1}'
_CALL = {"id": "call.1", "type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
_USE = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"n": 1}}
_THINKING = {"type": "thinking", "thinking": "hm", "signature": "s"}
_CALL_ITEM = {"type": "function_call", "id": "fc_1", "call_id": "c1", **_CALL["function"]}
_CUSTOM_ITEM = {
    "type": "custom_tool_call",
    "id": "ct_1",
    "call_id": "c2",
    "name": "g",
    "input": "i",
}
_REASONING = {"type": "reasoning", "id": "rs_1", "encrypted_content": "e"}
_REASONING["summary"] = [{"type": "summary_text", "text": "hm"}]
_SAID = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
_SAID["content"] = [{"type": "output_text", "text": "Hi", "annotations": []}]
_TEXT = {"type": "text", "text": "Hi"}

# Each API's plainest request, and then parts that may be laid over it.
REQUESTS = {
    "openai": [
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5000},
        {
            "messages": [
                {"role": "developer", "content": [_TEXT]},
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _PNG}}]},
                {"role": "assistant", "tool_calls": [_CALL], "reasoning_content": "hm"},
                {"role": "tool", "tool_call_id": "call.1", "content": "1"},
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": [{"type": "file", "file": {"file_data": _PDF}}]},
            ]
        },
        {
            "tools": [{"type": "function", "function": _FUNCTION}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "parallel_tool_calls": False,
        },
        {"response_format": {"type": "json_schema", "json_schema": _FORMAT}},
        {"temperature": 0.5, "top_p": 0.9, "seed": 1, "n": 1, "reasoning_effort": "low"},
        {"user": "u", "stop": ["."], "stream_options": {"include_usage": True}},
    ],
    "anthropic": [
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5000},
        {
            "system": [_TEXT | {"cache_control": {"type": "ephemeral"}}],
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": kind, "source": {"type": "base64", "media_type": of, "data": "AA"}}
                        for kind, of in (("image", "image/png"), ("document", "application/pdf"))
                    ],
                },
                {
                    "role": "assistant",
                    "content": [
                        _THINKING,
                        {"type": "redacted_thinking", "data": "seawall:e30="},
                        _USE,
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "toolu_1", "content": [_TEXT]},
                        _TEXT,
                    ],
                },
            ],
        },
        {
            "tools": [{"name": "f", "description": "d", "input_schema": _SCHEMA, "strict": True}],
            "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        },
        {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": _SCHEMA}}},
        {"temperature": 0.5, "top_p": 0.9, "thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"metadata": {"user_id": "u"}, "stop_sequences": ["."]},
    ],
    "responses": [
        {"input": "Hi", "max_output_tokens": 5000},
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
                {"role": "user", "content": [{"type": "input_file", "file_data": _PDF}]},
                *(_REASONING, _SAID, _CALL_ITEM, _CUSTOM_ITEM),
                {"type": "function_call_output", "call_id": "c1", "output": "1"},
                {
                    "type": "custom_tool_call_output",
                    "call_id": "c2",
                    "output": [{"type": "input_image", "image_url": _PNG, "detail": "low"}],
                },
            ],
        },
        {
            "tools": [
                {"type": "function", **_FUNCTION},
                {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "a"}},
                {"type": "namespace", "name": "s", "tools": [{"type": "function", "name": "h"}]},
            ],
            "tool_choice": {"type": "function", "name": "f"},
        },
        {"text": {"verbosity": "low", "format": {"type": "json_schema", **_FORMAT}}},
        {"temperature": 0.5, "reasoning": {"effort": "low", "summary": "auto"}, "store": False},
        {
            "previous_response_id": "resp_1",
            "tools": [{"type": "mcp", "container": {"file_id": "f"}}],
        },
    ],
    "embeddings": [
        {"input": ["a", "b"]},
        {"input": [[1, 2], [3]]},
        {"dimensions": 2, "encoding_format": "base64", "user": "u"},
    ],
}

_CHAT_USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
_CHAT_USAGE |= {"prompt_tokens_details": {"cached_tokens": 1}}
_CHAT_USAGE |= {"completion_tokens_details": {"reasoning_tokens": 1}}
_DETAILS = [{"type": "reasoning.encrypted", "data": "e", "index": 0}]
_DETAILS += [{"type": "reasoning.text", "text": "h"}, {"type": "reasoning.text", "signature": "s"}]
_USAGE = {"input_tokens": 3, "output_tokens": 2}
_MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
_MESSAGE["usage"] = _USAGE | {"cache_read_input_tokens": 1, "cache_creation_input_tokens": 1}
_RESPONSE = {"id": "resp_1", "object": "response", "status": "completed", "error": None}
_RESPONSE |= {"incomplete_details": None, "output": [_REASONING, _SAID, _CALL_ITEM]}
_RESPONSE["usage"] = _USAGE | {"input_tokens_details": {"cached_tokens": 1}}


def _choice(finish=None, **fields):
    return {"id": "c", "model": "m", "choices": [{"index": 0, "finish_reason": finish, **fields}]}


def _block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
    yield {"type": "content_block_stop", "index": index}


def _item(index, item, kind, delta):
    at = {"output_index": index, "sequence_number": index}
    yield {"type": "response.output_item.added", **at, "item": item}
    yield {"type": f"response.{kind}.delta", **at, "item_id": item["id"], "delta": delta}
    yield {"type": "response.output_item.done", **at, "item": item}


_TURN = {"role": "assistant", "content": "Hi", "reasoning_content": "hm", "refusal": None}
_SPAN = {"url": "u", "title": "t", "start_index": 0, "end_index": 1}
_TURN |= {"reasoning_details": _DETAILS, "annotations": [{"type": "u", "u": _SPAN}]}
REPLIES = {
    "openai": _choice("tool_calls", message=_TURN | {"tool_calls": [_CALL]})
    | {"usage": _CHAT_USAGE, "citations": ["u"], "search_results": [_SPAN]},
    "anthropic": _MESSAGE | {"content": [_THINKING, _TEXT, _USE], "stop_reason": "tool_use"},
    "responses": _RESPONSE,
    "embeddings": {
        "data": [{"index": 1, "embedding": [0.5, 1.0]}, {"index": 0, "embedding": "AACAPwAAgD8="}],
        "usage": {"prompt_tokens": 2, "total_tokens": 2},
    },
}
# No other API can carry these, so only a changed reply has them.
RARE_PARTS = [
    _CUSTOM_ITEM,
    *_item(3, _CUSTOM_ITEM, "custom_tool_call_input", "i"),
    {"id": "c2", "index": 1, "type": "custom", "custom": {"name": "g", "input": "i"}},
    {"type": "image_generation_call", "result": "AAAA", "output_format": "png"},
    {"images": [{"image_url": {"url": "data:image/png;base64,AAAA"}}], "audio": {"data": "a"}},
    {"type": "compaction_delta", "content": "c"},
    {"type": "output_text", "text": "t", "annotations": [_SPAN], "citations": [_SPAN]},
]
STREAMS = {
    "openai": [
        _choice(delta=_TURN),
        _choice(delta={"tool_calls": [{"index": 0, **_CALL, "extra_content": {"google": {}}}]}),
        _choice(delta={"tool_calls": [{"index": 0, "function": {"arguments": " "}}]}),
        _choice(delta={"tool_calls": [{"index": 0, **_CALL}]}),
        _choice("tool_calls", delta={}),
        {"choices": [], "usage": _CHAT_USAGE},
    ],
    "anthropic": [
        {"type": "message_start", "message": _MESSAGE | {"content": []}},
        {"type": "ping"},
        *_block(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "hm"},
            {"type": "signature_delta", "signature": "s"},
        ),
        *_block(1, _TEXT, {"type": "text_delta", "text": "!"}, {"citation": _SPAN}),
        *_block(2, _USE | {"input": {}}, *[{"partial_json": _ARGUMENTS}] * 2),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": _USAGE},
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.created", "response": {"id": "resp_1", "output": []}},
        *_item(0, _REASONING, "reasoning_summary_text", "hm"),
        *_item(1, _SAID, "output_text", "Hi"),
        *_item(2, _CALL_ITEM | {"arguments": ""}, "function_call_arguments", _ARGUMENTS),
        {"type": "response.completed", "response": _RESPONSE},
    ],
}
