"""`seawall serve`: run the gateway until told to stop."""

import logging
import os
import signal
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import anyio
from cyclopts import Parameter

from seawall_machines.failures.errors import AgentError, ValidationError

from ..core.calls.runtime import open_runtime
from ..core.config.loading import load_config
from ..core.telemetry.exporting import exporting
from ..gateway.access import Access, is_loopback
from ..gateway.handler import Handler
from ..gateway.process import room_for_connections, tune_memory
from ..gateway.server import Server, listen
from ..stores.places import default_store
from ..stores.secret import keep_secrets, secrets_for
from .outputs import Outputs, open_outputs

logger = logging.getLogger("seawall.serve")

PORT = 4141
STOP_DELAY = 8.0  # HAProxy's checks take up to 6 s to notice, and `docker stop` kills after 10


def serve(
    *,
    config: Path = Path("seawall.toml"),
    host: str = "127.0.0.1",
    port: int = PORT,
    store: Annotated[str | None, Parameter(env_var="SEAWALL_STORE")] = None,
    grace: float = 25.0,
    stop_delay: float | None = None,
    trace: Path | None = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs from your endpoints.

    Each request is recorded on standard output, as a line of JSON.
    SIGTERM or Ctrl-C drains, and a second one hurries. SIGHUP reloads the config.

    Parameters
    ----------
    config
        The endpoints and the tenants.
    host
        The address to listen on. Any but loopback needs a key to have been made.
    port
        With 0, any free port.
    store
        Where spending and keys are kept: a SQLite file, by default seawall.db beside the config, or
        a redis:// or postgresql:// URL, through which several gateways also share their limits.
    grace
        Seconds that calls get to finish after SIGTERM.
    stop_delay
        For how many of those it still takes new connections, while /readyz fails. By default 8,
        or 0 on loopback if nothing has asked for /readyz. Ctrl-C skips it.
    trace
        Add each call's time and size to this CSV file, for `seawall bench` to replay.
    """
    if not grace >= 0:
        raise ValidationError(f"grace must be a number of seconds, not {grace!r}")
    if stop_delay is not None and not 0 <= stop_delay <= grace:
        raise ValidationError(
            f"--stop-delay is part of --grace, so must be from 0 to {grace:g}, not {stop_delay:g}"
        )
    logger.setLevel(logging.INFO)
    with open_outputs() as outputs, listen(host, port) as listener, exporting("seawall-gateway"):
        kept = store or _store_beside(config)
        run = partial(_run, config, listener, outputs, kept, grace, stop_delay, trace)
        anyio.run(run, backend_options={"use_uvloop": bool(find_spec("uvloop"))})


def _store_beside(config: Path) -> str:
    store = default_store(config)
    folder = os.path.dirname(os.path.realpath(store))
    if os.path.isdir(folder) and not os.access(folder, os.W_OK):
        raise ValidationError(
            f"cannot keep the store beside the config, as {folder} is read-only; give --store or"
            " SEAWALL_STORE a file in a writable folder, or a Redis or Postgres URL"
        )
    return store


async def _run(
    path: Path,
    listener: socket.socket,
    outputs: Outputs,
    store: str,
    grace: float,
    stop_delay: float | None,
    trace: Path | None,
) -> None:
    address, port = listener.getsockname()[:2]
    config, room = load_config(path), room_for_connections()
    Access(config)  # a bad key is reported before any store is made
    if room < config.gateway.max_connections:
        logger.warning("`ulimit -n` leaves room for only %d connections", room)
    opening = open_runtime(config, store=store, trace=trace)
    async with opening as runtime, anyio.create_task_group() as tasks:
        gateway = Handler(runtime, secrets := await secrets_for(store), outputs.records)
        if not (await gateway.needs_key() or is_loopback(address)):
            raise ValidationError(
                f"anyone who can reach {address} could spend your keys; make a key with"
                " `seawall keys create`, give a tenant a key_env, set require_keys under [gateway],"
                " or listen on 127.0.0.1"
            )
        tasks.start_soon(keep_secrets, store, secrets, gateway.use_secrets)
        server = Server(gateway, lambda: min(room, runtime.config.gateway.max_connections))

        def delay_for_balancer() -> float:
            if stop_delay is not None:
                return stop_delay
            # Kubernetes may send calls and no probe, but not to loopback.
            may_be_balanced = server.connections.is_probed or not is_loopback(address)
            return min(STOP_DELAY, grace / 2) if may_be_balanced else 0

        async def stop(seconds: float, delay: float) -> None:
            taking = f"new connections are taken for {delay:g} s, and " if delay else ""
            logger.info("stopping; %scalls under way have %g s to finish", taking, seconds)
            await server.stop(seconds, delay)

        async def obey_signals(*, task_status: Any) -> None:
            seconds = grace
            with anyio.open_signal_receiver(
                signal.SIGTERM, signal.SIGINT, signal.SIGHUP
            ) as signals:
                task_status.started()
                async for number in signals:
                    if number == signal.SIGHUP:
                        await _reload(gateway, path)
                    else:
                        delay = delay_for_balancer() if number == signal.SIGTERM else 0
                        tasks.start_soon(stop, seconds, min(delay, seconds))
                        seconds = 0

        await tasks.start(obey_signals)
        tune_memory()
        listener.listen()
        outputs.tell(f"serving on http://{f'[{address}]' if ':' in address else address}:{port}")
        await server.serve(listener)
        tasks.cancel_scope.cancel()


async def _reload(gateway: Handler, path: Path) -> None:
    try:
        await gateway.reload(path)
    except AgentError as error:
        logger.error("the config is unchanged: %s", error)
    else:
        logger.info("reloaded the config")
