"""A batch at a provider, as a store keeps it, and the room that a provider has for more.

Each phase is stored before the request that it allows. So whoever takes over after a kill knows
what the provider may have, and looks for that before any row is sent again.
"""

from enum import StrEnum, auto
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from ..failures.errors import AgentError
from ..table import Lookup, Moves
from .tiers import CANCELLING, EXPIRY, Availability, Timing

AGENT = "(batch)"  # what the job that follows a submission has for its agent
# Far below the providers' limits, so that one fits in memory and its answers come early.
MOST_ROWS, MOST_BYTES = 10_000, 32 * 2**20
MOST_TEXTS = 50_000  # to embed, which is OpenAI's limit
MOST_FAILURES = 2  # of one row in batches, after which it gets a call of its own
LANDING = 30.0  # for a request that was cut off to take effect
LOST_AFTER = EXPIRY + 3600.0
GONE_AFTER = 3600.0  # of being told so; one 404 may be a proxy's
KEPT = 30 * 86_400.0  # the longest that a provider keeps a batch's results
LONGEST_POLL = 60.0

FORGOTTEN = 10 * LONGEST_POLL  # another worker has seen a batch end
_LONGEST_CLEAN_UP = 3600.0
_SHRINK, _GROW, _OF_STATED = 0.7, 1.25, 0.9  # tokens are only estimated


class Phase(StrEnum):
    PACKED = auto()  # its rows wait for it, and a file may have been uploaded
    CREATING = auto()  # the batch may exist
    OPEN = auto()  # it does, and its id is known
    SETTLED = auto()  # its rows and its cost are dealt with, and only its files are left


MOVES: Moves[Phase] = (
    ("create", Phase.PACKED, Phase.CREATING),
    ("open", Phase.CREATING, Phase.OPEN),
    ("settle", Phase.PACKED, Phase.SETTLED),
    ("settle", Phase.CREATING, Phase.SETTLED),
    ("settle", Phase.OPEN, Phase.SETTLED),
)
_NEXT = Lookup(MOVES)


class Deposit(Struct, frozen=True):
    """The most that a batch can cost, charged to its tenant's budget until the cost is known."""

    usd: float
    at: float
    store: str  # the name that the store of spending had


class Receipt(Struct, frozen=True):
    """What a provider said just before a batch was created, by which that can be found."""

    id: str = ""
    at: float = 0.0  # by the provider's clock


class Submission(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Times are seconds since the epoch."""

    endpoint: str
    account: str
    upstream_model: str
    dialect: str  # of its rows
    rows: int
    tokens: int
    output: int  # the most, or a guess where there is no limit
    ahead: int = 0  # the tokens that were queued before it
    # These three are its rows' lane's.
    share: int
    deadline: int
    within: float
    phase: Phase = Phase.PACKED
    deposit: Deposit | None = None
    receipt: Receipt = Receipt()
    id: str = ""
    doubted_at: float = 0.0  # when its creation was first found to be in doubt
    has_failed: bool = False  # that was by the provider's fault, and not by a kill
    lookalikes: tuple[str, ...] | None = None  # the batches that it may yet turn out to be
    wanted: str = ""  # the first of its jobs that still waited, when it last looked
    recalled_at: float = 0.0  # when it was first due to be cancelled
    trouble: str = ""  # why it could not be followed, the last time
    troubled_at: float = 0.0  # since when that has been so
    has_let_go: bool = False  # of its rows, though the batch had not ended

    def after(self, event: str, **changes: object) -> "Submission":
        return replace(self, phase=_NEXT[self.phase, event], **changes)

    def must_let_go(self, timing: Timing, age: float, now: float) -> bool:
        """Whether to answer its rows elsewhere, though the provider may yet bill them.

        That is worth it only to be on time, and never where a kill is what left it in doubt.
        """
        if self.has_let_go or not self.recalled_at or now < self.recalled_at + CANCELLING:
            return False
        is_kills_doubt = bool(self.lookalikes) and not self.has_failed
        return age > LOST_AFTER or (timing.spare <= 0 < timing.left and not is_kills_doubt)

    def troubled(self, trouble: str, now: float) -> "Submission":
        since = self.troubled_at if trouble == self.trouble else now
        return replace(self, trouble=trouble, troubled_at=since if trouble else 0.0)

    def is_gone(self, error: AgentError, age: float, now: float) -> bool:
        """Whether to stop asking for its results. A 200 here is a reply that was not whole."""
        has_lasted = self.trouble == error.summary and now >= self.troubled_at + GONE_AFTER
        return age > KEPT or (error.status in (200, 404) and has_lasted)

    def next_poll(self, timing: Timing, age: float, now: float) -> float:
        """Often at first, as a small batch may take only a minute."""
        if self.phase is Phase.SETTLED:  # no row waits for its files to go
            return max(1.0, min(age / 2, _LONGEST_CLEAN_UP))
        if self.recalled_at:
            return min(max(1.0, (now - self.recalled_at) / 10), LONGEST_POLL)
        return max(1.0, min(age / 10, LONGEST_POLL, timing.batch_time))


class BatchQueue(Availability):
    """What one endpoint's batch API has of this worker's, and how much more it would take."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[str, tuple[int, float]] = {}  # the tokens of each, and when it was seen
        self._limit = self._stated = inf
        self._packed_at = -inf

    @property
    def tokens(self) -> int:
        return sum(tokens for tokens, _ in self._open.values())

    def room(self, within: float, now: float) -> float:
        """The tokens that a new batch may have now."""
        self._open = {name: each for name, each in self._open.items() if now < each[1] + FORGOTTEN}
        # Rows that trickle in share a batch, or there would be thousands to poll.
        gap = min(len(self._open) ** 2, within / 100)
        if now < max(self.paused_until, self._packed_at + gap):
            return 0.0
        room = self._limit - self.tokens
        return room if room >= self._limit / 4 else 0.0

    def packed(self, name: str, tokens: int, is_full: bool, now: float) -> None:
        self._packed_at = -inf if is_full else now
        self.saw(name, tokens, now)

    def saw(self, name: str, tokens: int, now: float) -> None:
        self._open[name] = tokens, now

    def ended(self, name: str, has_run: bool) -> None:
        self._open.pop(name, None)
        if has_run:
            self._limit = min(self._limit * _GROW, self._stated)
            self.worked()

    def was_full(self, submission: Submission, stated: float, now: float) -> None:
        """Others may share the queue, so a limit that is stated may not be all ours."""
        self._stated = min(self._stated, _OF_STATED * stated)
        queued = submission.ahead + submission.tokens
        self._limit = max(1.0, min(self._limit, self._stated, _SHRINK * queued))
        self.failed(now)
