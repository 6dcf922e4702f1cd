"""Each module registers its days in `DAYS`."""

from benchmarks.days import caches, overload, people, silence, streams, waits
from benchmarks.days.figures import DAYS, play

__all__ = ["DAYS", "caches", "overload", "people", "play", "silence", "streams", "waits"]
