"""Taking over the providers' batches that an earlier run left under way."""

import sqlite3
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from seawall_machines.jobs.batch import Setup
from seawall_machines.jobs.job import Job
from seawall_machines.jobs.submission import Submission

from ...stores.jobs import DeadlineLane, body_of, decode_job, lane_named, lane_of
from ..workers.tiers.rows import STEP
from .packs import rows_in

_BATCHES = "SELECT id, body FROM store.jobs WHERE id > 'seawall-' AND id < 'seawall.'"
_IS_WANTED = """
    SELECT EXISTS (SELECT 1 FROM names WHERE job = :id)
    OR EXISTS (SELECT 1 FROM store.packed CROSS JOIN names USING (job) WHERE pack = :id)
"""
_UPDATE = "UPDATE store.jobs SET state = ?, at = ?, lane = ?, body = ? WHERE id = ?"
_NEVER = 1e10


def batches_in(db: sqlite3.Connection) -> dict[str, Job]:
    return {id: decode_job(body) for id, body in db.execute(_BATCHES).fetchall()}


def held_by(db: sqlite3.Connection, id: str, batch: Submission, setup: Setup) -> dict[str, Job]:
    """The jobs that wait for a batch, and whose answers from it would serve this run."""
    query = "SELECT data FROM store.steps WHERE job = ? AND step = ?"
    [(stored,)] = db.execute(query, (id, STEP))
    ids = msgspec.convert(stored, bytes).decode()
    query = "SELECT jobs.id, body FROM json_each(?) CROSS JOIN store.jobs ON jobs.id = value"
    jobs = ((name, decode_job(body)) for name, body in db.execute(query, (ids,)))
    upstream = batch.upstream_model
    return {name: job for name, job in jobs if job.batch == id and setup.awaits(job, upstream)}


def adopt(
    db: sqlite3.Connection, setup: Setup, timed: Callable[[Job], Job]
) -> tuple[dict[str, Job], int]:
    """Give them this run's deadline, and list in `kept` every job that must not be cleared.

    Gives the batches' own jobs, and how many of this run's rows they hold.
    """
    db.execute("CREATE TABLE kept (id TEXT PRIMARY KEY)")
    batches, rows = batches_in(db), 0
    if batches:
        db.execute("CREATE INDEX by_job ON names (job)")
    for id, own in batches.items():
        batch = own.submission
        assert batch
        with db:
            db.execute("BEGIN")
            for name, job in (held := held_by(db, id, batch, setup)).items():
                [(is_wanted,)] = db.execute(_IS_WANTED, {"id": name})
                job = replace(timed(job), is_cancelled=not is_wanted)
                db.execute(_UPDATE, ("waiting", _NEVER, lane_of(job), body_of(job), name))
                rows += rows_in(job) * is_wanted
            lane = lane_named(lane_of(timed(own)))
            if isinstance(lane, DeadlineLane):
                batch = replace(batch, deadline=lane.deadline, within=lane.within)
            else:  # this run does not wait
                batch = replace(batch, deadline=0)
            request = replace(own.request, request_class=lane.request_class)
            own = replace(own, request=request, submission=batch)
            db.execute(_UPDATE, ("queued", 0, lane_of(own), body_of(own), id))
            db.executemany("INSERT OR IGNORE INTO kept VALUES (?)", zip([id, *held]))
    return batches, rows
