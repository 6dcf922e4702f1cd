"""Run gateways through seeded storms of money and tenants, in virtual time, and check each run.

python -m tests.simulation.money.run --seeds 5000 --jobs 2
"""

import logging
import os
import sys
import traceback
from unittest.mock import patch

from seawall.lab.harness.virtual import run_virtually
from tests.simulation.money.checks import CHECKS
from tests.simulation.money.story import Story
from tests.simulation.run import main


def simulate(seed):
    """The run's history, and its faults as (check, finding). Every third seed is on asyncio."""
    story, handler = Story(seed), logging.Handler()
    handler.emit = story.history.logs.append
    logging_there = patch.multiple(
        logging.getLogger("seawall"), handlers=[handler], propagate=False
    )
    with patch.dict(os.environ), logging_there:
        try:
            run_virtually(story.run, "trio" if seed % 3 else "asyncio", seed)
        except Exception as error:
            return story.history, [("run", "".join(traceback.format_exception(error)))]
    history = story.history
    return history, [(check.__name__, found) for check in CHECKS for found in check(history)]


def report(seed):
    """Nothing, or the seed's first fault and how to replay it."""
    for check, found in simulate(seed)[1]:
        return f"{check}: seed {seed}: {found}\n  python -m {__spec__.name} --replay {seed}"
    return None


def replay(seed):
    history, faults = simulate(seed)
    print(*history.configs, history.troubles, *history.rows, sep="\n")
    for work in history.hosts.works:
        sizes = work.prompt + work.unlisted, work.output, work.body.get("stream", False)
        print(f"{work.at:9.3f} to {work.cut_at:9.3f}", work.tenant, work.host, *sizes, work.bill)
    for check, found in faults:
        print(f"{check}: {found}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(__doc__, report, replay))
