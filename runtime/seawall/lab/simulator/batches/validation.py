"""What OpenAI checks in a batch's input file. One bad line fails the whole batch."""

from typing import Any

import msgspec
from msgspec import Struct

from ..embeddings import texts_of
from ..prompts import Prompt
from ..steps import parse
from .batch import Row

MOST_REQUESTS = MOST_INPUTS = 50_000
MOST_BYTES = 200_000_000  # the smaller reading of "200 MB"
_MOST_PROBLEMS = 100


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class _Line(Struct, forbid_unknown_fields=True, gc=False):
    custom_id: str = ""
    method: str = ""
    url: str = ""
    body: msgspec.Raw = msgspec.Raw()


class _Body(Struct, gc=False):
    model: str = ""
    stream: bool | None = None


_read_line = msgspec.json.Decoder(_Line).decode
_read_body = msgspec.json.Decoder(_Body).decode


class Input:
    """An input file, read for one endpoint."""

    def __init__(self, content: bytes, endpoint: str) -> None:
        self.rows: list[Row] = []
        self.model: str | None = None
        self.tokens = 0
        self.problems: list[Problem] = []
        self._endpoint, self._ids, self._inputs = endpoint, set[str](), 0
        lines = content.removesuffix(b"\n").split(b"\n")
        if len(content) > MOST_BYTES:
            self._exceed("input_file_size", f"{MOST_BYTES:,} bytes")
        elif len(lines) > MOST_REQUESTS:
            self._exceed("requests", f"{MOST_REQUESTS:,} requests")
        else:
            for number, line in enumerate(lines, 1):
                if (found := self._take(line)) and len(self.problems) < _MOST_PROBLEMS:
                    self.problems.append(msgspec.structs.replace(found, line=number))
            if self._inputs > MOST_INPUTS:
                self._exceed("embedding_inputs", f"{MOST_INPUTS:,} embedding inputs")

    def _exceed(self, what: str, limit: str) -> None:
        message = f"The batch input file is over the maximum of {limit}."
        self.problems.append(Problem(f"maximum_{what}_exceeded", message))

    def _take(self, text: bytes) -> Problem | None:
        try:
            line = _read_line(text)
            body = _read_body(line.body) if line.body else _Body()
        except msgspec.ValidationError as error:
            return Problem("invalid_request", str(error))
        except ValueError:
            return Problem("invalid_json_line", "This line is not parseable as valid JSON.")
        required: dict[str, Any] = msgspec.structs.asdict(line) | {"body.model": body.model}
        for name, value in required.items():
            if not value:
                message = f"Missing required parameter: '{name}'."
                return Problem("missing_required_parameter", message, name)
        self.model = self.model or body.model
        if line.custom_id in self._ids:
            return Problem("duplicate_custom_id", "This custom_id is not unique.", "custom_id")
        self._ids.add(line.custom_id)
        if line.method != "POST":
            return Problem("invalid_method", "The method must be POST.", "method")
        if line.url != self._endpoint:
            return Problem("mismatched_endpoint", "The URL is not the batch's endpoint.", "url")
        if body.model != self.model:
            return Problem("mismatched_model", "A batch may use only one model.", "body.model")
        if body.stream:
            return Problem("streaming_unsupported", "A batch cannot stream.", "body.stream")
        fields = parse(line.body)
        self.tokens += Prompt(fields).tokens
        if self._endpoint == "/v1/embeddings" and "input" in fields:
            self._inputs += len(texts_of(fields))
        self.rows.append(Row(line.custom_id, line.body))
        return None
