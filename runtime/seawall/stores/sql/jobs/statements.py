"""The statements about jobs, for any database that fills in a `Dialect`.

Each takes its whole group as one JSON text. The sqlite3 module gives up the GIL for every
statement, and a busy event loop is slow to return it.

A queue's statistics are always out of date. So a condition that must not choose the index is
written as `column || ''`.
"""

from collections.abc import Callable

from msgspec import Struct

from ...jobs import KEPT_EVENTS

TICK = 0.5  # the time is noted at least this often while jobs run
_DRAWN = 4096  # of each lane, for a probe


class Dialect(Struct, frozen=True, kw_only=True):
    """What the databases spell differently. Each has `{}` for what it is applied to."""

    table_of: Callable[..., str]
    key: str  # the column that finds a job's row, even a damaged one
    now: str
    among: str  # a test for being in the JSON array of that name
    lookup: str  # a join that searches {table} by its index, {on} each row before it
    as_bytes: str
    indexable: str  # a text of any length, as a unique index has it
    event_is_in: str  # a test for being one of the events that a FROM clause finds
    lock: str = ""  # in the order of the ids
    lock_unless_held: str = ""
    using: str = ""  # names the index for a search


class Statements:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self.key = dialect, dialect.key
        self._about_jobs(dialect)
        self._about_claims(dialect)
        self._about_messages(dialect)
        self._about_events(dialect)

    def draw(self, lanes: int) -> str:
        """One job at random from the lanes `:lane0` and on, and a queued one if there is any."""
        key = self._dialect.key
        firsts = " UNION ALL ".join(
            f"SELECT * FROM (SELECT {key} {_due(f'lane = :lane{n}')} LIMIT {_DRAWN}) AS lane{n}"
            for n in range(lanes)
        )
        return f"""
            SELECT {key} FROM seawall.jobs WHERE {key} IN ({firsts})
            AND lane || '' > '' AND at + 0 <= :now
            ORDER BY state != 'queued', random() LIMIT 1 {self._dialect.lock_unless_held}
        """

    def _about_jobs(self, d: Dialect) -> None:
        among, number = d.among.format("ids"), "double precision"
        self.clock = f"""
            SELECT {d.now}, noted, CASE WHEN abs({d.now} - noted) < {TICK} THEN false
            ELSE EXISTS (SELECT 1 FROM seawall.jobs WHERE state = 'running') END
            FROM (SELECT (SELECT at FROM seawall.clock LIMIT 1) AS noted) AS clock
        """
        self.note_time = f"""
            UPDATE seawall.clock SET at = :now
            WHERE at IN (SELECT at FROM seawall.clock WHERE at = :noted {d.lock_unless_held})
        """
        self.heads = f"SELECT id, token, state, at FROM seawall.jobs WHERE id {among} {d.lock}"

        # A long body is a value by itself, since reading it out of JSON costs more.
        columns = {"id": "text", "state": "text", "token": "text", "delay": number, "lane": "text"}
        self.writes = d.table_of("writes", **columns, body="text")
        cells = ", ".join(f"CAST(:{name} AS {kind}) AS {name}" for name, kind in columns.items())
        put = """
            INSERT INTO seawall.jobs AS jobs (id, state, token, at, lane, body)
            SELECT id, state, token, :now + delay, lane, body FROM {} AS writes WHERE true
            ON CONFLICT (id) DO
        """
        sources = self.writes, f"(SELECT {cells}, CAST(:body AS text) AS body)"
        self.insert = [put.format(source) + "NOTHING" for source in sources]
        update = """
            UPDATE SET state = excluded.state, token = excluded.token, at = excluded.at,
            lane = excluded.lane, body = coalesce(nullif(excluded.body, ''), jobs.body)
        """
        self.update = [put.format(source) + update for source in sources]
        self.delete = [
            f"DELETE FROM seawall.{table} WHERE {column} {among}"
            for table, column in (("jobs", "id"), ("events", "job"), ("messages", "job"))
        ]
        self.clear_steps = f"DELETE FROM seawall.steps WHERE job {among}"
        self.add_steps = f"""
            INSERT INTO seawall.steps (job, step, data)
            SELECT * FROM {d.table_of("steps", job="text", step="text", data="text")} AS given
            WHERE true ON CONFLICT (job, {d.indexable.format("step")})
            DO UPDATE SET data = excluded.data
        """
        self.listed = f"SELECT id FROM {d.table_of('ids', id='text')} AS listed"
        self.counts = f"""
            SELECT name, (SELECT count(*) FROM seawall.jobs WHERE state = name) AS size
            FROM {d.table_of("states", name="text")} AS states
        """

    def _about_claims(self, d: Dialect) -> None:
        self.due, self.strays = (
            f"SELECT {d.key} {_due(which)} LIMIT :limit {d.lock_unless_held}"
            for which in ("lane = :lane", f"{d.as_bytes.format('lane')} = :lane")
        )
        self.claim = f"""
            UPDATE seawall.jobs SET state = 'running', token = :token, at = :until, lane = ''
            WHERE {d.key} {d.among.format("keys")}
        """
        self.stepless = f"""
            SELECT id FROM seawall.jobs WHERE {d.key} {d.among.format("keys")}
            AND (SELECT 1 FROM seawall.steps WHERE job = id LIMIT 1) IS NULL
        """
        # Hops along the index from each lane to the next, however many jobs wait in them.
        first = f"""(
            SELECT lane FROM seawall.jobs {d.using.format("by_lane")}
            WHERE lane > {{}} AND lane > '' ORDER BY lane LIMIT 1
        )"""
        self.ready = f"""
            WITH RECURSIVE lanes (name) AS (
                SELECT {first.format("''")} UNION ALL
                SELECT {first.format("name")} FROM lanes WHERE name IS NOT NULL
            )
            SELECT {d.as_bytes.format("name")} AS name FROM lanes
            WHERE (SELECT 1 {_due("lane = name")} LIMIT 1) IS NOT NULL
        """

    def _about_messages(self, d: Dialect) -> None:
        untaken = f"seawall.messages {d.using.format('untaken')}"
        later = "job = seen.recipient AND number > seen.last AND data IS NOT NULL"
        topic, data = map(d.as_bytes.format, ("coalesce(topic, '')", "data"))
        self.messages = f"""
            SELECT recipient, number, {topic}, {data}
            FROM {d.table_of("seen", recipient="text", last="bigint")} AS seen
            {d.lookup.format(table=untaken, on=later)}
        """
        self.take = "UPDATE seawall.messages SET data = NULL WHERE number = :number AND job = :job"
        same_id = " = ".join(map(d.indexable.format, ("id", "CAST(:id AS text)")))
        self.recipient = f"""
            SELECT (SELECT state FROM seawall.jobs WHERE id = :job),
            EXISTS (SELECT 1 FROM seawall.messages WHERE job = :job AND {same_id})
        """
        self.post = """
            INSERT INTO seawall.messages (job, id, topic, data)
            SELECT jobs.id, CAST(:id AS text), CAST(:topic AS text), CAST(:data AS text)
            FROM seawall.jobs WHERE jobs.id = :job AND state || '' != 'succeeded'
            ON CONFLICT DO NOTHING
        """
        self.wake = f"""
            UPDATE seawall.jobs
            SET state = 'queued', at = CASE WHEN at < :now THEN at ELSE :now END
            WHERE id = :job AND state || '' = 'waiting' AND EXISTS (
                SELECT 1 FROM {untaken} WHERE job = :job AND number > :seen AND data IS NOT NULL
            )
        """

    def _about_events(self, d: Dialect) -> None:
        # An event's number is its number in its run, plus the last number from before that run.
        given = d.table_of("events", owner="text", this_run="text", place="bigint", item="text")
        self.log = f"""
            INSERT INTO seawall.events (job, number, run, base, data)
            SELECT owner, start + place, this_run, start, item FROM (
                SELECT *, coalesce((
                    SELECT CASE WHEN run = this_run THEN base ELSE number END FROM seawall.events
                    WHERE job = owner ORDER BY events.number DESC LIMIT 1
                ), 0) AS start FROM {given} AS given LIMIT {2**62}
            ) AS numbered WHERE true ON CONFLICT DO NOTHING
        """
        last = "SELECT number FROM seawall.events WHERE job = {} ORDER BY number DESC LIMIT 1"
        old = f"job = owner AND number <= ({last.format('owner')}) - {KEPT_EVENTS}"
        found = f"""
            FROM {d.table_of("jobs", owner="text")} AS logged
            {d.lookup.format(table="seawall.events", on=old)}
        """
        self.trim = f"DELETE FROM seawall.events WHERE {d.event_is_in.format(found)}"
        # The job's own row comes first. One statement sees it and its events at the same moment.
        self.events = f"""
            SELECT coalesce(({last.format(":id")}), 0) AS number, state, token AS data, 0 AS part
            FROM seawall.jobs WHERE id = :id UNION ALL SELECT * FROM (
                SELECT number, '' AS state, data, 1 AS part FROM seawall.events
                WHERE job = :id AND number > :after ORDER BY number LIMIT :limit
            ) AS page
        """


def _due(which: str) -> str:
    return f"FROM seawall.jobs WHERE lane > '' AND {which} AND at <= :now ORDER BY at, rowid"
