"""What arrives: loads as a scenario writes them, and the calls that they make."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, count, groupby
from math import inf
from random import Random
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr, replace

from seawall_machines.config import LONGEST_TENANT, Section

from ..simulator.behaviour import Rate, Size, Time
from ..simulator.prompts import document_for, prompt_for
from .texts import REPLY, Texts
from .trace import UNLINKED, Row, Trace, read_trace

Span = Annotated[float, Meta(ge=0.001, le=1e7)]
Factor = Annotated[float, Meta(ge=1e-3, le=1e6)]
_SPREAD = 1.0  # seconds of a trace, at most, from a row to its copies
_OWN_KEYS = {"model", "request_class", "max_tokens", "stream", "tenant", "timeout", "messages"}


class Load(Section, frozen=True, kw_only=True):
    """Calls, or sessions of calls, that arrive whatever becomes of the earlier ones."""

    name: str = ""  # a load with a name has figures of its own
    burst: Size | None = None  # this many at `start`
    rate: Rate | None = None  # or this many a second, at random moments
    trace: str | Trace | None = None  # or those of a CSV file, the first at `start`
    speed: Factor = 1  # of the trace
    scale: Factor = 1  # calls for each of its rows
    start: Time = 0
    end: Time | None = None
    model: str = ""  # by default, the first endpoint's
    request_class: str = "foreground"
    deadline: Span | None = None  # with none, a call has until the scenario has drained
    prompt_tokens: Annotated[int, Meta(ge=4, le=1_000_000)] = 50
    max_tokens: Size | None = None
    stream: bool = False
    params: dict[str, Any] = field(default_factory=dict)  # more fields of each request
    tenant: str | None = None
    tenants: Size = 1  # with more, each arrival is from one of `tenant-0`, `tenant-1`...
    process: Annotated[int, Meta(ge=0)] | None = None  # by default, each in turn

    turns: Annotated[int, Meta(ge=1, le=1000)] = 1  # with more, each arrival is a session
    turn_tokens: Annotated[int, Meta(ge=8, le=1_000_000)] = 500  # what a turn adds to the prompt
    pause: Time = 1  # from an answer to the next turn
    hints: bool = True  # its turns name their session, and ask to be cached
    documents: Size | None = None  # each arrival's prompt opens with one of this many
    document_tokens: Annotated[int, Meta(ge=8, le=1_000_000)] = 4000  # beyond `prompt_tokens`

    def __post_init__(self) -> None:
        if sum(given is not None for given in (self.burst, self.rate, self.trace)) != 1:
            raise ValueError("a load takes one of `burst`, `rate` and `trace`")
        if self.end is not None and self.end <= self.start:
            raise ValueError("a load's `end` must come after its `start`")
        if self.trace and (self.turns > 1 or self.documents):
            raise ValueError("a trace gives every call, so it takes no `turns` or `documents`")
        if self.trace is None and (self.speed, self.scale) != (1, 1):
            raise ValueError("`speed` and `scale` are for a `trace`")
        if len(self.tenant or "") + len(str(self.tenants)) >= LONGEST_TENANT:
            raise ValueError("the name in `tenant` is too long")
        if self.tenants > 1 and not self.tenant:
            raise ValueError("`tenants` needs `tenant`, which their names begin with")
        if misplaced := _OWN_KEYS & self.params.keys():
            raise ValueError(f"`{min(misplaced)}` cannot be in `params`, as the load sets it")
        if isinstance(self.trace, str):  # read once, so every run meets the same calls
            force_setattr(self, "trace", read_trace(self.trace))

    @property
    def rows(self) -> list[Row]:
        """The rows of its trace, if it has one."""
        return self.trace.rows if isinstance(self.trace, Trace) else []

    @property
    def trace_end(self) -> float:
        """When the last of its trace's calls has arrived."""
        end = self.start + (self.rows[-1].at + _SPREAD) / self.speed
        return min(end, self.end or end)

    def expected_calls(self, duration: float) -> float:
        """How many calls it makes, on average, in a scenario of that duration."""
        span = min(self.end or duration, duration) - self.start
        if self.trace:
            return self.scale * bisect_left(self.rows, span * self.speed, key=lambda row: row.at)
        return (self.burst or (self.rate or 0) * span) * self.turns

    def scaled(self, factor: float) -> "Load":
        """The same load, with that many times the calls."""
        if self.burst:
            return replace(self, burst=max(round(self.burst * factor), 1))
        if self.rate:
            return replace(self, rate=self.rate * factor)
        return replace(self, scale=self.scale * factor)

    def _arrivals(self, duration: float, random: Random) -> Iterator[tuple[float, int, int]]:
        """When each task begins. In a trace, also its first row, and which copy of it this is."""
        yield from [(self.start, 0, 0)] * (self.burst or 0)
        time, end = self.start, min(self.end or duration, duration)
        while self.rate and (time := time + random.expovariate(self.rate)) < end:
            yield time, 0, 0
        # A row's copies come before the next row does, so bursts stay bursts and lulls stay lulls.
        instants = chain((at for at, _ in groupby(row.at for row in self.rows)), [inf])
        whole, part = divmod(self.scale, 1)
        following = next(instants)
        for index, row in enumerate(self.rows):
            if self.start + row.at / self.speed >= end:
                return
            if following <= row.at:
                following = next(instants)
            if row.links.pause is not None:
                continue
            for copy in range(int(whole) + (part > 0 and random.random() < part)):
                delay = copy and random.uniform(0, min(following - row.at, _SPREAD))
                if (time := self.start + (row.at + delay) / self.speed) < end:
                    yield time, index, copy

    def calls(
        self,
        duration: float,
        drain: float,
        timeouts: Mapping[str, float],
        processes: int,
        random: Random,
        first: int,
    ) -> Iterator["Call"]:
        """Every call. Their arrivals are numbered from `first`, and `timeouts` are by class."""

        @cache
        def load_of(request_class: str, model: str) -> Load:
            return replace(self, request_class=request_class, model=model)

        @cache
        def texts_of(copy: int) -> Texts:
            return Texts(self.rows, f"{first}.{copy}")

        for number, (start, index, copy) in enumerate(self._arrivals(duration, random)):
            load, tenant = self, None
            if self.trace:
                row = self.rows[index]
                load = load_of(row.request_class or self.request_class, row.model or self.model)
                tenant = row.tenant
            if not tenant and (tenant := self.tenant) and self.tenants > 1:
                tenant += f"-{random.randrange(self.tenants)}"
            task = Call(
                load,
                start,
                patience=self.deadline or timeouts.get(load.request_class, inf),
                cutoff=inf if self.deadline else duration + drain,
                quantile=0,
                tenant=tenant,
                process=number % processes if self.process is None else self.process,
                arrival=first + number,
            )
            if self.trace:
                yield from self._recorded_turns(task, index, texts_of(copy), duration, random)
            else:
                yield from self._turns(task, duration, random)

    def _turns(self, task: "Call", duration: float, random: Random) -> Iterator["Call"]:
        document = random.randrange(self.documents) if self.documents else None
        size = self.prompt_tokens + (self.document_tokens if self.documents else 0)
        earlier: tuple[float, ...] = ()
        for turn in range(self.turns):
            if (at := task.at + turn * self.pause) >= duration:
                break
            yield replace(
                task,
                at=at,
                quantile=(quantile := _quantile(random)),
                own_prompt_tokens=size + turn * self.turn_tokens,
                earlier=earlier,
                document=document,
                turn=turn,
            )
            earlier += (quantile,)

    def _recorded_turns(
        self, task: "Call", index: int, texts: Texts, duration: float, random: Random
    ) -> Iterator["Call"]:
        began, end = self.rows[index].at, min(self.end or duration, duration)
        for turn in count():
            row = self.rows[index]
            if (at := task.at + (row.at - began) / self.speed) >= end:
                break
            quantile, is_linked = _quantile(random), row.links != UNLINKED
            if is_linked:
                texts.labels[index] = prompt_for(0, quantile, task.arrival, row.output_tokens)
            yield replace(
                task,
                at=at,
                quantile=quantile,
                own_prompt_tokens=row.prompt_tokens,
                output_tokens=row.output_tokens,
                own_max_tokens=row.max_tokens,
                turn=turn,
                texts=texts if is_linked else None,
                row=index,
            )
            if row.links.next_turn is None:
                break
            index = row.links.next_turn


def _quantile(random: Random) -> float:
    return random.randrange(10**6) / 10**6


class Call(Struct, frozen=True, gc=False):
    """One call of a load, for a client to make. Times count from the scenario's start."""

    load: Load
    at: float
    patience: float  # how long its caller waits
    cutoff: float  # when the scenario stops waiting for it
    quantile: float  # where its answer falls in the provider's range of lengths
    own_prompt_tokens: int | None = None
    output_tokens: int | None = None  # a trace's, in place of the provider's
    tenant: str | None = None
    process: int = 0
    arrival: int = 0  # a number that only the turns of one session share
    earlier: tuple[float, ...] = ()  # the quantiles of its session's earlier turns
    own_max_tokens: int | None = None
    document: int | None = None  # that its prompt opens with
    turn: int = 0  # how many calls of its task come before it
    texts: Texts | None = None  # of its trace, if it has ties to other rows
    row: int = 0  # its place in that trace

    @property
    def due(self) -> float:
        """When its answer stops being of use."""
        return min(self.at + self.patience, self.cutoff)

    @property
    def max_tokens(self) -> int | None:
        """Its limit on output: its trace's, or else its load's."""
        return self.own_max_tokens or self.load.max_tokens

    @property
    def session(self) -> str | None:
        """The name that its session's turns share, if it is one of them and they give hints."""
        if not self.load.hints:
            return None
        if self.texts and (recorded := self.load.rows[self.row].links.session):
            return f"{self.texts.name} {recorded}"
        return str(self.arrival) if self.load.turns > 1 else None

    @property
    def pause(self) -> float:
        """From the answer to the turn before it, to its own arrival."""
        if self.texts:
            return (self.load.rows[self.row].links.pause or 0) / self.load.speed
        return self.load.pause

    @property
    def repeated(self) -> int:
        """The tokens of its prompt that a provider may have seen in another."""
        if self.texts:
            return self.load.rows[self.row].links.shared
        if self.turn:
            return self.prompt_tokens - self.load.turn_tokens
        return 0 if self.document is None else self.load.document_tokens

    def prefixes(self) -> Iterator[tuple[object, int]]:
        """What of its prompt is worth caching: a name that other calls share, and the tokens."""
        if self.texts:
            yield from self.texts.prefixes(self.row)
        if self.document is not None:
            yield (self.document, self.load.document_tokens), self.load.document_tokens
        if self.load.turns > 1:
            yield self.arrival, self.prompt_tokens

    @property
    def prompt_tokens(self) -> int:
        """The size of its prompt."""
        return self.own_prompt_tokens or self.load.prompt_tokens

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Its prompt, as OpenAI-style messages."""
        if self.texts:
            return self.texts.messages(self.row)
        first, *later = *self.earlier, self.quantile
        opening = self.prompt_tokens - len(later) * self.load.turn_tokens
        content = ""
        if self.document is not None:
            content = document_for(self.load.document_tokens, self.document)
            opening -= self.load.document_tokens
        content += prompt_for(opening, first, self.arrival, self.output_tokens)
        messages = [{"role": "user", "content": content}]
        for quantile in later:
            content = prompt_for(self.load.turn_tokens - 2, quantile, self.arrival)
            messages.append({"role": "assistant", "content": REPLY})
            messages.append({"role": "user", "content": content})
        return messages

    @property
    def params(self) -> dict[str, Any]:
        """The request's other fields, in OpenAI's dialect. A session asks to be cached."""
        params: dict[str, Any] = {}
        if self.session and not self.texts:  # a trace does not say whether its callers asked
            params["cache_control"] = {"type": "ephemeral"}
        if self.max_tokens:
            params["max_tokens"] = self.max_tokens
        return params | self.load.params


class Sessions:
    """A session's later turns, each of which arrives only after the one before is answered."""

    def __init__(self, calls: Iterable[Call], duration: float) -> None:
        self._turns = {(call.arrival, call.turn): call for call in calls if call.turn}
        self._duration = duration

    def after(self, call: Call, answered: float) -> Call | None:
        if not (turn := self._turns.get((call.arrival, call.turn + 1))):
            return None
        # A trace ends with its last turn, which a slower replay must not lose for that alone.
        at, end = answered + turn.pause, turn.cutoff if turn.load.trace else self._duration
        return replace(turn, at=at) if at < end else None
