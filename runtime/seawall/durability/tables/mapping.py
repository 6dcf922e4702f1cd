"""`runtime.map`, in two halves, so that blocking code can read its table in its own thread."""

import hashlib
import logging
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio

from seawall_machines.failures.errors import AgentError, ValidationError

from ...core.calls.options import pop_options
from ...core.calls.runtime import Runtime, endpoints_of
from ...core.calls.scope import current_recorder
from ...providers.apis.state import account_of
from ...providers.output import MAX_ANSWER_ATTEMPTS, OutputForm
from ...stores.places import state_folder
from ..batch.batch import open_batch
from ..batch.progress import Display, open_display
from ..batch.report import Tally
from ..batch.table import LineTable, disk_errors
from ..batch.terms import Terms
from ..batch.workbook import Workbook
from ..workers.queue import check_within
from .answers import Asking, rows_of
from .reading import Table
from .results import Rows as Rows

logger = logging.getLogger("seawall")

_UNFINISHED = "the map's batches go on at their provider; a map with resume=%r collects them"
_OF_THE_COMMAND = {
    "max_cost": "give it a `tenant` that has a budget",
    "dry_run": "`seawall run --dry-run` estimates a cost",
    "limit": "give it a part of the table",
}


class TableMap:
    def __init__(
        self,
        runtime: Runtime,
        table: Any,
        prompt: Any,
        *,
        output: Any = None,
        embed: bool = False,
        resume: str | os.PathLike[str] | None = None,
        within: object = None,
        concurrency: int = 256,
        progress: bool = True,
        max_answer_attempts: int = MAX_ANSWER_ATTEMPTS,
        **params: Any,
    ) -> None:
        if current_recorder.get():
            raise ValidationError("in a workflow, call `map` inside a step, and give it `resume`")
        for name in _OF_THE_COMMAND.keys() & params.keys():
            raise ValidationError(f"`map` takes no `{name}`; {_OF_THE_COMMAND[name]}")
        if not (resume is None or (isinstance(resume, str | os.PathLike) and os.fspath(resume))):
            raise ValidationError(f"resume must be a folder's path, not {resume!r:.60}")
        options: dict[str, Any] = {**pop_options(params)}
        model, request_class = runtime.resolve(options.pop("model")), options.pop("request_class")
        self._model, self._tags = model, options.pop("tags") or {}
        self._terms = Terms(
            request_class=request_class or "background",
            concurrency=concurrency,
            tenant=options.pop("tenant"),
            within=check_within(within),
            form=None if output is None else OutputForm.of(output),
            max_answer_attempts=max_answer_attempts,
            packs=bool(embed),
            options={name: value for name, value in options.items() if value is not None},
        )
        self._terms.check(runtime)
        self._asking = Asking(runtime.config, model, prompt, params, self._terms)
        self._runtime, self._source, self._shows = runtime, table, progress
        self._resume = Path(resume).expanduser().absolute() if resume else None
        self._display: Display | None = None

    def reading(self) -> Iterator[None]:
        """Read and check the whole table, with a pause now and then."""
        self._table, self._lines = Table(self._source), LineTable()
        with disk_errors("copy the table", sqlite3.Error):  # an OSError may be the prompt's own
            yield from self._lines.reading(self._asking.lines(self._table))
        if self._shows and self._lines.total:
            self._display = open_display(logs=False)

    async def answer(self) -> Rows:
        table, lines, runtime = self._table, self._lines, self._runtime
        if not lines.total:
            return rows_of(table, lines, None, self._asking, Tally())
        with disk_errors("keep the answers"), ExitStack() as stack:
            folder = self._folder(stack)
            workbook = Workbook(lines, folder, self._terms, stack)
            await anyio.to_thread.run_sync(workbook.open)
            await anyio.to_thread.run_sync(workbook.submit, runtime.config)
            async with open_batch(runtime, workbook, self._terms, self._tags) as batch:
                try:
                    await batch.run(self._display)
                finally:
                    if batch.left and batch.worker.tiers.planner.awaited:
                        logger.warning(_UNFINISHED, os.fspath(folder))
            unfinished = await anyio.to_thread.run_sync(workbook.finish, not batch.cause)
            rows = await anyio.to_thread.run_sync(
                rows_of, table, lines, workbook, self._asking, Tally()
            )
            if unfinished and not (self._resume or batch.cause):  # only its batches are to be kept
                workbook.forget_answers()
        if batch.cause and (batch.left or batch.failed):
            message = f"stopped, as {batch.cause}; the error's metadata has the rows so far"
            raise AgentError(message, metadata={"rows": rows})
        if not (self._resume or unfinished):
            shutil.rmtree(folder, ignore_errors=True)
        return rows

    def _folder(self, stack: ExitStack) -> Path:
        if self._resume:
            return self._resume
        if not self._terms.within:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seawall-")))
        # A provider's batch outlives a kill, so the same call must be able to find it again.
        accounts = sorted(map(account_of, endpoints_of(self._runtime, self._model)))
        digest = hashlib.blake2b(repr((accounts, self._terms.tenant)).encode(), digest_size=12)
        for (each,) in self._lines.db.execute("SELECT digest FROM lines ORDER BY number"):
            digest.update(each.encode())
        return state_folder() / "maps" / digest.hexdigest()
