"""A run's lines, checked and copied to a temporary file, so that memory stays level."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from seawall_machines.failures.errors import StoreError
from seawall_machines.jobs.job import Job, JobRequest

from ...stores.jobs import body_of
from .naming import digest_of, prefix_of
from .source import Faults

_AT_A_TIME = 500
_NAME_JOBS = """
    CREATE TABLE names (number INTEGER PRIMARY KEY, job TEXT);
    INSERT INTO names SELECT number, digest || '-' || {rank} FROM lines ORDER BY number;
"""
_RANK = "row_number() OVER (PARTITION BY digest ORDER BY number)"
_UNPAID = """
    SELECT model, body FROM lines CROSS JOIN names USING (number)
    WHERE CAST(substr(job, 26) AS INTEGER) > (SELECT count(*) FROM paid WHERE digest = lines.digest)
"""
_REPEAT = """
    SELECT id, number, first FROM (
        SELECT id, number, lag(number) OVER (PARTITION BY id ORDER BY number) AS first FROM lines
    ) WHERE first ORDER BY number
"""


class Line(NamedTuple):
    number: int
    id: str  # as JSON; a table's rows have none
    digest: str
    prefix: bytes
    model: str
    body: str  # its job's
    data: str  # the keys that are the user's own, as JSON; empty for none


def line_of(number: int, request: JobRequest, id: str = "", data: str = "") -> Line:
    asked = digest_of(request), prefix_of(request), request.model or ""
    return Line(number, id, *asked, body_of(Job(request=request)), data)


class LineTable:
    def __init__(self) -> None:
        self.db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self.close = weakref.finalize(self, self.db.close)  # SQLite then removes the file
        self.total = 0
        self.db.executescript(f"""
            CREATE TABLE lines (number INTEGER PRIMARY KEY, {", ".join(Line._fields[1:])});
            CREATE TABLE paid (digest TEXT, id TEXT, PRIMARY KEY (digest, id));
        """)

    def reading(self, lines: Iterable[Line]) -> Iterator[None]:
        """Take in the whole input, with a pause now and then."""
        insert, rest = "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", iter(lines)
        with self.db:
            self.db.execute("BEGIN")
            while (count := self.db.executemany(insert, islice(rest, _AT_A_TIME)).rowcount) > 0:
                self.total += count
                yield

    def check_ids(self, faults: Faults) -> None:
        for id, number, first in self.db.execute(_REPEAT):
            hint = "; a line with no id has its place as one" if id.isdigit() else ""
            faults.fault(number, f"the id {id:.80} repeats that of line {first}{hint}")
        faults.check()

    def name_jobs(self, shares_answers: bool) -> None:
        """Identical lines get an answer each, unless those would be the same, as vectors are."""
        self.db.executescript(_NAME_JOBS.format(rank=1 if shares_answers else _RANK))

    def unpaid(self, shares_answers: bool) -> Iterator[tuple[str, str]]:
        """The model and the job's body of each line for which `paid` has no answer."""
        self.name_jobs(shares_answers)
        yield from self.db.execute(_UNPAID + "GROUP BY job" * shares_answers)


@contextmanager
def disk_errors(task: str, kind: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (kind, sqlite3.Error) as error:
        raise StoreError(f"cannot {task}: {error}") from error
