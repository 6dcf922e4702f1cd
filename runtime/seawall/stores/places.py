"""Which store is used when none is named, and making room for it."""

import logging
import os
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

logger = logging.getLogger("seawall")

DEFAULT_STORE = "seawall.db"
_PROGRAMS = "programs"
_NOT_THE_PROGRAM = ("seawall", "contextlib")


def default_store(config: object) -> str:
    """Never in the working directory, or starting in another would start a budget anew."""
    if named := os.environ.get("SEAWALL_STORE"):
        return named
    if isinstance(config, str | os.PathLike):
        return os.path.abspath(os.path.join(os.path.dirname(config), DEFAULT_STORE))
    program = _program()
    name = f"{Path(program).stem}-{sha256(os.fsencode(program)).hexdigest()[:12]}.db"
    return os.fspath(state_folder() / _PROGRAMS / name)


def state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.path.abspath(state), "seawall")


def _program() -> str:
    """The file that opens the runtime. A notebook has none, and is known by its folder."""
    frame = sys._getframe()
    while (
        frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_PROGRAM
    ):
        frame = frame.f_back
    with suppress(OSError):  # the working directory is gone
        return os.path.abspath(frame.f_globals.get("__file__") or ".")
    return ""


def make_room(store: str) -> None:
    """For a default store that is not there yet. If this fails, opening it fails and says why."""
    path, shared = Path(store), state_folder() / DEFAULT_STORE
    with suppress(OSError, sqlite3.Error):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if path.parent == shared.parent / _PROGRAMS and shared.exists():
            _copy(shared, path)  # all of a user's programs once kept their spending there
            logger.warning("the new store %s starts with the spending in %s", path, shared)
            return
    logger.warning("budgets start from nothing, in the new store %s", store)


def _copy(source: Path, target: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=target.parent) as draft:
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(draft.name)) as new:
            old.backup(new)
        with suppress(FileExistsError):  # another process was first
            os.link(draft.name, target)
