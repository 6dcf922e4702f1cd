"""`seawall run`: answer every row of a table, or every line of a file of prompts."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import anyio
from cyclopts import Parameter

from seawall_machines.failures.errors import AgentError, ValidationError
from seawall_machines.jobs.duration import TOKENS_A_SECOND, USUAL_OUTPUT
from seawall_machines.money.dollars import dollars
from seawall_machines.records import Usage

from ..core.calls.runtime import Runtime, open_runtime
from ..core.config.loading import load_config
from ..core.config.options import check_tenant
from ..durability.batch.batch import Batch, open_batch
from ..durability.batch.ceiling import OWN_TENANT, check_prices, limit_cost
from ..durability.batch.estimate import Estimate
from ..durability.batch.formats import WRITERS, Format
from ..durability.batch.lines import Reader
from ..durability.batch.output import Output
from ..durability.batch.progress import open_display
from ..durability.batch.report import Tally
from ..durability.batch.source import Source
from ..durability.batch.table import LineTable, disk_errors
from ..durability.batch.terms import Terms
from ..durability.batch.workbook import Workbook
from ..durability.tables.answers import Asking, rows_of
from ..durability.tables.reading import Table
from ..durability.tables.results import check_output
from ..durability.workers.worker import GRACE
from ..providers.output import OutputForm
from .terminal import Flag, find_config, quiet_log, safe_line, seconds_in, tell
from .worker import stop_on_signals

Writer = Callable[[Workbook, Tally, BinaryIO], None]

_TABLES = (".csv", ".tsv", ".parquet")


def run(
    input: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    embed: Flag = False,
    schema: str | None = None,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    max_tokens: int | None = None,
    param: Annotated[list[str] | None, Parameter(negative="")] = None,
    within: str | None = None,
    model: str | None = None,
    config: Path | None = None,
    request_class: str = "background",
    concurrency: int = 256,
    no_fallback: Flag = False,
    format: Format = "seawall",
    tenant: str | None = None,
    limit: int | None = None,
    max_cost: float | None = None,
    dry_run: Flag = False,
) -> None:
    """Answer every row of a table or a file of prompts. Run it again to resume, and to retry.

    Parameters
    ----------
    input
        With --prompt, a CSV, Parquet or JSONL table. Otherwise JSONL lines with "prompt" or
        "messages" and an optional "id", or from a provider's batch.
        A name that ends in .gz is unpacked, and - is standard input.
    output
        The answers, in the input's order. A table's are in the format that the name's ending says.
        Progress is kept in the folder OUTPUT.seawall. Only --dry-run can do without it.
    prompt
        What each row asks, with its columns in braces, such as 'Label this: {review}'.
    embed
        Embed the text of each row's prompt, in place of answering it.
    schema
        A JSON Schema that each answer must fit: a file, or the JSON itself.
    system
        A system prompt for every row.
    max_tokens
        The limit on each answer.
    param
        Another parameter for every row, such as temperature=0. It may be repeated.
    within
        The time to finish in, such as 12h or 90m, by the cheapest tier that will. A provider's
        batch API may be used, which stores the prompts until they are answered.
    model
        The model for lines that name none that the config serves.
    config
        By default, seawall.toml.
    request_class
        The class of every call.
    concurrency
        The most lines to have under way at once.
    no_fallback
        Let only a line's own model answer it, and send again the lines that another has answered.
    format
        Write the rows as that provider's batch API does. Changing it sends nothing again.
    tenant
        The tenant of every call, whose limits and budget then hold.
    limit
        Take only this many lines, from the start. A later run keeps their answers.
    max_cost
        Stop before this run spends more than this many USD.
    dry_run
        Check the input, and estimate the tokens, cost and time of what has no answer yet.
        Nothing is sent or written.
    """
    if not (output or dry_run):
        raise ValidationError("name a file for the answers with -o, or give --dry-run")
    check_tenant(tenant)
    for name, value in (("limit", limit), ("max-cost", max_cost), ("max-tokens", max_tokens)):
        if value is not None and not 0 < value < 1e12:
            raise ValidationError(f"--{name} must be a positive number, not {value}")
    _check_kinds(input, output, prompt is not None, embed, format)
    params = dict(map(_parameter, param or ()))
    params |= {k: v for k, v in (("system", system), ("max_tokens", max_tokens)) if v is not None}
    path = find_config(config)
    tenants = load_config(path).tenants if path else {}
    has_budget = tenant in tenants and tenants[tenant].budget is not None
    # A config with a budget keeps all spending. `--max-cost` alone starts no store.
    is_kept = any(each.budget for each in tenants.values())
    store = ":memory:" if dry_run or (max_cost and not is_kept) else None
    form = None if schema is None else _form(schema)
    if form and prompt is None:  # a line may have its own
        params, form = params | {"response_format": form.response_format}, None
    terms = Terms(
        request_class=request_class,
        concurrency=concurrency,
        tenant=tenant or (OWN_TENANT if max_cost else None),
        within=seconds_in(within),
        form=form,
        packs=embed,
        options={"fallbacks": []} if no_fallback else {},
    )

    async def answer(runtime: Runtime, files: ExitStack) -> None:
        terms.check(runtime)
        target, lines = output and Output(output, input), LineTable()
        files.callback(lines.close)
        # Nothing else is under way while the files are read and written, so that may block.
        if prompt is None:
            reader = Reader(runtime, model, request_class, format, params)
            write = _read_lines(lines, Source(input), reader, limit, format)
        else:
            asking = Asking(runtime.config, runtime.resolve(model), prompt, params, terms)
            write = _read_table(lines, Table(input, limit=limit), asking, output)
        workbook = target and Workbook(lines, target.folder, terms, files)
        if dry_run or not (output and target and workbook):
            if workbook:
                workbook.find_paid(runtime.config)
            estimate = Estimate(runtime.config, terms, lines.unpaid(terms.packs))
            return _foretell(estimate, lines.total, terms)
        if max_cost:
            check_prices(runtime.config)
        workbook.open()
        target.check(workbook.outputs())
        workbook.submit(runtime.config)
        if terms.tenant and max_cost:
            await limit_cost(runtime, terms.tenant, max_cost, workbook.batches.values())
        if workbook.shelved:
            tell(
                f"note: sending {_lines(workbook.shelved)} again, as the earlier answer "
                "is unusable, or came from another model or other settings"
            )
        async with open_batch(runtime, workbook, terms) as batch:
            batch.worker.tiers.planner.on_note = lambda text: tell(f"note: {safe_line(text)}")
            if max_cost:
                whose = " or its tenant's budget" if has_budget else ""
                batch.over_budget = f"another line would pass --max-cost{whose}"
            await _work(batch, "lines" if prompt is None else "rows")
        if unfinished := workbook.finish(not batch.cause):
            tell(
                f"note: batches that are still at their provider: {unfinished:,}; "
                "the same command collects them, and deletes their files"
            )
        # An output with no answers is written only to replace an earlier input's.
        if not (workbook.kept or batch.answered or batch.failed or output.exists()):
            tell(f"0 of {_lines(lines.total)} answered")
            raise _stopped(batch.cause)
        tally = Tally()
        target.write(workbook, lambda file: write(workbook, tally, file))
        _sum_up(tally, workbook.kept, output, batch.cause, batch.usage)

    async def main() -> None:
        async with open_runtime(path, store=store) as runtime:
            task = f"keep the answers for {output}" if output else "copy the input"
            with disk_errors(task), ExitStack() as files:
                await answer(runtime, files)

    with quiet_log():
        anyio.run(main, backend="trio")


def _check_kinds(input: Path, output: Path | None, is_table: bool, embed: bool, to: Format) -> None:
    if is_table:
        if to != "seawall":
            raise ValidationError("--format is for a file of prompts; a table's is by its name")
        if output:
            check_output(output)
    elif embed or Path(input.name.lower().removesuffix(".gz")).suffix in _TABLES:
        raise ValidationError("say what each row asks, as with --prompt 'Label this: {review}'")
    elif output and output.suffix.lower() in _TABLES:
        raise ValidationError(
            f"with no --prompt the answers are JSONL; for {output}, give --prompt '{{prompt}}'"
        )


def _parameter(given: str) -> tuple[str, Any]:
    name, sign, value = given.partition("=")
    if not (name and sign):
        raise ValidationError(f"--param takes NAME=VALUE, such as temperature=0, not {given!r:.60}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _form(schema: str) -> OutputForm:
    name = "--schema" if schema.lstrip().startswith("{") else schema
    try:
        read = json.loads(schema if name == "--schema" else Path(schema).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValidationError(f"{name}: cannot read a JSON Schema: {error}") from None
    if not isinstance(read, dict):
        raise ValidationError(f'{name}: a JSON Schema is an object, such as {{"type": "string"}}')
    try:
        return OutputForm.of(read)
    except ValidationError as error:
        raise ValidationError(f"{name}: {error}") from None


def _read_lines(
    lines: LineTable, source: Source, reader: Reader, limit: int | None, format: Format
) -> Writer:
    for _ in lines.reading(islice(reader.read(source), limit)):
        pass
    lines.check_ids(source)
    if not lines.total:
        raise ValidationError(f"{source.name} has no lines")
    for note in reader.notes():
        tell(f"note: {safe_line(note)}")
    row_of = WRITERS[format]
    return lambda workbook, tally, file: file.writelines(
        row_of(id, data, job, tally.add(job)) for id, data, job in workbook.outcomes()
    )


def _read_table(lines: LineTable, table: Table, asking: Asking, output: Path | None) -> Writer:
    for _ in lines.reading(asking.lines(table)):
        pass
    if not lines.total:
        raise ValidationError(f"{table.name} has no rows")
    return lambda workbook, tally, file: rows_of(table, lines, workbook, asking, tally).write(
        file, output.suffix if output else ""
    )


def _foretell(estimate: Estimate, total: int, terms: Terms) -> None:
    if paid := total - estimate.lines:
        print(f"{paid:,} of {_lines(total)} need not be sent, and cost nothing more")
    for model, part in estimate.parts.items():
        print(
            f"{safe_line(model)}: {_lines(part.rows)}, about {part.usage.input_tokens:,} input "
            f"and {part.usage.output_tokens:,} output tokens"
        )
    cost, most = estimate.cost_within, estimate.cost
    basis = "as a model has no price" if cost is None else "with every answer as long as its limit"
    print(f"cost: {dollars(cost)}, {basis}")
    if cost != most:
        print(f"  or up to {dollars(most)}, if it takes ordinary calls to be on time")
    if estimate.unlimited:
        print(f"  {USUAL_OUTPUT} tokens are assumed for {_lines(estimate.unlimited)} with no limit")
    time = f"{timedelta(seconds=ceil(estimate.seconds))}{' in calls' * bool(terms.within)}"
    print(
        f"time: {time}, by the declared limits, "
        f"and at {TOKENS_A_SECOND} tokens a second for each call"
    )


async def _work(batch: Batch, unit: str) -> None:
    async with anyio.create_task_group() as tasks:
        await tasks.start(stop_on_signals, lambda s: batch.stop("it was interrupted", s), GRACE)
        await batch.run(open_display(logs=True, unit=unit) if batch.left else None)
        tasks.cancel_scope.cancel()


def _sum_up(tally: Tally, kept: int, output: Path, cause: str, used: Usage) -> None:
    """Raises unless every line is answered."""
    answered, total = tally.answered, tally.statuses.total()
    tell(f"{answered:,} of {_lines(total)} answered in {output}, {answered - kept:,} by this run")
    for detail in tally.details():
        tell(f"  {safe_line(detail)}")
    if tally.usage.cost is not None:
        now = dollars(used.cost if used.total_tokens else 0.0)
        tell(f"  cost: {dollars(tally.usage.cost)} for these lines, {now} by this run")
    if answered < total and cause:
        raise _stopped(cause)
    if answered < total:
        raise AgentError(
            f"{total - answered:,} of the lines failed, the first with: {tally.first_error}\n"
            "Run the same command to try them again."
        )
    if cause:
        tell(f"note: {cause}")


def _lines(count: int) -> str:
    return "1 line" if count == 1 else f"{count:,} lines"


def _stopped(cause: str) -> AgentError:
    return AgentError(f"stopped, as {cause}\nRun the same command to resume.")
