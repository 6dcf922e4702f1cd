"""A comparison's first seed over time: all calls, each class and each endpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, groupby

from ..bench.comparison import BASELINE, Comparison
from ..harness.result import Flow, Sample
from .charts import COLOURS, GREY, INK, ORANGE, Band, Chart, Line, cut, sheet
from .findings import time_unit

_NAME = 22  # the most letters of a name in a title, which must still say what is charted
_FAULT = "#fbe9e7"
_CIRCUITS = {"closed": "#9fd8b8", "half-open": "#f0c24b", "open": "#d9534f"}


def colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.entries, cycle(COLOURS))) | {BASELINE: ORANGE}


def figure(comparison: Comparison) -> str:
    """Every chart, as one image."""
    charts = [chart for group in Timelines(comparison).groups().values() for chart in group]
    return sheet(charts, comparison.scenario.name, columns=2 if len(charts) == 4 else 3)


class Timelines:
    def __init__(self, comparison: Comparison) -> None:
        self._results = {client: entry.results[0] for client, entry in comparison.entries.items()}
        self._timelines = {client: result.timeline for client, result in self._results.items()}
        self._colours = colours(comparison)
        self._step = next(iter(self._timelines.values())).step
        self._steps = max(len(timeline.offered) for timeline in self._timelines.values())
        self._seconds, self._unit = time_unit(self._step * self._steps)
        self._faults = {
            name: endpoint.faults
            for result in reversed(self._results.values())
            for name, endpoint in result.endpoints.items()
        }

    def groups(self) -> dict[str, list[Chart]]:
        """The charts, under their headings."""
        timelines = self._timelines
        classes = sorted(next(iter(timelines.values())).classes)
        by_class = [
            chart
            for name in (classes if len(classes) > 1 else ())
            for chart in self._flow(
                f"{cut(name, _NAME)}: ", {c: t.classes[name] for c, t in timelines.items()}
            )
        ]
        endpoints = dict.fromkeys(
            name for timeline in timelines.values() for name in timeline.calls
        )
        return {
            "All calls": list(self._flow("", timelines)),
            "Each class": by_class,
            "Each endpoint": [chart for name in endpoints for chart in self._endpoint(name)],
        }

    def _flow(self, prefix: str, flows: Mapping[str, Flow]) -> Iterator[Chart]:
        lead = next(iter(flows.values()))
        faults = sorted({span for spans in self._faults.values() for span in spans})
        answers = [self._line(c, self._colours[c], flow.answered) for c, flow in flows.items()]
        answers.append(self._line("attainable", INK, lead.attainable, dashed=True))
        answers.append(self._line("offered", GREY, lead.offered))
        yield self._chart(f"{prefix}answers in time, a second", answers, faults)
        latencies = [self._line(c, self._colours[c], f.p95, None) for c, f in flows.items()]
        yield self._chart(f"{prefix}p95 in seconds, by arrival", latencies, faults)

    def _endpoint(self, name: str) -> Iterator[Chart]:
        timelines = {c: t for c, t in self._timelines.items() if name in t.calls}
        samples = {c: t.samples[name] for c, t in timelines.items() if name in t.samples}

        def seen(
            client: str,
            label: str,
            colour: str,
            read: Callable[[Sample], float | None],
            dashed: bool = False,
        ) -> Line:
            points = [(each.at / self._seconds, read(each)) for each in samples[client]]
            return Line(label, colour, points, dashed)

        calls = [self._line(c, self._colours[c], t.calls[name]) for c, t in timelines.items()]
        for client in samples:
            colour = self._colours[client]
            calls.append(seen(client, f"{client}'s limit", colour, lambda s: s.rate_limit, True))
        chart = self._chart(f"{cut(name, _NAME)}: calls sent, a second", calls, self._faults[name])
        for strip, each in enumerate(samples.values()):
            chart.bands += self._circuit(each, strip)
        yield chart
        for client in samples:
            lines = [
                seen(client, "in flight", self._colours[client], lambda s: s.in_flight),
                seen(client, "limit", INK, lambda s: s.concurrency_limit, True),
                seen(client, "queued", GREY, lambda s: s.queued),
            ]
            title = f"{cut(name, _NAME)}: calls held by {cut(client, _NAME)}"
            yield self._chart(title, lines, self._faults[name])

    def _circuit(self, samples: Sequence[Sample], strip: int) -> Iterator[Band]:
        for state, run in groupby(samples, lambda sample: sample.state):
            times = [sample.at for sample in run]
            span = times[0] / self._seconds, (times[-1] + self._step / 4) / self._seconds
            if state in _CIRCUITS:  # a disabled endpoint has none to show
                yield Band(f"circuit {state}", _CIRCUITS[state], [span], strip)

    def _line(
        self,
        label: str,
        colour: str,
        values: Sequence[float | None],
        rest: float | None = 0,
        dashed: bool = False,
    ) -> Line:
        """`rest` stands for the steps after this client's run had ended."""
        padded = [*values, *[rest] * (self._steps - len(values))]
        width = self._step / self._seconds
        return Line(label, colour, [((n + 0.5) * width, y) for n, y in enumerate(padded)], dashed)

    def _chart(self, title: str, lines: list[Line], faults: Sequence[tuple[float, float]]) -> Chart:
        spans = [(start / self._seconds, stop / self._seconds) for start, stop in faults]
        end = self._step * self._steps / self._seconds
        return Chart(title, lines, end, self._unit, [Band("fault", _FAULT, spans)])
