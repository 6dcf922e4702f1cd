"""The figures of one run. Times are seconds."""

from msgspec import Struct

from ...core.telemetry.statistics import EndpointStatistics


class Sample(Struct, frozen=True):
    """What the client believed about an endpoint at one moment."""

    at: float
    state: str
    rate_limit: float | None
    concurrency_limit: float | None
    in_flight: int
    queued: int

    @classmethod
    def of(cls, at: float, seen: EndpointStatistics) -> "Sample":
        return cls(at, *(getattr(seen, name) for name in cls.__struct_fields__[1:]))


class ClassResult(Struct, frozen=True):
    """What became of some of the calls: those of one class, model, tenant or load."""

    offered: int
    answered: int  # within their deadlines
    attainable: int  # by the ideal client
    p50: float | None  # latency of the answered calls
    p95: float | None
    p99: float | None
    mean: float | None
    cost: float | None  # USD for all that the providers did for them; None if any had no price
    # By error code. LATE is a call that was not answered in time, UNFINISHED one that was open when
    # the scenario ended, and NOT_REACHED a turn that its session never came to.
    failures: dict[str, int]
    tasks: int  # a session is one, and so is a call that stands alone
    tasks_finished: int  # with every call answered
    wasted: int  # calls that were answered, in tasks that did not finish
    cached_share: float | None  # of the prompts' tokens that the providers were sent


class EndpointResult(Struct, frozen=True):
    calls: int
    calls_in_fault: int
    faults: list[tuple[float, float]]  # its behaviour's phases


class Flow(Struct, frozen=True):
    """Some calls over time, with one number for each step of the timeline."""

    offered: list[float]  # a second, like the next two
    answered: list[float]
    attainable: list[float]
    p95: list[float | None]  # of the calls that arrived in that step and were answered


class Timeline(Flow, frozen=True):
    step: float
    classes: dict[str, Flow]
    calls: dict[str, list[float]]  # a second, by endpoint
    samples: dict[str, list[Sample]]


class Result(ClassResult, frozen=True):
    """The figures of one run of a scenario, for all its calls and for each kind."""

    scenario: str
    seed: int
    calls_per_answer: float | None
    tokens: int  # that the providers read and wrote
    tokens_answered: int  # in the prompts and answers of the answered calls
    finish_time: float | None  # from the first burst to its last answer, if it got them all
    ideal_time: float | None
    recovery_time: float | None  # None with no fault that ends, or where it never recovered
    first_answer_after_fault: float | None  # from its end
    classes: dict[str, ClassResult]
    models: dict[str, ClassResult]  # by the model that was asked for
    tenants: dict[str, ClassResult]
    loads: dict[str, ClassResult]  # those with a name
    endpoints: dict[str, EndpointResult]
    timeline: Timeline

    @property
    def calls_in_fault(self) -> int | None:
        """The requests sent to endpoints during their faults, or None if there was no fault."""
        faulty = [end.calls_in_fault for end in self.endpoints.values() if end.faults]
        return sum(faulty) if faulty else None
