"""How far a call, and each of its attempts, has come.

Both are made for every call, so they keep their own state and look their moves up in a table.
"""

from enum import StrEnum, auto

from ..table import Lookup, Moves


class CallState(StrEnum):
    TRYING = auto()  # only now may it start another attempt
    ANSWERED = auto()  # an attempt has won, and any others are being cancelled
    STOPPED = auto()  # it will fail, once its attempts have been cancelled
    STREAMING = auto()  # its caller is reading the answer
    ENDED = auto()


class LeaseState(StrEnum):
    WAITING = auto()  # it may still be routed elsewhere
    GRANTED = auto()  # nothing has been sent, so giving it up costs nothing
    SENT = auto()  # silence now counts toward a hedge and a timeout
    UNREAD = auto()  # a stream waits for its reader, which is no fault of the endpoint's
    READING = auto()  # silence counts again, and only the reading task may settle it
    SETTLED = auto()


_C, _L = CallState, LeaseState
CALL_MOVES: Moves[CallState] = (
    ("answer", _C.TRYING, _C.ANSWERED),
    ("stop", _C.TRYING, _C.STOPPED),
    ("stop", _C.STOPPED, _C.STOPPED),
    ("stop", _C.ANSWERED, _C.ANSWERED),
    ("stream", _C.ANSWERED, _C.STREAMING),
    ("break", _C.STREAMING, _C.TRYING),
    *(("end", state, _C.ENDED) for state in (_C.TRYING, _C.ANSWERED, _C.STOPPED, _C.STREAMING)),
)
LEASE_MOVES: Moves[LeaseState] = (
    ("grant", _L.WAITING, _L.GRANTED),
    ("send", _L.GRANTED, _L.SENT),
    ("receive", _L.SENT, _L.UNREAD),
    ("read", _L.UNREAD, _L.READING),
    ("receive", _L.READING, _L.UNREAD),
    *(("settle", state, _L.SETTLED) for state in _L if state is not _L.SETTLED),
)
CALL, LEASE = Lookup(CALL_MOVES), Lookup(LEASE_MOVES)

# Every call asks about these, and Python 3.11 is slow to find a member through its class.
TRYING, WAITING = CallState.TRYING, LeaseState.WAITING
