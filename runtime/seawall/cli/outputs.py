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

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.tell(self.format(record))
        except Exception:
            self.handleError(record)


@contextmanager
def open_outputs() -> Iterator[Outputs]:
    """It also takes over logging."""
    with ExitStack() as stack:
        records = messages = stack.enter_context(
            LineWriter(_OUTPUT, lambda count: event_line("lines_dropped", count=count))
        )
        if not os.path.sameopenfile(_OUTPUT, _ERROR):  # or one's lines could cut into the other's
            messages = stack.enter_context(LineWriter(_ERROR, b"%d lines were dropped".__mod__))
        logging.root.addHandler(outputs := Outputs(records, messages))
        stack.callback(logging.root.removeHandler, outputs)
        yield outputs
