"""The gateway's standard output and error, neither of which may ever make it wait."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..gateway.line_writer import LineWriter
from ..gateway.request_log import event_line
from .terminal import safe

_OUTPUT, _ERROR = 1, 2


class Outputs(logging.Handler):
    def __init__(self, records: LineWriter, messages: LineWriter) -> None:
        super().__init__()
        self.records, self._messages = records, messages
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def tell(self, message: str) -> None:
        self._messages.write(safe(message).encode(errors="backslashreplace"))

    def tell_of_losses(self) -> None:
        if lost := self.records.dropped:
            self.tell(f"up to {lost:,} lines of the log were lost, as standard output took no more")

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.tell(self.format(record))
        except Exception:
            self.handleError(record)


@contextmanager
def open_outputs() -> Iterator[Outputs]:
    """It also takes over logging."""
    with ExitStack() as stack:
        records = messages = LineWriter(_OUTPUT, lambda n: event_line("lines_dropped", count=n))
        if not os.path.sameopenfile(_OUTPUT, _ERROR):  # or one's lines could cut into the other's
            messages = stack.enter_context(LineWriter(_ERROR, b"%d lines were dropped".__mod__))
        stack.callback((outputs := Outputs(records, messages)).tell_of_losses)
        stack.enter_context(records)
        logging.root.addHandler(outputs)
        stack.callback(logging.root.removeHandler, outputs)
        yield outputs
