"""A table's rows as a run's lines, and that run's outcomes as `Rows`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.config import Config
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.batch import MISFIT, SETTINGS, Status, settings_of
from seawall_machines.jobs.job import JobRequest
from seawall_machines.records import Usage

from ...core.calls.options import chat_request
from ...core.config.keywords import check_params
from ...providers.apis import embeddings
from ...providers.apis.codec import plain
from ...providers.apis.embeddings.inputs import check_fields
from ...providers.apis.embeddings.reading import stored_vectors
from ...providers.apis.formats import with_output_schema
from ...providers.apis.images import with_image_parts
from ...providers.output import OutputForm, with_format
from ...stores.jobs import MAX_BYTES
from ..batch.report import Tally
from ..batch.table import Line, LineTable, line_of
from ..batch.terms import Terms
from ..batch.workbook import Workbook
from ..workers.queue import check_request
from .prompts import prompter
from .reading import Table
from .results import Row, RowError, Rows

_PAGE = 256


class Asking:
    """What every row asks. Its mistakes are raised before the table is read."""

    def __init__(
        self, config: Config, model: str, prompt: Any, params: dict[str, Any], terms: Terms
    ) -> None:
        self._prompt_of: Callable[[dict[str, Any]], Any] = prompter(prompt)
        params = plain(with_output_schema({k: v for k, v in params.items() if v is not None}))
        check_params(params)
        if terms.packs:
            check_fields(params)
            if terms.form or "system" in params:
                raise ValidationError("embeddings take no `system`, and have no typed output")
        elif (request := chat_request("Hi", {**params})).body.get("n", 1) != 1:
            raise ValidationError("a row has one answer, so `n` must be 1; repeat the row for more")
        elif terms.form:
            with_format(request, terms.form.response_format)  # it refuses a second format
            params["response_format"] = terms.form.response_format
        self.form, self.is_embedding = terms.form or OutputForm.asked_by(params), terms.packs
        tags, api = {SETTINGS: settings_of(config, model)}, embeddings.NAME * terms.packs
        named = "", model, None, terms.request_class, params, tags
        self._request = JobRequest(*named, api=api, is_checked=self.form is not None)
        check_request(self._request)

    def lines(self, table: Table) -> Iterator[Line]:
        for number, row in table.rows():
            try:
                line = line_of(number, self._asked(self._prompt_of(row)))
                if len(line.body) > MAX_BYTES:
                    raise ValueError(f"its prompt is over the limit of {MAX_BYTES >> 20} MiB")
            except ValidationError:
                raise
            except ValueError as error:
                table.fault(number, error)
            else:
                yield line

    def _asked(self, prompt: Any) -> JobRequest:
        request = self._request
        if request.api:
            if not isinstance(prompt, str):
                raise ValidationError("only text can be embedded, and the prompt gave messages")
            return replace(request, params=request.params | {"input": prompt})
        if isinstance(prompt, str):
            return replace(request, prompt=prompt)
        check_request(request := replace(request, prompt=plain(with_image_parts(prompt))))
        return request


class _Stored(Struct, array_like=True, gc=False):
    status: str
    text: str | None
    vectors: str
    error: RowError | None
    usage: Usage
    model: str
    data: bytes  # a typed answer's JSON


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Stored).decode


class _Answers(Sequence[Row]):
    """In the lines' temporary file, so that they outlast the folder and take no memory."""

    def __init__(self, lines: LineTable, form: OutputForm | None) -> None:
        self._lines, self._form = lines, form

    def __len__(self) -> int:
        return self._lines.total

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _PAGE):
            yield from self[start : start + _PAGE]

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, int):
            return self[index : index + 1][0]
        query = "SELECT row FROM answers WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
        found = self._lines.db.execute(query, (index.start, index.stop)).fetchall()
        return [self._row(_decode(row)) for (row,) in found]

    def _row(self, stored: _Stored) -> Row:
        vector = stored_vectors(stored.vectors)[0] if stored.vectors else None
        row = Row(
            stored.status, stored.text, None, vector, stored.error, stored.usage, stored.model
        )
        if stored.error or not self._form or stored.data == b"null":  # as if it calls a tool
            return row
        if not self._form.is_type:
            return replace(row, output=(data := msgspec.json.decode(stored.data)), data=data)
        read = self._form.read(stored.text)
        if isinstance(read, str):  # a validator has changed its mind
            return replace(row, status=Status.FAILED, error=RowError(MISFIT, read))
        return replace(row, output=read.value, data=read.data)


def rows_of(
    table: Table, lines: LineTable, workbook: Workbook | None, asking: Asking, tally: Tally
) -> Rows:
    """An empty table has no workbook."""

    def stored() -> Iterator[tuple[bytes]]:
        for _, _, job in workbook.outcomes() if workbook else ():
            grade, result = tally.add(job), job.result
            error = RowError(grade.code, grade.message) if grade.code else None
            text, vectors, model = None, "", result.model if result else ""
            if result:
                text, vectors = (None, result.body) if job.request.api else (result.text, "")
            data = msgspec.json.encode(result and result.output)
            yield (_encode(_Stored(grade.status, text, vectors, error, job.usage, model, data)),)

    with lines.db:
        lines.db.execute("BEGIN")
        lines.db.execute("CREATE TABLE answers (row BLOB)")
        lines.db.executemany("INSERT INTO answers VALUES (?)", stored())
    schema, is_embedding = asking.form.schema if asking.form else None, asking.is_embedding
    answers = _Answers(lines, asking.form)
    return Rows(table, answers, schema=schema, is_embedding=is_embedding, usage=tally.usage)
