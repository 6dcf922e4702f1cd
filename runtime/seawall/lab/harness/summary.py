"""From all that happened in a run to its figures."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import ceil, inf, log2
from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from seawall_machines.config import Config, Price
from seawall_machines.money.prices import priced
from seawall_machines.records import Usage

from .hosting import Traffic
from .ideal import ideal_answers, output_tokens
from .loads import Call
from .result import ClassResult, EndpointResult, Flow, Result, Sample, Timeline
from .scenario import Scenario

Answers = Sequence[tuple[Call, float]]  # each call that was answered in time, and when


class Record(Struct):
    """What became of some calls."""

    calls: list[Call] = []
    answers: list[tuple[Call, float]] = []
    failures: list[tuple[Call, str]] = []  # each with its error code
    ideal: list[tuple[Call, float]] = []  # the ideal client's answers

    def by(self, name_of: Callable[[Call], str | None]) -> dict[str, "Record"]:
        """A record for each name. Calls that have none are left out."""
        parts: dict[str | None, Record] = defaultdict(Record)
        for call in self.calls:
            parts[name_of(call)].calls.append(call)
        for answer in self.answers:
            parts[name_of(answer[0])].answers.append(answer)
        for failure in self.failures:
            parts[name_of(failure[0])].failures.append(failure)
        for answer in self.ideal:
            parts[name_of(answer[0])].ideal.append(answer)
        return {name: part for name, part in parts.items() if name}


# Each way to divide a run's calls, by the word for one part.
DIVISIONS: dict[str, Callable[[Call], str | None]] = {
    "class": lambda call: call.load.request_class,
    "model": lambda call: call.load.model,
    "load": lambda call: call.load.name,
    "tenant": lambda call: call.tenant,
}


def step_of(scenario: Scenario) -> float:
    """Some 35 steps for the arrivals, and no more than about 1,000 for the last deadline."""
    longest = max(load.deadline or 0 for load in scenario.loads)
    return 2.0 ** round(log2(max(scenario.duration / 35, longest / 1000)))


def summarise(
    scenario: Scenario,
    seed: int,
    record: Record,
    traffic: dict[str, Traffic],
    samples: dict[str, list[Sample]],
    end: float,
) -> Result:
    calls, answers = record.calls, record.answers
    config = scenario.config_at({})
    record.ideal = ideal = list(ideal_answers(scenario, config, calls))
    bills = _bills(config, traffic)
    records = {word: record.by(name_of) for word, name_of in DIVISIONS.items()}
    first = {each.model: name for name, each in reversed(config.endpoints.items())}
    steps = _Steps(step_of(scenario), end)

    def size(call: Call) -> int:
        name = first[config.model_of(call.load.model)]
        dialect = config.endpoints[name].dialect
        return call.prompt_tokens + output_tokens(scenario.providers[name], dialect, call)

    def parts(word: str) -> dict[str, ClassResult]:
        return {name: _figures(part, bills) for name, part in records[word].items()}

    endpoints = {}
    for name, seen in traffic.items():
        faults = [(p.start, min(p.end, end)) for p in scenario.providers[name].phases]
        in_fault = sum(any(start <= at < stop for start, stop in faults) for at in seen.arrivals)
        endpoints[name] = EndpointResult(len(seen.arrivals), in_fault, faults)
    sent = sum(each.calls for each in endpoints.values())
    return Result(
        **asdict(_figures(record, bills)),
        scenario=scenario.name,
        seed=seed,
        calls_per_answer=sent / len(answers) if answers else None,
        tokens=sum(usage.total_tokens for usage in bills.values()),
        tokens_answered=sum(size(call) for call, _ in answers),
        finish_time=_finish_time(calls, answers),
        ideal_time=_finish_time(calls, ideal),
        recovery_time=_recovery_time(scenario, answers, ideal),
        first_answer_after_fault=_first_answer_after_fault(scenario, answers),
        classes=parts("class"),
        models=parts("model"),
        tenants=parts("tenant"),
        loads=parts("load"),
        endpoints=endpoints,
        timeline=Timeline(
            **asdict(steps.flow(record)),
            step=steps.length,
            classes={name: steps.flow(part) for name, part in records["class"].items()},
            calls={name: steps.rates(seen.arrivals) for name, seen in traffic.items()},
            samples=samples,
        ),
    )


def _bills(config: Config, traffic: dict[str, Traffic]) -> dict[int | None, Usage]:
    """What the providers did for each arrival, answered or not, at the config's prices."""
    bills: dict[int | None, Usage] = defaultdict(Usage)
    for name, seen in traffic.items():
        price = config.endpoints[name].price
        for arrival, usage in seen.bills:
            bills[arrival] += priced(usage, price) if isinstance(price, Price) else usage
    return bills


def _figures(record: Record, bills: dict[int | None, Usage]) -> ClassResult:
    latencies = sorted(time - call.at for call, time in record.answers)
    failures = Counter(code for _, code in record.failures)
    if unmade := len(record.calls) - len(latencies) - len(record.failures):
        failures["NOT_REACHED"] = unmade
    billed = (bills[c.arrival] for c in record.calls if not c.turn and c.arrival in bills)
    bill = sum(billed, Usage(cost=0.0))
    turns = Counter(call.arrival for call in record.calls)
    answered = Counter(call.arrival for call, _ in record.answers)
    finished = [count for arrival, count in answered.items() if count == turns[arrival]]
    return ClassResult(
        offered=len(record.calls),
        answered=len(latencies),
        attainable=len(record.ideal),
        p50=_quantile(latencies, 0.5),
        p95=_quantile(latencies, 0.95),
        p99=_quantile(latencies, 0.99),
        mean=fmean(latencies) if latencies else None,
        cost=bill.cost,
        failures=dict(sorted(failures.items())),
        tasks=len(turns),
        tasks_finished=len(finished),
        wasted=len(latencies) - sum(finished),
        cached_share=bill.cached_tokens / bill.input_tokens if bill.input_tokens else None,
    )


def _quantile(ordered: list[float], share: float) -> float | None:
    return ordered[ceil(share * len(ordered)) - 1] if ordered else None


class _Steps:
    """A run's time, cut into equal steps."""

    def __init__(self, length: float, end: float) -> None:
        self.length = length
        self._numbers = range(int(end // length) + 1)

    def rates(self, times: Iterable[float]) -> list[float]:
        counts = Counter(time // self.length for time in times)
        return [counts[number] / self.length for number in self._numbers]

    def flow(self, record: Record) -> Flow:
        latencies = defaultdict(list)
        for call, time in record.answers:
            latencies[call.at // self.length].append(time - call.at)
        return Flow(
            offered=self.rates(call.at for call in record.calls),
            answered=self.rates(time for _, time in record.answers),
            attainable=self.rates(time for _, time in record.ideal),
            p95=[_quantile(sorted(latencies[number]), 0.95) for number in self._numbers],
        )


def _finish_time(calls: Sequence[Call], answers: Answers) -> float | None:
    starts = [call.at for call in calls if call.load.burst]
    ends = [time for call, time in answers if call.load.burst]
    return max(ends) - starts[0] if starts and len(ends) == len(starts) else None


def last_fault(scenario: Scenario) -> tuple[float, float] | None:
    """The start and end of the last phase to end while load still arrives."""
    phases = [p for b in scenario.providers.values() for p in b.phases if p.end < scenario.duration]
    return max(((p.start, p.end) for p in phases), key=lambda span: span[1], default=None)


def _first_answer_after_fault(scenario: Scenario, answers: Answers) -> float | None:
    if not (fault := last_fault(scenario)):
        return None
    return min((time - fault[1] for _, time in answers if time > fault[1]), default=None)


def _recovery_time(scenario: Scenario, answers: Answers, ideal: Answers) -> float | None:
    """From the last fault's end to the first of 20 answers that come at 90% of the usual rate."""
    if not (fault := last_fault(scenario)):
        return None
    # The rate after a fault is swollen by its backlog, so take the lower of before and after.
    spans = (0, fault[0]), (fault[1], scenario.duration)
    counts = [(sum(start <= time < end for _, time in ideal), end - start) for start, end in spans]
    usual = min((count / length for count, length in counts if count), default=inf)
    times = sorted(time for _, time in answers)
    times = times[bisect_left(times, fault[1]) :]
    for first, last in zip(times, times[20:], strict=False):
        if (last - first) * usual * 0.9 <= 20:
            return first - fault[1]
    return None
