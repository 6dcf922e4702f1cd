"""New jobs and messages as part of a host's transaction, on the host's own connection.

It takes no lock that a worker needs, changes no setting, and no statement fails for a repeated id.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import asdict

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.job import Job

from ..connections import Fetch
from ..jobs import Send, Sent, Write, first_group, job_from, to_json
from ..sql.jobs import refusal_of, row_of
from .session import NOW
from .tables import NOTIFY, ROWS, SQL

# It reads no table, so it cannot fail in another database. A copy or a standby differs too.
IDENTITY = """
    SELECT current_database() || ' ' || CAST(extract(epoch FROM pg_postmaster_start_time()) AS text)
"""
_LONGEST_KEY = 2400  # bytes; an entry of an index holds about 2,700

# Above READ COMMITTED, a conflict with a row that a worker has since changed would be an error.
_INSERT = f"""
    WITH made AS (
        INSERT INTO seawall.jobs (id, state, token, at, lane, body)
        SELECT id, state, token, (SELECT {NOW}) + delay, lane, body FROM {SQL.writes} AS writes
        WHERE (SELECT 1 FROM seawall.jobs WHERE id = writes.id) IS NULL
        ON CONFLICT DO NOTHING RETURNING 1
    )
    SELECT count(*), ({NOTIFY}) FROM made
"""
_POST = f"WITH made AS ({SQL.post} RETURNING 1) SELECT count(*), ({NOTIFY}) FROM made"


class HostIntake:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    async def write(self, writes: Iterable[Write]) -> int:
        """Only of new jobs."""
        check_new(writes := [*writes])
        made, rest = 0, iter(writes)
        while group := first_group(rest):
            [(count, _)] = await self._fetch(_INSERT, {"writes": to_json([*map(row_of, group)])})
            made += count
        return made

    async def get(self, ids: Sequence[str]) -> list[Job]:
        rows = await self._fetch(ROWS, {"keys": to_json(ids)})
        return [job_from((id, state, token, at, body)) for id, state, token, at, body in rows]

    async def send(self, send: Send) -> Sent:
        [(state, is_repeated)] = await self._fetch(SQL.recipient, {"job": send.job, "id": send.id})
        if refusal := refusal_of(state, is_repeated):
            return refusal
        [(count, _)] = await self._fetch(_POST, asdict(send))
        if count:
            return "stored"
        [(state, is_repeated)] = await self._fetch(SQL.recipient, {"job": send.job, "id": send.id})
        return refusal_of(state, is_repeated) or "repeated"


def check_new(writes: Sequence[Write]) -> None:
    """A job that Postgres could not index would fail every commit that it was part of."""
    for write in writes:
        if max(len(write.id.encode()), len(write.lane.encode())) > _LONGEST_KEY:
            raise ValidationError(
                f"on Postgres, a job's id may take {_LONGEST_KEY} bytes, and so may the names of "
                f"its agent, model and class together; the job {write.id!r:.80} has more"
            )


def other_database(name: str) -> ValidationError:
    return ValidationError(
        f"`connection` is to another database or server than the queue's, which is {name}"
    )
