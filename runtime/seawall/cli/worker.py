"""`seawall worker`: run queued jobs until told to stop."""

import importlib
import inspect
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from cyclopts import Parameter

from seawall_machines.failures.errors import AgentError, ValidationError

from ..core.calls.runtime import Runtime, open_runtime
from ..core.telemetry.exporting import exporting
from ..durability.workers import failures
from ..durability.workers.queue import open_queue
from ..durability.workers.worker import GRACE, Worker
from ..hosts.server import LOOPBACK
from ..stores.places import DEFAULT_STORE
from .terminal import Flag, find_config, safe, tell

logger = logging.getLogger("seawall.workers")


def worker(
    agents: str | None = None,
    *,
    store: Annotated[str, Parameter(env_var="SEAWALL_STORE")] = DEFAULT_STORE,
    config: Path | None = None,
    concurrency: int = 256,
    lease: float = 30.0,
    grace: float = GRACE,
    max_attempts: int = 3,
    loop: Literal["trio", "asyncio"] = "asyncio",
    log_messages: Flag = False,
    status_port: int | None = None,
    status_host: str = LOOPBACK,
    trace: Path | None = None,
) -> None:
    """Run queued model calls and agent jobs. SIGTERM or Ctrl-C drains, and a second one hurries.

    SIGHUP reloads the config.

    Parameters
    ----------
    agents
        MODULE:NAME of a function that takes the runtime and gives a dict of agents, workflows and
        schedules by name. Without it, the worker runs model calls only.
    store
        A SQLite file, or a Redis or Postgres URL, through which workers also share their limits.
    config
        By default, seawall.toml.
    concurrency
        The most jobs to hold at once.
    lease
        Seconds of silence after which other workers take this one's jobs.
    grace
        Seconds that jobs get to finish after SIGTERM. The rest go back to the queue.
    max_attempts
        Failures of its own after which a job is dead.
    loop
        The event loop. Choose trio if your tools need it.
    log_messages
        Log the messages of errors too. They may quote prompts.
    status_port
        Serve /healthz, /readyz and /metrics on this port.
    status_host
        The address to serve them on. They ask for no password.
    trace
        Add each call's time and size to this CSV file, for `seawall bench` to replay.
    """
    if not grace >= 0:
        raise ValidationError(f"grace must be a number of seconds, not {grace!r}")
    make_agents = _import(agents) if agents else lambda runtime: {}
    handler = logging.StreamHandler()
    formatter = _SafeFormatter if log_messages else _DiscreetFormatter
    handler.setFormatter(formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logger.setLevel(logging.INFO)

    async def serve(at_exit: ExitStack) -> None:
        # Unless a store is named, budgets stay where other programs on this config keep them.
        named = None if store == DEFAULT_STORE else store
        opening = open_runtime(find_config(config), store=named, trace=trace)
        async with opening as runtime, open_queue(store) as queue:
            made = make_agents(runtime)
            working = Worker(
                runtime,
                queue,
                await made if inspect.isawaitable(made) else made,
                concurrency=concurrency,
                lease=lease,
                max_attempts=max_attempts,
                log_messages=log_messages,
                status_port=status_port,
                status_host=status_host,
            )
            # Only now, since the first provider stays, and the module may have set its own.
            at_exit.enter_context(exporting("seawall-worker"))
            working.interrupts = ()  # SIGINT is handled here, so any such error is a job's own
            async with anyio.create_task_group() as tasks:
                await tasks.start(stop_on_signals, working.stop, grace)
                await tasks.start(_reload_on_hangup, runtime, config)
                tell("waiting for jobs")
                await working.run()
                tasks.cancel_scope.cancel()

    with ExitStack() as at_exit:
        anyio.run(serve, at_exit, backend=loop)


async def stop_on_signals(stop: Callable[[float], None], grace: float, *, task_status: Any) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        async for _ in signals:
            tell(f"stopping; calls under way have {grace:g} s to finish")
            stop(grace)
            grace = 0


async def _reload_on_hangup(runtime: Runtime, config: Path | None, *, task_status: Any) -> None:
    with anyio.open_signal_receiver(signal.SIGHUP) as signals:
        task_status.started()
        async for _ in signals:
            try:
                await runtime.reload(config or Path("seawall.toml"))
            except AgentError as error:
                logger.error("the config is unchanged: %s", error)
            else:
                logger.info("reloaded the config")


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))


class _DiscreetFormatter(_SafeFormatter):
    """Leaves out the message of every logged exception, since it may quote a prompt."""

    def formatException(self, exc_info: Any) -> str:
        return failures.trace(exc_info[1]) if exc_info[1] else ""


def _import(target: str) -> Callable[[Any], Any]:
    module, _, name = target.partition(":")
    if not (name and all(part.isidentifier() for part in module.split("."))):
        raise ValidationError(
            f"name the agents as MODULE:NAME, such as myapp:agents, not {target!r}"
        )
    sys.path.insert(0, "")
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise ValidationError(f"cannot import {module}: {error}") from None
    if not callable(found):
        raise ValidationError(
            f"{target} must be a function that takes the runtime and gives a dict of agents"
        )
    return found  # type: ignore[no-any-return]
