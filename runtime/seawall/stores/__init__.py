"""What outlives a process, or is shared between several.

`store.py` says what every kind of store must provide, and `jobs.py` and `spending.py` give the
terms of the two large parts. Each folder here is one kind. Only `open_store` chooses between them.
"""

import os
import re
from pkgutil import resolve_name

from seawall_machines.failures.errors import ValidationError

from .store import Store

__all__ = ["Store", "open_store"]

# Each kind, with the schemes of its URLs. It is imported on first use, as it may need an extra.
_KINDS = {
    "sqlite:SqliteStore": ("",),
    "redis:RedisStore": ("redis://", "rediss://", "redis+sentinel://", "rediss+sentinel://"),
    "postgres:PostgresStore": ("postgresql://", "postgres://"),
}
_KEYWORDS = re.compile(r"(^|\s)(host|hostaddr|dbname|user|password|service)\s*=")


def open_store(url: str | os.PathLike[str]) -> Store:
    """The store at a URL or a file's path. Nothing is reached until one of its parts is opened."""
    url = os.fspath(url)
    if _KEYWORDS.search(url):  # as a file's name, it would hold the password and share nothing
        raise ValidationError("give a Postgres store as a postgresql:// URL, and not as keywords")
    is_url = ":/" in url[2:]  # a path on Windows may begin with a drive
    scheme = "".join(url.partition("://")[:2]) if is_url else ""
    for kind, schemes in _KINDS.items():
        if url and scheme in schemes:
            store: Store = resolve_name(f"{__name__}.{kind}")(url)
            return store
    known = ", ".join(each for schemes in _KINDS.values() for each in schemes if each)
    raise ValidationError(f"the store must be a file's path, or a URL that begins with {known}")
