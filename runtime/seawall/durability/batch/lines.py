"""Reading the lines of a batch as requests."""

from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any
from unicodedata import normalize

import msgspec

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.batch import SETTINGS, settings_of
from seawall_machines.jobs.job import JobRequest

from ...core.calls.runtime import Runtime
from ...core.config.keywords import check_params, is_secret
from ...providers.apis import embeddings
from ...providers.apis.embeddings.inputs import parts_of
from ...providers.output.requests import format_in
from ...stores.jobs import to_json
from ..workers.queue import check_request
from .formats import Format
from .source import ONE_OBJECT, Source
from .table import Line, line_of

_NUMBERS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "top_k", "seed", "top_logprobs"), int),
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), float),
}
_ALL_NUMBERS = _NUMBERS | {"max_output_tokens": int, "dimensions": int}  # with a body's own
# The keys of a plain line that go to the provider. Any other is taken for the user's own data.
_PARAMS = {
    *_NUMBERS,
    *("stop", "logit_bias", "reasoning_effort", "verbosity", "response_format", "service_tier"),
    *("tools", "tool_choice", "parallel_tool_calls", "logprobs"),
}
# A key that is close to one of these, with a value that suits it, is a misspelling. Everyday
# words are left out, as `seeds` and `tool` are likely data.
_DISTINCTIVE: dict[str, type | tuple[type, ...]] = {
    **{name: (int, float, str) for name in _NUMBERS if name != "seed"},
    **dict.fromkeys(("system", "reasoning_effort", "verbosity", "service_tier"), str),
    **dict.fromkeys(("response_format", "logit_bias"), dict),
    **dict.fromkeys(("parallel_tool_calls", "logprobs"), bool),
    "tool_choice": (str, dict),
}
_OWN = {"id", "custom_id", "prompt", "messages", "system", "model"}
_OPENAI_OWN = {"id", "custom_id", "method", "url", "body"}
_ANTHROPIC_OWN = {"id", "custom_id", "params"}
_PATHS = {
    "/chat/completions": "openai",
    "/responses": "responses",
    embeddings.PATH: embeddings.NAME,
}
_ROLES = {"system", "developer", "user", "assistant", "tool"}  # a server may know others
_STREAMING = {"stream", "stream_options"}
_EVERYDAY = {"key", "token", "password", "secret", "headers"}  # more likely data than a credential
_MAX_NOTES = 20


class Reader:
    def __init__(
        self,
        runtime: Runtime,
        model: str | None,
        request_class: str,
        format: Format = "seawall",
        common: dict[str, Any] | None = None,
    ) -> None:
        """`common` are parameters for every line, unless it has its own."""
        self._common = {name: _param(name, value) for name, value in (common or {}).items()}
        self._system = self._common.pop("system", None)
        self._format = format
        self._runtime = runtime
        self._default = None if model is None else runtime.resolve(model)
        self._request_class = request_class
        self._tags = cache(lambda model: {SETTINGS: settings_of(runtime.config, model)})
        self._resolve = lru_cache(1000)(self._look_up)
        self._sent, self._kept, self._dropped = Counter[str](), Counter[str](), Counter[str]()
        self._replaced = Counter[str]()

    def read(self, source: Source) -> Iterator[Line]:
        """The good lines. The source is told of the others."""
        for place, (number, fields) in enumerate(source.values(), 1):
            try:
                yield self._line(fields, number, place)
            except RecursionError:
                source.fault(number, "nested too deeply")
            except ValueError as error:
                source.fault(number, error)

    def notes(self) -> Iterator[str]:
        """What was made of the lines' keys, with the number of lines for each."""
        fates = {
            "sent with the prompt": self._sent,
            'not sent, but copied to "data"': self._kept,
            "taken for credentials, and neither sent nor copied": self._dropped,
        }
        for fate, keys in fates.items():
            if keys:
                named = (f"{name!r:.60} ({count:,})" for name, count in keys.items())
                yield f"keys that are {fate}: {', '.join(named)}"
        if "n" in self._kept and "n" not in self._common:
            yield "'n' is data, so each line gets one answer; --param n=3 would ask for three"
        yield from (f"{note} ({count:,} of the lines)" for note, count in self._replaced.items())

    def _line(self, fields: Any, number: int, place: int) -> Line:
        if not isinstance(fields, dict):
            raise ValueError(ONE_OBJECT)
        id = fields.get("id") if fields.get("custom_id") is None else fields["custom_id"]
        if not (id is None or type(id) in (str, int, float)):
            raise ValueError("the id must be a string or a number")
        spare_id = {} if fields.get("id") in (None, id) else {"id": fields["id"]}
        if api := _api_of(fields):
            own = _ANTHROPIC_OWN if api == "anthropic" else _OPENAI_OWN
            data = {name: value for name, value in fields.items() if name not in own}
            fields = fields["params" if api == "anthropic" else "body"]
            known = fields.keys() - (_OWN if api == "openai" else {"model"}) - _STREAMING
            others = fields.keys() - _OWN - _PARAMS if api == "openai" else set()
        else:
            known, others = _PARAMS, fields.keys() - _OWN - _PARAMS
            data = {name: value for name, value in fields.items() if name in others}
        for name in sorted(others):
            _check_spelling(name, fields[name])
        params = {
            name: _param(name, value)
            for name, value in fields.items()
            if name in known and value is not None
        }
        prompt: str | list[dict[str, Any]] = ""
        if api in ("", "openai"):
            prompt, params = _prompt(fields, self._system), self._common | params
        elif self._common or self._system:
            raise ValueError("its body is in another API, so it takes no parameters but its own")
        self._check_body(api, params)
        model = self._model(fields.get("model"), api)
        check_params(params)
        secrets = [name for name in data if name not in _EVERYDAY and is_secret(name)]
        data = spare_id | {name: value for name, value in data.items() if name not in secrets}
        _count(self._dropped, secrets)
        _count(self._sent, {**params, "system": 0} if fields.get("system") else params)
        _count(self._kept, data)
        named = prompt, model, None, self._request_class, params, self._tags(model)
        request = JobRequest(*named, api=api, is_checked=format_in(params) is not None)
        check_request(request)
        name, kept = to_json(place if id is None else id), to_json(data) if data else ""
        return line_of(number, request, name, kept)

    def _check_body(self, api: str, body: dict[str, Any]) -> None:
        if api == "anthropic":
            _prompt({"messages": body.get("messages", [])})
        elif api == "responses" and not (body.get("input") or body.get("prompt")):
            raise ValueError('the body of a request for /v1/responses must have an "input"')
        elif api == embeddings.NAME:
            parts_of(body)
            if self._format == "anthropic":
                raise ValueError("Anthropic's format cannot hold embeddings")

    def _model(self, name: Any, api: str) -> str:
        if not isinstance(name, str | None):
            raise ValueError("the model must be a string")
        model, is_replaced = self._resolve(name)
        if is_replaced:
            if api == embeddings.NAME:
                raise ValueError(
                    f"no endpoint serves {name!r:.60}, and the vectors of {model!r} would not "
                    "compare with its own; change the line's model, or add an endpoint"
                )
            _count(self._replaced, [f"{model!r} answers in place of {name!r:.60}"])
        return model

    def _look_up(self, name: str | None) -> tuple[str, bool]:
        """The model for a name in a line, and whether `--model` had to stand in for it."""
        try:
            return self._runtime.resolve(name or self._default), False
        except ValidationError as error:
            endpoints = self._runtime.config.endpoints.values()
            serving = {each.model for each in endpoints if each.upstream_model == name}
            if len(serving) == 1:
                return serving.pop(), False
            if self._default is None:
                raise ValueError(f"{error}; --model names one for such lines") from None
            return self._default, True


def _api_of(line: dict[str, Any]) -> str:
    """The API of a line from a provider's batch. On a plain line these keys are the user's data."""
    body, params = line.get("body"), line.get("params")
    is_plain = line.get("prompt") is not None or line.get("messages") is not None
    if isinstance(body, dict) and ("messages" in body or not is_plain):
        url = str(line.get("url", "/chat/completions" if "messages" in body else ""))
        for path, api in _PATHS.items():
            if url.endswith(path):
                return api
        raise ValueError(f"the url must be one of {', '.join(f'/v1{path}' for path in _PATHS)}")
    return "anthropic" if isinstance(params, dict) and not is_plain else ""


def _count(counts: Counter[str], names: Iterable[str]) -> None:
    for name in names:
        if name in counts or len(counts) < _MAX_NOTES:
            counts[name] += 1


def _check_spelling(name: str, value: Any) -> None:
    meant = _resembled(name)
    if meant and isinstance(value, _DISTINCTIVE[meant]):
        raise ValueError(
            f"unknown key {name!r:.60}; did you mean {meant!r}? If it is your own data, rename it"
        )


@lru_cache(1024)
def _resembled(name: str) -> str | None:
    """The key that this one is a slip away from. A longer one, as `temperature_c`, is data."""
    letters = name.lower().replace("_", "").replace("-", "")
    for known in _DISTINCTIVE:
        theirs = known.replace("_", "")
        is_near = abs(len(letters) - len(theirs)) <= 2 and not name.startswith(f"{known}_")
        if is_near and SequenceMatcher(None, letters, theirs).ratio() >= (
            0.82 if len(theirs) > 4 else 1
        ):
            return known
    return None


def _param(name: str, value: Any) -> Any:
    try:  # a table's export writes 20 as 20.0 or "20"
        return msgspec.convert(value, _ALL_NUMBERS.get(name, Any), strict=False)
    except msgspec.ValidationError:
        kind = "a whole number" if _ALL_NUMBERS[name] is int else "a number"
        raise ValueError(f'"{name}" must be {kind}, not {value!r:.60}') from None


def _prompt(fields: dict[str, Any], system: Any = None) -> str | list[dict[str, Any]]:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    system = system if fields.get("system") is None else fields["system"]
    if (prompt is None) == (messages is None):
        raise ValueError('it must have either "prompt" or "messages", or a "body" with "messages"')
    if not isinstance(system, str | None):
        raise ValueError('"system" must be a string')
    if messages is None:
        if not (isinstance(prompt, str) and prompt):
            raise ValueError('"prompt" must be a string that is not empty')
        if not system:
            return prompt
        messages = [{"role": "user", "content": prompt}]
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError('"messages" must be a list of one or more objects, each with a "role"')
    for role in (each["role"] for each in messages if each["role"] not in _ROLES):
        if (meant := normalize("NFKC", role).strip(" .:").lower()) in _ROLES:
            raise ValueError(f"unknown role {role!r:.60}; did you mean {meant!r}?")
    return [{"role": "system", "content": system}, *messages] if system else messages


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)
