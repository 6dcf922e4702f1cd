"""The tables of jobs in Postgres, and the statements about them."""

from seawall_machines.jobs.job import FORMAT

from ..jobs import newer_format
from ..sql.database import Session
from ..sql.jobs.statements import Dialect, Statements
from .session import NOW, PostgresSession

CHANNEL = "seawall_jobs"
NOTIFY = f"SELECT CAST(pg_notify('{CHANNEL}', '') AS text)"

_TEXT = 'text COLLATE "C" NOT NULL'
_ROWID = "rowid bigint GENERATED ALWAYS AS IDENTITY"  # the order in which rows came
_DIGEST = "sha256(decode(replace({}, chr(92), chr(92) || chr(92)), 'escape'))"
# Every move of a job leaves a dead entry at the head of an index, for each claim to step over. So
# they are swept by their number, and not by their share of a table that keeps its history.
_SWEPT_OFTEN = """WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    vacuum_index_cleanup = on, vacuum_truncate = off
)"""
_TABLES = (
    f"""CREATE TABLE IF NOT EXISTS seawall.jobs (
        id {_TEXT} PRIMARY KEY, state {_TEXT}, token {_TEXT}, at double precision NOT NULL,
        lane {_TEXT}, body text NOT NULL, {_ROWID}
    ) {_SWEPT_OFTEN}""",
    "CREATE INDEX IF NOT EXISTS jobs_by_state ON seawall.jobs (state, at, rowid)",
    "CREATE INDEX IF NOT EXISTS jobs_by_lane ON seawall.jobs (lane, at, rowid) WHERE lane > ''",
    f"CREATE TABLE IF NOT EXISTS seawall.steps (job {_TEXT}, step {_TEXT}, data text NOT NULL)",
    f"""CREATE UNIQUE INDEX IF NOT EXISTS steps_by_job
        ON seawall.steps (job, {_DIGEST.format("step")})""",
    # A message has no number until it has been delivered.
    f"""CREATE TABLE IF NOT EXISTS seawall.messages (
        job {_TEXT}, id {_TEXT}, number bigint, topic text NOT NULL, data text, {_ROWID} PRIMARY KEY
    ) {_SWEPT_OFTEN}""",
    f"""CREATE UNIQUE INDEX IF NOT EXISTS messages_by_id
        ON seawall.messages (job, {_DIGEST.format("id")})""",
    "CREATE INDEX IF NOT EXISTS messages_by_number ON seawall.messages (job, number)",
    """CREATE INDEX IF NOT EXISTS messages_undelivered
        ON seawall.messages (job) WHERE number IS NULL""",
    f"""CREATE TABLE IF NOT EXISTS seawall.events (
        job {_TEXT}, number bigint, run text NOT NULL, base bigint NOT NULL, data text NOT NULL,
        PRIMARY KEY (job, number)
    )""",
    f"CREATE TABLE IF NOT EXISTS seawall.schedules (name {_TEXT} PRIMARY KEY, fired bigint)",
    f"CREATE TABLE IF NOT EXISTS seawall.clock (at double precision NOT NULL) {_SWEPT_OFTEN}",
    "CREATE TABLE IF NOT EXISTS seawall.jobs_format (format integer PRIMARY KEY)",
    f"INSERT INTO seawall.jobs_format VALUES ({FORMAT}) ON CONFLICT DO NOTHING",
    # Logical replication refuses to change a table that has no key, unless it is told this.
    "ALTER TABLE seawall.steps REPLICA IDENTITY FULL",
    "ALTER TABLE seawall.clock REPLICA IDENTITY FULL",
)
DIALECT = Dialect(
    table_of=PostgresSession.table_of,
    key="id",
    now=NOW,
    among="= ANY (ARRAY (SELECT json_array_elements_text(CAST(CAST(:{} AS text) AS json))))",
    lookup="CROSS JOIN LATERAL (SELECT ctid, * FROM {table} WHERE {on} OFFSET 0) AS found",
    as_bytes="convert_to({}, 'UTF8')",
    indexable=_DIGEST,
    event_is_in="ctid = ANY (ARRAY (SELECT found.ctid {}))",
    lock="ORDER BY id FOR UPDATE",
    lock_unless_held="FOR UPDATE SKIP LOCKED",
)
SQL = Statements(DIALECT)
ROWS = f"""
    SELECT id, state, token, at, convert_to(body, 'UTF8')
    FROM json_array_elements_text(CAST(CAST(:keys AS text) AS json)) WITH ORDINALITY AS asked
    {DIALECT.lookup.format(table="seawall.jobs", on="id = asked.value")} ORDER BY ordinality
"""


def set_up(db: Session) -> None:
    assert isinstance(db, PostgresSession)
    db.create(*_TABLES)
    [(found,)] = db.execute("SELECT max(format) FROM seawall.jobs_format")
    if (found or 0) > FORMAT:
        raise newer_format(db.name, found)
