"""The folder that holds a run's jobs and their answers. Everything here blocks."""

import os
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from seawall_machines.config import Config
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.batch import Setup, proof, upstreams_of
from seawall_machines.jobs.job import Job, JobRequest

from ...stores.jobs import body_of, decode_job, lane_of, to_json
from ...stores.sqlite.jobs import make_store
from ..workers.checking import checked
from . import packs
from .adoption import adopt, batches_in, held_by
from .naming import has_table, keep_owners, rename_earlier_answers, stored_digest
from .table import LineTable
from .terms import Terms

PRIVATE, STORE = 0o600, "jobs.db"

_GROUP = 20_000  # lines to a commit
_TABLES = """
    PRAGMA store.cache_size = -48000;
    CREATE TABLE IF NOT EXISTS store.outputs (digest TEXT);
    CREATE TABLE IF NOT EXISTS store.shelf (id TEXT, body TEXT);
    CREATE TABLE IF NOT EXISTS store.first_upstreams (model TEXT, upstream TEXT);
    CREATE TABLE IF NOT EXISTS store.packed (
        pack TEXT, place INTEGER, job TEXT, PRIMARY KEY (pack, place)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS store.owners (job TEXT PRIMARY KEY, owner TEXT) WITHOUT ROWID;
"""
# No other run is alive, so leases mean nothing. Answers stay, even to lines that are gone.
_CLEAR = """
    DELETE FROM store.jobs WHERE (state < 'succeeded' OR state > 'succeeded') AND id NOT IN kept;
    DELETE FROM store.packed WHERE pack NOT IN kept;
"""
# An answer that does not serve this run waits on the shelf, and comes back for one that it does.
_SORT_ANSWERS = """
    BEGIN;
    CREATE TABLE unfit AS SELECT DISTINCT id FROM names CROSS JOIN store.jobs ON id = job
    WHERE CASE WHEN state = 'succeeded' THEN NOT stands(CAST(body AS BLOB)) END;
    CREATE TABLE fit AS SELECT max(rowid) AS place FROM store.shelf
    WHERE (id IN unfit OR id NOT IN (SELECT id FROM store.jobs))
    AND CASE WHEN id IN (SELECT job FROM names) THEN stands(CAST(body AS BLOB)) END GROUP BY id;
    INSERT INTO store.shelf SELECT id, body FROM store.jobs WHERE id IN unfit;
    DELETE FROM store.jobs WHERE id IN unfit;
    INSERT INTO store.jobs (id, state, token, at, lane, body)
    SELECT id, 'succeeded', 'restored', 0, '', body FROM store.shelf WHERE rowid IN fit;
    DELETE FROM store.shelf WHERE rowid IN fit;
    COMMIT;
"""
_COUNT_SHELVED = "SELECT count(*) FROM unfit WHERE id NOT IN (SELECT id FROM store.jobs)"
_COUNT_KEPT = """
    SELECT count(*) FROM names CROSS JOIN store.jobs ON id = job WHERE state = 'succeeded'
"""
# Lines that begin alike go together, while a provider's cache still has their beginning.
_UNSENT = """
    CREATE TABLE unsent AS SELECT number FROM lines CROSS JOIN names USING (number)
    WHERE job NOT IN (SELECT id FROM store.jobs) AND job NOT IN (SELECT job FROM store.packed)
    {grouped} ORDER BY prefix, number
"""
_IN_ORDER = """
    FROM unsent CROSS JOIN lines USING (number) CROSS JOIN names USING (number)
    WHERE unsent.rowid BETWEEN :first AND :last ORDER BY unsent.rowid
"""
_SUBMIT = "INSERT INTO store.jobs (id, state, token, at, lane, body)"
_TIMED = "json_set(body, '$.submitted', :began, '$.request.within', :within)"
_ANSWERS = """
    SELECT lines.id, data, job, ifnull(jobs.body, lines.body) FROM lines
    CROSS JOIN names USING (number) LEFT JOIN store.jobs ON jobs.id = job ORDER BY number
"""


class Workbook:
    """The answers to a table's lines."""

    def __init__(self, table: LineTable, folder: Path, terms: Terms, stack: ExitStack) -> None:
        self.folder, self.store, self.total = folder, folder / STORE, table.total
        self.unproven = Counter[str]()  # the answers that each of the lines' models has yet to give
        self.models: list[str] = []
        self.kept = 0  # the lines that have an answer already
        self.shelved = 0  # those that had one, and are queued again
        self.left = 0  # the rows to answer, where equal texts to embed are one
        self.batches: dict[str, Job] = {}  # that an earlier run left at their providers
        self._table, self._db, self._terms, self._stack = table, table.db, terms, stack

    def open(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        (self.folder / "lock").touch(PRIVATE)
        lock = sqlite3.connect(self.folder / "lock", timeout=0, check_same_thread=False)
        try:  # a lock that every system drops when its holder dies
            self._stack.enter_context(closing(lock)).execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise ValidationError(f"another run is writing to {self.folder}") from None
        make_store(self.store)
        self._attach()
        has_jobs = self._db.execute("SELECT 1 FROM store.jobs").fetchone()
        if has_jobs and not has_table(self._db, "outputs"):
            raise ValidationError(f"{self.store} is a queue of jobs; name another folder")
        self._db.executescript(_TABLES)
        rename_earlier_answers(self._db)

    def submit(self, config: Config) -> None:
        """Queue every line that has no answer which stands, and is in no provider's batch."""
        db, terms, began = self._db, self._terms, self._began()

        def timed(job: Job) -> Job:
            request = replace(job.request, within=terms.within, request_class=terms.request_class)
            return replace(job, request=request, submitted=began)

        self._table.name_jobs(terms.packs)
        keep_owners(db)
        packs.unpack(db, failed=False)
        setup = self._setup(config, may_write=True)
        self.batches, self.left = adopt(db, setup, timed)
        db.executescript(_CLEAR)
        self._sort_answers(setup)
        db.execute(_UNSENT.format(grouped="GROUP BY job" * terms.packs))
        [(unsent,)] = db.execute("SELECT count(*) FROM unsent")
        self.left += unsent

        @cache
        def lane(model: str) -> str:
            return lane_of(timed(Job(request=JobRequest("", model))))

        db.create_function("lane_of", 1, lane)
        body = _TIMED if terms.within else "body"
        for first in range(1, unsent + 1, _GROUP):
            values = {"first": first, "last": first + _GROUP - 1}
            if not terms.packs:
                selected = f"SELECT job, 'queued', 'submitted', 0, lane_of(model), {body}"
                timing = {"began": began, "within": terms.within}
                db.execute(f"{_SUBMIT} {selected} {_IN_ORDER}", values | timing)
                continue
            with db:
                db.execute("BEGIN")
                for id, pack in packs.packed(
                    db, db.execute(f"SELECT job, body {_IN_ORDER}", values)
                ):
                    row = id, lane_of(timed(pack)), body_of(timed(pack))
                    db.execute(f"{_SUBMIT} VALUES (?, 'queued', 'submitted', 0, ?, ?)", row)

    def finish(self, is_whole: bool) -> int:
        """After the work. Gives how many batches are still at their providers."""
        packs.unpack(self._db, failed=True)
        if is_whole:
            self._db.execute("DELETE FROM store.timing")
        return len(batches_in(self._db))

    def forget_answers(self) -> None:
        self._db.execute("DELETE FROM store.jobs WHERE state = 'succeeded'")

    def outcomes(self) -> Iterator[tuple[str, str, Job]]:
        """Each line's id and data, as JSON, and its job."""
        for id, data, name, body in self._db.execute(_ANSWERS):
            job = replace(decode_job(body), id=name)
            is_current = job.request.is_checked and not (job.result and job.result.problem)
            yield id, data, job if is_current else self._checked(job)

    def find_paid(self, config: Config) -> None:
        """Tell the table which lines a run would not send. The folder is not changed."""
        if self.store.exists():
            self._attach()
            self._db.executemany("INSERT OR IGNORE INTO paid VALUES (?, ?)", self._paid(config))

    def outputs(self) -> list[str]:
        return [digest for (digest,) in self._db.execute("SELECT digest FROM store.outputs")]

    def note_output(self, digest: str) -> None:
        self._db.execute("INSERT INTO store.outputs VALUES (?)", (digest,))

    def _attach(self) -> None:
        self._db.execute("ATTACH ? AS store", (os.fspath(self.store),))

        def detach() -> None:
            with suppress(sqlite3.Error):  # a failure has left it busy, and closing will do it
                self._db.execute("DETACH store")

        self._stack.callback(detach)

    def _began(self) -> float:
        """A run that resumes keeps the deadline that it had, unless that has passed."""
        now, within = time.time(), self._terms.within
        for earlier, began in self._db.execute("SELECT * FROM store.timing").fetchall():
            if within and within == earlier and began <= now < began + within:
                return float(began)
        self._db.execute("DELETE FROM store.timing")
        self._db.execute("INSERT INTO store.timing VALUES (?, ?)", (within, now))
        return now

    def _setup(self, config: Config, may_write: bool) -> Setup:
        db, first = self._db, defaultdict[str, set[str]](set)
        if has_table(db, "first_upstreams"):
            for model, upstream in db.execute("SELECT model, upstream FROM store.first_upstreams"):
                first[model].add(upstream)
        upstreams = upstreams_of(config)
        for model in upstreams.keys() - first.keys():
            first[model] = upstreams[model]
            if may_write:
                db.execute(
                    "INSERT INTO store.first_upstreams SELECT ?, value FROM json_each(?)",
                    (model, to_json(first[model])),
                )
        return Setup(config, first, self._terms.allows_fallback)

    def _checked(self, job: Job) -> Job:
        result = job.result and checked(job.request, job.result, self._terms.form)
        return job if result is job.result else replace(job, result=result)

    def _standing(self, body: bytes, setup: Setup) -> Job | None:
        try:
            job = decode_job(body)
        except ValueError:  # damaged, so its line is sent again
            return None
        # A type's own validators are no part of its schema, and may have changed.
        is_stale = (self._terms.form and self._terms.form.is_type) or not job.request.is_checked
        return job if setup.accepts(self._checked(job) if is_stale else job) else None

    def _sort_answers(self, setup: Setup) -> None:
        db = self._db
        for model, lines in db.execute("SELECT model, count(*) FROM lines GROUP BY model"):
            self.unproven[model] = proof(lines)
        self.models = [*self.unproven]

        def stands(body: bytes) -> bool:
            if (job := self._standing(body, setup)) and job.result and self.unproven:
                self.unproven -= Counter([job.result.model])
            return job is not None

        db.create_function("stands", 1, stands)
        db.executescript(_SORT_ANSWERS)
        [(self.shelved,)], [(self.kept,)] = db.execute(_COUNT_SHELVED), db.execute(_COUNT_KEPT)

    def _paid(self, config: Config) -> Iterator[tuple[str | None, str]]:
        """The digest and the name of each answer that stands, or that a batch will bring."""
        db, setup = self._db, self._setup(config, may_write=False)

        def rows_of(name: str, body: bytes, job: Job) -> Iterator[tuple[str | None, str]]:
            if not job.request.is_pack:
                yield stored_digest(body), name
                return
            for (row,) in db.execute("SELECT job FROM store.packed WHERE pack = ?", (name,)):
                yield row.partition("-")[0], row

        query = "SELECT id, CAST(body AS BLOB) FROM store.jobs WHERE state = 'succeeded'"
        if has_table(db, "shelf"):
            query += " UNION ALL SELECT id, CAST(body AS BLOB) FROM store.shelf"
        for name, body in db.execute(query):
            if job := self._standing(body, setup):
                yield from rows_of(name, body, job)
        # A run with no deadline cancels them, and may have to send all their rows again.
        for id, own in batches_in(db).items() if self._terms.within else ():
            assert own.submission
            for name, job in held_by(db, id, own.submission, setup).items():
                yield from rows_of(name, body_of(job).encode(), job)
