"""What a day is made of: a scenario, and figures with their targets."""

import time
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import inf

import msgspec

from seawall import lab

# Half of these answers take under 1.8 s, and one in a hundred takes over 5 s.
CHAT = {"first_token": 0.4, "per_output_token": 0.014, "output_tokens": 100, "tail": 0.5}
CHAT |= {"noise": 0.15}
BATCH = {"request_class": "background", "prompt_tokens": 300}
PATIENCE = 700  # after the last arrival, so that a call with no timeout can outlast a 600 s one


@dataclass
class Run:
    result: lab.Result
    client: Callable
    cpu: float  # seconds, of the client and the providers


@dataclass
class Figure:
    name: str
    of: Callable[[Run], float]
    shape: str = "{:.1%}"
    least: float = -inf
    most: float = inf

    def verdict(self, values):
        if (self.least, self.most) == (-inf, inf):
            return ""
        bound = f">= {self.show(self.least)}" if self.most == inf else f"<= {self.show(self.most)}"
        misses = [value for value in values if not self.least <= value <= self.most]
        if not misses:
            return f"{bound}: met"
        worst = self.show((min if self.most == inf else max)(misses))
        return f"{bound}: MISSED on {len(misses)} of {len(values)}, at worst {worst}"

    def show(self, value):
        return "-" if value == inf else self.shape.format(value)


def play(scenario, seed, client, trouble=lambda client: client):
    spent, troubled = [], trouble(client)

    @asynccontextmanager
    async def timed(stage):
        async with troubled(stage) as send:
            stage.statistics = dict  # no timeline is drawn
            began = time.process_time()
            yield send
            spent.append(time.process_time() - began)

    return Run(lab.run_scenario(scenario, seed=seed, client=timed), client, max(spent))


def scenario(duration, providers, *loads, processes=1, **config):
    fields = {"duration": duration, "providers": providers, "loads": loads, "config": config}
    return msgspec.convert(fields | {"processes": processes}, lab.Scenario)


def part(run, load=None):
    return run.result.loads[load] if load else next(iter(run.result.classes.values()))


def answered(load=None, **target):
    name = f"{load} answered" if load else "answered"
    return Figure(name, lambda run: part(run, load).answered / part(run, load).offered, **target)


def latency(which, load=None, **target):
    name = f"{load} {which}" if load else which
    return Figure(name, lambda run: getattr(part(run, load), which) or inf, "{:.1f} s", **target)


def attained(**target):
    return Figure(
        "of the attainable", lambda run: run.result.answered / run.result.attainable, **target
    )


def calls(**target):
    return Figure(
        "calls an answer", lambda run: run.result.calls_per_answer or inf, "{:.2f}", **target
    )


def speed(**target):
    """It is 0 for a batch that was not all answered."""

    def of(run):
        return run.result.ideal_time / (run.result.finish_time or inf)

    return Figure("of the ideal speed", of, **target)


DAYS = {}


def day(*cases, variations):
    """Register a function that gives a scenario, its figures and any trouble, with its cases."""

    def register(build):
        DAYS[build.__name__.replace("_", "-")] = build, cases or ({},), variations
        return build

    return register
