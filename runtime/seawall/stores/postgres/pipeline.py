"""Any number of statements in one round trip, with a limit on the server's silence.

It uses psycopg's wrapper of libpq, as psycopg's own pipelines wait for a silent server for ever.
"""

import selectors
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from ..sql.placeholders import numbered

TIMEOUT = 10.0  # for an answer, and for a server that is away when the process starts
_MOST_PREPARED = 256
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # neither holds a file
_Key = tuple[str, tuple[int, ...]]  # a statement, and the types of its values


class Outcome(list[Any]):
    """A statement's rows."""

    changed = 0


class Pipeline:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._connection = psycopg.connect(autocommit=True, **options)
        self.libpq = self._connection.pgconn
        self.may_prepare = False
        self._types = Transformer(self._connection)
        self._waiting: list[tuple[str, list[Any], Outcome]] = []
        self._prepared: dict[_Key, bytes] = {}
        self._numbers = count()
        self._selector = _Selector()
        self._selector.register(self.libpq.socket, selectors.EVENT_READ)
        self.libpq.enter_pipeline_mode()

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def add(self, statement: str, values: Mapping[str, Any]) -> Outcome:
        text, names = numbered(statement)
        self._waiting.append((text, [values[name] for name in names], outcome := Outcome()))
        return outcome

    def discard(self) -> None:
        self._waiting.clear()

    def run(self) -> None:
        """All that was added. The first statement to fail raises, and later ones are not run."""
        try:
            expected = self._send()
            results = self._receive()
        except BaseException:  # nobody knows what is still on the wire
            self.close()
            raise
        for result, purpose in zip(results, expected, strict=False):
            if result.status == ExecStatus.FATAL_ERROR:
                raise _error_from(result)
            if isinstance(purpose, tuple):
                self._prepared[purpose[0]] = purpose[1]
            elif result.status == ExecStatus.TUPLES_OK and result.ntuples:
                self._types.set_pgresult(result)
                purpose += self._types.load_rows(0, result.ntuples, tuple)
                self._types.set_pgresult(None)
            if isinstance(purpose, Outcome):
                purpose.changed = result.command_tuples or 0

    def has_input(self) -> bool:
        return bool(self._selector.select(0))

    def close(self) -> None:
        self._connection.close()

    def _send(self) -> list[Outcome | tuple[_Key, bytes]]:
        """Gives what each result will be for: a statement's rows, or its being prepared."""
        libpq, waiting, self._waiting = self.libpq, self._waiting, []
        expected: list[Outcome | tuple[_Key, bytes]] = []
        new: dict[_Key, bytes] = {}
        for text, values, outcome in waiting:
            data = self._types.dump_sequence(values, [PyFormat.AUTO] * len(values))
            types, formats = self._types.types or (), self._types.formats
            name = self._prepared.get(key := (text, types)) or new.get(key)
            if not name and self.may_prepare and len(self._prepared) < _MOST_PREPARED:
                name = new[key] = b"s%d" % next(self._numbers)
                libpq.send_prepare(name, text.encode(), types)
                expected.append((key, name))
            if name:
                libpq.send_query_prepared(name, data, formats)
            else:
                libpq.send_query_params(text.encode(), data, types, formats)
            expected.append(outcome)
        libpq.pipeline_sync()
        if libpq.flush():
            self._selector.modify(libpq.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while libpq.flush():
                self._wait()
            self._selector.modify(libpq.socket, selectors.EVENT_READ)
        return expected

    def _receive(self) -> list[PGresult]:
        results: list[PGresult] = []
        try:
            while True:
                while self.libpq.is_busy():
                    self._wait()
                if (result := self.libpq.get_result()) is not None:
                    if result.status == ExecStatus.PIPELINE_SYNC:
                        return results
                    results.append(result)
                elif self.is_closed:
                    raise psycopg.OperationalError("the server closed the connection")
        except psycopg.OperationalError:
            for result in results:  # it may have said why it hung up
                if result.status == ExecStatus.FATAL_ERROR:
                    raise _error_from(result) from None
            raise

    def _wait(self) -> None:
        if not self._selector.select(TIMEOUT):
            raise psycopg.OperationalError(f"no answer for {TIMEOUT:g} s")
        self.libpq.consume_input()


def _error_from(result: PGresult) -> psycopg.Error:
    """Without its detail, which may quote a row."""
    code, message = map(
        result.error_field, (DiagnosticField.SQLSTATE, DiagnosticField.MESSAGE_PRIMARY)
    )
    kind: type[psycopg.Error] = psycopg.OperationalError
    with suppress(KeyError):
        kind = psycopg.errors.lookup((code or b"").decode())
    return kind((message or result.error_message).decode(errors="replace"))
