"""How much a request can make a provider bill.

Only what is listed here is taken to cost no more than its text. Anything else, such as a file,
stored state, a hosted tool or a field that is new, may bring in as much as the model can read.
"""

from collections.abc import Mapping, Sequence
from string import ascii_letters
from typing import Any

from msgspec import Raw

from seawall_machines.records import Extent

from .codec import LARGEST_COUNT, encode, plain
from .conversation import STATE
from .usage import count_of, surcharge_for, tier_of

_MOST_AN_IMAGE = 50_000  # tokens; gpt-4o-mini counts up to 48,169
_LIKELY_AN_IMAGE = 5_000
_WORDS = f"{ascii_letters} ".encode()  # any other byte may well be a token
_SAMPLE = 4096  # bytes, spread over a long text
_DEEPEST = 50

_CONVERSATION = ("messages", "input", "system", "instructions")
_SHOWN = ("functions", "tool_choice", "response_format", "text", "output_config", "prediction")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_SETTINGS = frozenset(
    (
        *("model", "stream", "stream_options", "n", "anthropic_version", STATE),
        *("stop", "stop_sequences", "best_of", "repeat_penalty", "repeat_last_n", "ignore_eos"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "verbosity"),
        *("logprobs", "top_logprobs", "parallel_tool_calls", "function_call", "include"),
        *("reasoning", "reasoning_effort", "reasoning_format", "thinking", "enable_thinking"),
        *("chat_template_kwargs", "truncation", "store", "background"),
        *("metadata", "client_metadata", "user", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("service_tier", "speed", "inference_geo", "dimensions", "encoding_format"),
    )
)
_TEXTS = (
    *("text", "input_text", "output_text", "refusal", "message"),
    *("reasoning", "summary_text", "reasoning_text", "thinking", "redacted_thinking"),
    *("tool_result", "function_call_output", "custom_tool_call_output"),
)
_CALLS = ("function", "custom", "tool_use", "function_call", "custom_tool_call")
_IMAGES = ("image", "image_url", "input_image")
_OWN_TOOLS = (None, "function", "custom", "namespace", "local_shell", "apply_patch")
# What a tool costs besides, by a word in its type.
_UNITS_OF_TOOLS = {"image": "generated_image", "search": "web_search", "": "hosted_tool"}


def extent_of(body: Mapping[str, Any], output: int | None = None) -> Extent:
    """`output` is its limit on each choice."""
    survey = _Survey()
    for name, value in body.items():
        if value is not None and name not in _SETTINGS:
            survey.field(name, value)
    text = text_extent(survey.texts)
    return Extent(
        most_prompt=text.most_prompt + survey.images * _MOST_AN_IMAGE,
        likely_prompt=text.likely_prompt + survey.images * _LIKELY_AN_IMAGE,
        output=output,
        choices=choices_of(body),
        rival_limit=max(survey.limits - {output}, default=0),
        is_open=survey.is_open,
        outlives=bool(body.get("background")),
        units=tuple(sorted(survey.units)),
        models=tuple(sorted(survey.models)),
        service_tier=tier_of(body.get("speed"), body.get("service_tier")),
        surcharge=surcharge_for(body.get("inference_geo")),
        reads_on=survey.reads_on,
    )


def choices_of(body: Mapping[str, Any]) -> int:
    if "n" not in body and "best_of" not in body:
        return 1
    return max(_at_most(body.get(name) or 1) for name in ("n", "best_of"))


def _at_most(count: Any) -> int:
    """One that is too large or makes no sense may be read as any number, as -1 often is."""
    return count_of(count) or LARGEST_COUNT


def text_extent(texts: Sequence[object]) -> Extent:
    """Of texts that get no answer. A token is at least a byte, and in words seldom under two."""
    strings = [each for each in texts if type(each) is str]
    text = "    ".join(strings)  # with room for a template's marks
    size, dense = _measure(text if text.isascii() else text.encode(errors="surrogatepass"))
    if len(strings) < len(texts):
        more, denser = _measure(encode([each for each in texts if type(each) is not str]))
        size, dense = size + more, dense + denser
    return Extent(size, int((size + dense) / 2), 0)


def _measure(text: str | bytes) -> tuple[int, float]:
    """Its bytes, and about how many are in no word. ASCII text is not copied to be measured."""
    sample = text[:: len(text) // _SAMPLE | 1]
    dense = (sample.encode() if isinstance(sample, str) else sample).translate(None, _WORDS)
    return len(text), len(text) * len(dense) / (len(sample) or 1)


class _Survey:
    def __init__(self) -> None:
        self.texts: list[Any] = []
        self.images = 0
        self.is_open = self.reads_on = False
        self.limits: set[int] = set()
        self.units: set[str] = set()
        self.models: set[str] = set()

    def field(self, name: str, value: Any) -> None:
        if name in _CONVERSATION:
            self._part(value, _DEEPEST)
        elif name in _SHOWN:
            self.texts.append(value)
        elif name == "tools" and isinstance(value, list | tuple):
            for tool in value:
                self._tool(tool if type(tool) is dict else plain(tool))
        elif name == "cache_control":
            self._cache(value)
        elif name == "modalities":
            self.units |= {f"{each}_output" for each in ("audio", "image") if each in str(value)}
        elif name in _LIMITS:  # servers differ on which of them counts
            self.limits.add(_at_most(value))
        elif type(value) is float and not value.is_integer():
            pass  # a fraction can only weigh something
        elif name != "context_management" or not _only_clears(value):
            if type(value) in (int, float) and value:  # it may be a server's own limit on output
                self.limits.add(_at_most(value))
            self._unknown(plain(value), _DEEPEST)
            if "search" in name:
                self.units.add("web_search")

    def _part(self, part: Any, depth: int) -> None:
        if type(part) is list and depth:
            texts = self.texts
            for each in part:
                # Most messages and parts are these, which this spares two calls.
                if type(each) is dict and len(each) == 2:
                    if "role" in each and "content" in each:
                        texts.append(each["role"])
                        each = each["content"]
                    elif each.get("type") == "text" and "text" in each:
                        each = each["text"]
                if type(each) is str or type(each) is Raw:
                    texts.append(each)
                else:
                    self._part(each, depth - 1)
        elif type(part) is not dict and isinstance(part, Mapping | list | tuple) and depth:
            self._part(plain(part) if isinstance(part, Mapping) else [*part], depth - 1)
        elif hasattr(part, "model_dump") and depth:
            self._part(plain(part), depth - 1)
        elif type(part) is not dict:
            self.texts.append(part)
        elif (kind := part.get("type")) in _IMAGES:
            self.images += 1
            self._cache(part.get("cache_control"))
        elif kind in _CALLS:  # what is inside is the model's own writing
            self.texts.append(part)
            self._cache(part.get("cache_control"))
        elif depth and (kind in _TEXTS or (kind is None and "role" in part)):
            self._turn(part, depth)
        else:
            self.is_open = True
            if "audio" in str(kind):
                self.units.add("audio_input")
            self._cache(part.get("cache_control"))

    def _turn(self, part: dict[str, Any], depth: int) -> None:
        # A reasoning item with no content is looked up by its id.
        self.is_open |= part.get("type") == "reasoning" and not part.get("encrypted_content")
        for name, value in part.items():
            if type(value) is str or name in ("annotations", "citations", STATE):
                self.texts.append(value)
            elif name == "cache_control":
                self._cache(value)
            elif value:
                self._part(value, depth - 1)

    def _tool(self, tool: Any) -> None:
        self.texts.append(tool)
        if type(tool) is dict:
            self._cache(tool.get("cache_control"))
            if (kind := tool.get("type")) not in _OWN_TOOLS:
                self.units.add(next(u for word, u in _UNITS_OF_TOOLS.items() if word in str(kind)))
                self._unknown(tool, _DEEPEST)

    def _cache(self, control: Any) -> None:
        if type(control) is dict and control.get("ttl") not in (None, "5m"):
            self.units.add("cache_write_1h")

    def _unknown(self, value: Any, depth: int) -> None:
        self.is_open = self.reads_on = True
        if type(value) is dict and type(model := value.get("model")) is str:
            self.models.add(model)
        if isinstance(value, dict | list) and depth:
            for each in value.values() if isinstance(value, dict) else value:
                self._unknown(each, depth - 1)


def _only_clears(management: Any) -> bool:
    """Clearing old turns costs nothing, where compacting them is another pass of the model."""
    edits = management.get("edits") if type(management) is dict else None
    return type(edits) is list and all(
        type(edit) is dict and str(edit.get("type")).startswith("clear_") for edit in edits
    )
