"""The `seawall` command. A subcommand is imported only when it is named, so `--help` is quick.

Each module is one subcommand, but for `terminal` and `outputs`.
"""

import io
import os
import re
import sys

from cyclopts import App, CycloptsError, CycloptsPanel

from seawall_machines.failures.errors import AgentError, first_of

from ..interrupts import run_on_trio
from .terminal import tell

_COMMANDS = {
    "demo": "Watch calls survive an outage. Needs no key or network.",
    "ask": "Stream an answer from your endpoints.",
    "check": "Validate the config and try each endpoint.",
    "serve": "Serve your endpoints as a gateway, for clients in any language.",
    "keys": "Create, list and revoke the gateway's keys.",
    "top": "Watch a running gateway.",
    "run": "Answer every row of a table, or every line of a file of prompts.",
    "worker": "Run queued agent jobs.",
    "jobs": "Look at and manage the job queue.",
    "usage": "Show what was spent, by tenant, model and day.",
    "bench": "Show what a config does when providers throttle, hang and fail.",
    "simulate": "Serve a simulated provider on a loopback port.",
}


def _without_passwords(error: CycloptsError) -> object:
    """It would repeat a store's URL that was given without `--store`."""
    return CycloptsPanel(re.sub(r"://\S*@", "://...@", str(error)))


def main() -> None:
    app = App(
        name="seawall",
        help="Keep calls to language models succeeding when providers throttle, hang or fail.",
        error_formatter=_without_passwords,
        backend=lambda command: run_on_trio(lambda: command),
    )
    for place, (name, summary) in enumerate(_COMMANDS.items()):
        app.command(f"{__name__}.{name}:{name}", name=name, help=summary, sort_key=place)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except BaseException as raised:
        match error := first_of(raised):
            case AgentError():
                tell(f"error: {error}")
                sys.exit(1)
            case BrokenPipeError():
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the last flush
                sys.exit(141)
            case KeyboardInterrupt():
                sys.exit(130)
            case SystemExit():  # rich meets a closed pipe this way, perhaps inside a task
                sys.exit(error.code)
        raise
