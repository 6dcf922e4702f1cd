"""From a provider's response to a typed error.

Structured codes outrank wording, and wording outranks the status. Codes and wording are read by
the same rules.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from . import wording
from .echoes import MARKUP, Prose, Request
from .errors import FAILURES, AgentError, error_for
from .hints import wait_hint
from .wording import LONG_ALLOWANCE, MENTIONS, RULES, Rule, Words

MAX_BODY = 1 << 20  # a longer body is read as text, from its start
MAX_TEXT = 4000  # characters that the rules read
MAX_MESSAGE = 600
MAX_REFILL = 300.0  # a daily allowance that is back within this many seconds refills all day

_STATUSES = {
    401: "invalid_auth",
    402: "quota_exhausted",
    413: "request_too_large",
    429: "rate_limit",
    **dict.fromkeys((403, 407, 451), "forbidden"),
    **dict.fromkeys((404, 405, 410), "model_not_found"),
    **dict.fromkeys((408, 522, 524), "timeout"),
    **dict.fromkeys((409, 424, 499), "server_error"),
    **dict.fromkeys((498, 502, 503, 504, 529), "model_unavailable"),
}

_TOO_MUCH = ("model_unavailable", "rate_limit", "quota_exhausted")
_REFUSALS = ("invalid_auth", "forbidden", "model_not_found")

_CODE_KEYS = {"code", "type", "status", "reason", "error_code", "error_type", "quotaId"}
_STATUS_KEYS = {"code", "status", "status_code", "statusCode", "http_status", "http_status_code"}
_MESSAGE_KEYS = {"message", "Message", "msg", "detail", "error", "errors", "raw", "title", ""}
_MESSAGE_KEYS |= {"status_msg", "error_msg"}
_WAIT_KEYS = {"retry_after", "retry_after_seconds", "resets_in_seconds", "retryDelay"}
_WAIT_KEYS |= {"estimated_time"}  # until a model has loaded
# These hold the user's or the model's words, or other requests' errors.
_ECHO_KEYS = {"input", "flagged_input", "failed_generation", "patterns", "choices", "content"}
_ECHO_KEYS |= {"param", "loc", "previous_errors", "request", "messages", "tools", "prompt"}

_SSE_DATA = re.compile(r"^data:(.*)", re.M)
_LABEL = re.compile(r"[A-Za-z][\w.\[\]-]{0,199}", re.ASCII)  # a code, or a field's path


def error_from_response(
    status: int,
    body: Any = b"",
    headers: Mapping[str, str] | None = None,
    *,
    now: float | None = None,
    sent: bytes = b"",
) -> AgentError:
    """The error that a response stands for.

    `body` is bytes, text or parsed JSON: a whole body, one SSE frame or a frame's data. `now` is
    Unix time, for a hint given as a date; by default it is the response's own date. `sent` is the
    request's JSON body: what the error repeats of it is not read as the provider's words.
    """
    headers = {name.lower(): value for name, value in headers.items()} if headers else {}
    error = _error_in(_parse(body))
    fields = list(islice(_leaves(error), 100))
    labels = [text for key, text in fields if key in _CODE_KEYS]
    codes = Words("\0".join([*labels, headers.get("x-amzn-errortype", "")])[:MAX_TEXT])
    text = "\0".join([text for key, text in fields if key not in _CODE_KEYS])[:MAX_TEXT]
    request = Request(sent)
    prose = Prose(text, request, is_about_request=status in (400, 422))
    meant = status if status >= 300 else _inner_status(fields) or _implied_status(codes, prose)

    verdict = _judge(meant, codes, prose) or _named_by_param(meant, error, request)
    subtype = verdict.subtype if verdict else _by_status(meant)
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower())
    if retryable and subtype == "invalid_request":
        subtype = "server_error"

    advice = prose.own if FAILURES[subtype].type in ("overload", "authorization") else ""
    waits = [text for key, text in fields if key in _WAIT_KEYS]
    wait = wait_hint(headers, waits, advice, now, is_echo=request.has)
    says_quota = prose.words.has("quota")
    is_throttle = wording.THROTTLE_LINK in text or prose.words.has(wording.THROTTLE)
    is_soon_back = verdict is LONG_ALLOWANCE and 0 < (wait or 0) <= MAX_REFILL
    if codes.has("per day") or (is_soon_back and says_quota and prose.words.has("per day")):
        # Gemini advertises seconds for a quota that is spent until midnight.
        subtype, wait = "quota_exhausted", None
    elif (is_soon_back and not says_quota) or (meant == 429 and is_throttle):
        subtype = "rate_limit"
    elif subtype == "rate_limit" and wait and wait >= 3600 and says_quota:
        subtype = "quota_exhausted"  # only the wait tells it from a quota per minute

    metadata: dict[str, Any] = {}
    if subtype == "rate_limit" and (limit := _limit(codes) or _limit(prose.words)):
        metadata["limit"] = limit
    is_refused = meant in (403, 404) and subtype in ("forbidden", "model_not_found")
    if is_refused and request.is_named_in(text):
        metadata["is_own"] = True
    for name in ("code", "param") if isinstance(error, dict) else ():
        if isinstance(label := error.get(name), str) and _LABEL.fullmatch(label):
            metadata[f"provider_{name}"] = label
    return error_for(
        subtype,
        _message(status, fields),
        status=status,
        retry_after=wait,
        retryable=retryable,
        metadata=metadata,
    )


def readable(text: str) -> str:
    """Another party's text as one short line, safe for a terminal."""
    text = _plain(text)
    if not text.isprintable():
        text = "".join([char if char.isprintable() else " " for char in text])
    return _cut(" ".join(text.split()), MAX_MESSAGE)


def _judge(status: int, codes: Words, prose: Prose) -> Rule | None:
    """The rule that decides, unless the status does."""
    if 300 <= status < 400:
        return None
    for mention in MENTIONS if status == 400 else ():
        if codes.has(mention.pattern) or prose.first([mention]):
            return mention
    rules: Iterable[Rule] = RULES
    if prose.words.has(wording.SHORT_ALLOWANCE):  # that may be the limit that was hit
        rules = [rule for rule in RULES if rule is not LONG_ALLOWANCE]
    coded = _first(rules, codes)
    if not coded and codes.has("quota exhausted"):  # as prose, it may be a limit per minute
        return Rule("quota_exhausted", "")
    firm = [rule for rule in rules if rule.is_firm]
    # In a 429, too many tokens are too many for now, not for ever.
    if coded and coded.subtype == "context_length" and status == 429:
        return prose.first(firm)
    if coded:  # one code serves for limits that waiting clears, and the rest
        return (prose.first(firm) if coded.subtype == "rate_limit" else None) or coded
    if status == 429:
        return prose.first(rule for rule in rules if rule.is_firm or rule.subtype in _TOO_MUCH)
    if _by_status(status) == "model_unavailable":  # a gateway's trouble with its own keys passes
        rules = [rule for rule in rules if rule.subtype not in _REFUSALS]
    if _by_status(status) in ("timeout", "quota_exhausted"):  # these statuses say it all
        return None
    last_resorts = wording.LAST_RESORTS.get(status, ())
    return prose.first(rules) or _first(last_resorts, codes) or prose.first(last_resorts)


def _named_by_param(status: int, error: Any, request: Request) -> Rule | None:
    """`param` may name the check that failed, where it is no field of the request."""
    param = error.get("param") if status == 400 and isinstance(error, dict) else None
    if not isinstance(param, str) or not param.isidentifier() or request.has(f'"{param}"'):
        return None
    return _first(MENTIONS, Words(param[:MAX_TEXT]))


def _by_status(status: int) -> str:
    if 300 <= status < 400:
        return "model_not_found"  # as with a 404, the model is not at this address
    return _STATUSES.get(status, "invalid_request" if 400 <= status < 500 else "server_error")


def _implied_status(codes: Words, prose: Prose) -> int:
    rule = _first(wording.IMPLIED, codes) or prose.first(wording.IMPLIED)
    return wording.IMPLIED[rule] if rule else 500


def _first(rules: Iterable[Rule], codes: Words) -> Rule | None:
    return next((rule for rule in rules if codes.has(rule.pattern)), None)


def _limit(words: Words) -> str | None:
    return next((limit for limit, pattern in wording.LIMITS.items() if words.has(pattern)), None)


def _parse(body: Any) -> Any:
    if isinstance(body, bytes | bytearray | memoryview):
        body = str(body[: MAX_BODY + 1], "utf-8-sig", "replace")
    if not isinstance(body, str) or len(body) > MAX_BODY:
        return body
    data = body if body.startswith("{") else "\n".join(_SSE_DATA.findall(body)) or body
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data


def _error_in(document: Any) -> Any:
    """The error object, out of the envelopes that providers put it in."""
    for path in (("error",), (0, "error"), ("response", "error"), ("choices", 0, "error")):
        node = document
        try:
            for step in path:
                node = node[step]
        except (LookupError, TypeError):
            continue
        if node and isinstance(node, dict):
            return node
    return document


def _leaves(document: Any) -> Iterator[tuple[str, str]]:
    """Each text and number with its key, outermost first, from a bounded part of the document."""
    queue = [("", document)]
    for key, node in islice(queue, 300):
        if isinstance(node, str):
            yield key, _cut(node, MAX_TEXT)
        elif isinstance(node, dict):
            queue += [item for item in islice(node.items(), 40) if item[0] not in _ECHO_KEYS]
        elif isinstance(node, list):
            queue += [(key, item) for item in node[:10]]
        elif type(node) in (int, float) and abs(node) < 1e18:
            yield key, str(node)


def _inner_status(fields: list[tuple[str, str]]) -> int | None:
    numbers = (text for key, text in fields if key in _STATUS_KEYS)
    return next((int(text) for text in numbers if re.fullmatch("[45][0-9][0-9]", text)), None)


def _message(status: int, fields: list[tuple[str, str]]) -> str:
    if 300 <= status < 400:
        return f"HTTP {status}: redirects are not followed; set base_url to the final address"
    said = [text for key, text in fields if key in _MESSAGE_KEYS] or [text for _, text in fields]
    text = readable(" ".join(dict.fromkeys(said)))
    return f"HTTP {status}: {text}" if text else f"HTTP {status}"


def _plain(text: str) -> str:
    text = _cut(text, MAX_TEXT)
    return MARKUP.sub(" ", text) if "<" in text else text


def _cut(text: str, limit: int) -> str:
    """Cut between words: half of an echoed key would slip past redaction."""
    if len(text) <= limit:
        return text
    return " ".join([*(text[:limit] + "…").split()[:-1], "…"])
