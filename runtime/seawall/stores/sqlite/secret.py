"""The gateway's secrets, one a line, in a file of their own beside the database."""

import os
import tempfile
from pathlib import Path

import anyio.to_thread

from seawall_machines.failures.errors import StoreError

from ..secret import VARIABLE, merged


async def sync_file(path: Path, known: list[str], new: str) -> tuple[list[str], int]:
    return await anyio.to_thread.run_sync(_sync, path, known, new)


async def sync_nowhere(known: list[str], new: str) -> tuple[list[str], int]:
    return known or [new], 0


def _sync(path: Path, known: list[str], new: str) -> tuple[list[str], int]:
    try:
        kept, lost = merged(stored := _read(path), known, new)
        if kept != stored:
            _write(path, kept)
            stored = _read(path)
        return stored or known, lost
    except OSError as error:
        raise StoreError(f"cannot keep {path}: {error.strerror}; or set {VARIABLE}") from None


def _read(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text().strip().split("\n") if line]
    except FileNotFoundError:
        return []


def _write(path: Path, lines: list[str]) -> None:
    """If another gateway writes over it, the next look puts these back."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "secret")
        draft.touch(0o600)
        with draft.open("w") as file:
            file.write("\n".join(lines))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
