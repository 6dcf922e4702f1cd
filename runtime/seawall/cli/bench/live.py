"""`seawall bench --live`: measure a real endpoint, and print its curve and its behaviour."""

from pathlib import Path
from textwrap import fill

import msgspec
from msgspec.structs import replace

from seawall_machines.config import Config, EndpointConfig
from seawall_machines.failures.errors import AgentError, ValidationError, first_of

from ...core.config.loading import load_config
from ...interrupts import run_on_trio
from ...lab.live.curve import Step, point_of
from ...lab.live.findings import Findings, as_toml, conclude
from ...lab.live.plan import Plan
from ...lab.live.ramp import Run, measure
from ...lab.live.wording import COLUMNS, announcement, cells, conclusions, expense
from ...suggestions import suggestion
from ..terminal import safe, safe_line, tell


def endpoint_of(path: Path, name: str) -> EndpointConfig:
    """Only its own key need be set."""
    endpoints = load_config(path, need_keys=False).endpoints
    if name not in endpoints:
        hint = suggestion(name, endpoints, "endpoints")
        raise ValidationError(f"{path} has no endpoint {name!r}; {hint}")
    if not endpoints[name].enabled:
        raise ValidationError(
            f"{path}: the endpoint {name!r} is disabled, so nothing is sent to it"
        )
    alone = Config(endpoints={name: replace(endpoints[name], limit_group=None)})
    return load_config(alone).endpoints[name]


def run_live(plan: Plan, json: bool) -> tuple[Findings, BaseException | None]:
    """What it found, and what cut it short. With `json`, the words go to stderr."""
    run, stop = Run(plan), None

    def say(text: str) -> None:
        tell(text) if json else print(safe(text), flush=True)

    def show(step: Step) -> None:
        for row in [COLUMNS] * (len(run.steps) == 1) + [tuple(cells(point_of(step)))]:
            say("".join(map(str.rjust, row, (max(len(name), 8) + 2 for name in COLUMNS))))

    say(announcement(plan) + " Ctrl-C stops it.\n")
    try:
        run_on_trio(lambda: measure(run, show))
    except BaseException as raised:
        match stop := first_of(raised):
            case AgentError():
                run.stopped_by = safe_line(f"{stop.subtype}: {stop.message}")
                stop = AgentError(f"the run was cut short: {run.stopped_by}")
            case KeyboardInterrupt():
                run.stopped_by = "it was interrupted."
            case _:
                raise
    findings = conclude(run)
    say("\n" + expense(findings))
    for words in conclusions(findings):
        say(fill(words, 100))
    if json:
        print(msgspec.json.encode(findings).decode())
    elif findings.behaviour:
        say("\n" + as_toml(plan.name, findings.behaviour))
    return findings, stop
