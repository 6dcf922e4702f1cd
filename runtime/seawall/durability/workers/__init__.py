"""Durable jobs: a queue in SQLite, Postgres or Redis, and the worker that runs them.

A job's decisions are in `seawall_machines.jobs`.
"""

from seawall_machines.failures.errors import StoreError
from seawall_machines.jobs.job import (
    Job,
    JobError,
    JobFailure,
    JobRequest,
    JobResult,
    JobState,
    Wait,
)

from ..workflows.steps import JobStep
from .events.following import JobEvent
from .held import LeaseLostError
from .operations.blocking import BlockingQueue, open_queue_sync
from .operations.schedules import Schedule
from .queue import JobQueue, open_queue
from .worker import Worker

__all__ = [
    "BlockingQueue",
    "Job",
    "JobError",
    "JobEvent",
    "JobFailure",
    "JobQueue",
    "JobRequest",
    "JobResult",
    "JobState",
    "JobStep",
    "LeaseLostError",
    "Schedule",
    "StoreError",
    "Wait",
    "Worker",
    "open_queue",
    "open_queue_sync",
]
