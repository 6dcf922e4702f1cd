"""The file of answers, which is replaced in one step, and only if a run wrote it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from seawall_machines.failures.errors import ValidationError

from .source import STDIN
from .workbook import PRIVATE, STORE, Workbook


class Output:
    def __init__(self, path: Path, input: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.folder = self.path.with_name(f"{self.path.name}.seawall")
        if not self.path.parent.is_dir():
            raise ValidationError(f"cannot write {path}: there is no such folder")
        if input != STDIN and input.exists() and self.path.exists() and self.path.samefile(input):
            raise ValidationError(f"{path} is the input; name another file for the answers")
        if not (self.folder / STORE).exists():
            self.check(())

    def check(self, written: Iterable[str]) -> None:
        """`written` are the digests of the files that earlier runs wrote."""
        if not self.path.exists():
            return
        if not (written and self.path.is_file() and _digest(self.path) in written):
            raise ValidationError(
                f"{self.path} was not written by `seawall run`, or has been changed since; "
                "move it away and run again, and no answer will be paid for twice"
            )

    def write(self, workbook: Workbook, write: Callable[[BinaryIO], object]) -> None:
        """The folder is first told that the new file is this run's."""
        draft = self.folder / "output.part"
        draft.unlink(missing_ok=True)
        draft.touch(PRIVATE)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        workbook.note_output(_digest(draft))
        self.check(workbook.outputs())
        if self.path.exists():
            shutil.copymode(self.path, draft)
        draft.replace(self.path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
