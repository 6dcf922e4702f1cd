"""How far bulk work has come: a bar on a terminal or in a notebook, or lines for a log."""

import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from contextvars import copy_context
from html import escape
from importlib import import_module
from threading import RLock
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from ...showing import LOG_EVERY, safe_line, tell

if TYPE_CHECKING:
    from rich.console import Console


class Progress(Struct, frozen=True):
    done: int
    total: int
    detail: str  # one line, which may hold anything


class Display(ABC):
    """Any thread may use it. Work goes on if what it writes to has gone."""

    every: float  # seconds between updates

    def __init__(self, unit: str) -> None:
        self._unit, self._is_closed = unit, False

    def show(self, progress: Progress) -> None:
        if not self._is_closed:
            with suppress(OSError, ValueError):
                self._draw(progress)

    def close(self) -> None:
        """What was last shown stays."""
        self._is_closed = True

    @abstractmethod
    def _draw(self, progress: Progress) -> None: ...

    def _line(self, progress: Progress) -> str:
        count = f"{progress.done:,}/{progress.total:,} {self._unit}"
        return safe_line(f"{count}, {progress.detail}" if progress.detail else count)


def open_display(*, logs: bool, unit: str = "rows") -> Display | None:
    """Call it in the thread that asked for the work, which is how a notebook knows the cell."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _Cell(unit)
    if sys.stderr is None:
        return None
    from rich.console import Console  # slow to import

    console = Console(file=sys.stderr, force_jupyter=False)
    if console.is_interactive and not console.legacy_windows:
        return _Bar(unit, console)
    return _Log(unit) if logs else None


class _Log(Display):
    def __init__(self, unit: str) -> None:
        super().__init__(unit)
        self.every = LOG_EVERY

    def _draw(self, progress: Progress) -> None:
        tell(self._line(progress))


class _Cell(Display):
    every = 0.5

    def __init__(self, unit: str) -> None:
        super().__init__(unit)
        self._context = copy_context()  # where the kernel keeps the cell that is running
        display = import_module("IPython.display").display
        self._handle = display({"text/plain": "", "text/html": ""}, raw=True, display_id=True)

    def _draw(self, progress: Progress) -> None:
        line = self._line(progress).encode(errors="backslashreplace").decode()
        bar = f'<progress value="{progress.done}" max="{progress.total or 1}"></progress>'
        # Notebooks typeset what is between two dollar signs, as two costs would be, but not code.
        html = f'{bar} <code style="background: none; color: inherit">{escape(line)}</code>'
        forms = {"text/plain": line, "text/html": html}
        self._context.copy().run(self._handle.update, forms, raw=True)


class _Bar(Display):
    """The cursor waits at the top of the bars, so a redraw erases nothing that the host printed.

    rich's own live display would, unless it took over the host's stdout and stderr.
    """

    every = 0.25
    _lock = RLock()
    _drawn: ClassVar[dict["_Bar", str]] = {}  # there is one terminal, so bars are drawn together

    def __init__(self, unit: str, console: "Console") -> None:
        from rich import progress

        super().__init__(unit)
        self._console = console
        columns = progress.BarColumn, progress.MofNCompleteColumn, progress.TimeRemainingColumn
        self._table = progress.Progress(*(each() for each in columns), console=console)

    def _draw(self, progress: Progress) -> None:
        from rich.text import Text

        table, console = self._table, self._console
        with self._lock:
            if self._is_closed:  # by another thread, meanwhile
                return
            if not table.tasks:  # what was done before says nothing of the time that is left
                table.add_task("", total=progress.total, completed=progress.done)
            table.update(table.task_ids[0], total=progress.total, completed=progress.done)
            with console.capture() as captured:
                console.print(table.make_tasks_table(table.tasks))
                console.print(Text(safe_line(progress.detail)))  # wraps, where a column is cut
            self._drawn[self] = captured.get()
            self._write("")

    def close(self) -> None:
        with self._lock, suppress(OSError, ValueError):
            super().close()
            if last := self._drawn.pop(self, ""):
                self._write(last)

    def _write(self, kept: str) -> None:
        # The cursor could not go back to a line that has left the screen.
        lines = "".join(self._drawn.values()).splitlines(keepends=True)[: self._console.height - 1]
        back = f"\x1b[{len(lines)}A" if lines else ""
        self._console.file.write(f"\r\x1b[J{kept}{''.join(lines)}{back}")
        self._console.file.flush()
