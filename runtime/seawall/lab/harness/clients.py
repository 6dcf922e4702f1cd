"""The clients that a scenario can run: Seawall, and plain retries to compare it with."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from random import Random

import anyio
import httpx
from msgspec import Struct
from msgspec.json import encode

from seawall_machines.config import Config
from seawall_machines.failures.errors import AgentError
from seawall_machines.tuning import Tuning

from ...core.calls.runtime import open_runtime
from ...core.telemetry.statistics import EndpointStatistics
from ...providers.apis.registry import APIS
from ...stores.spending import has_budgets
from .loads import Call

# The openai SDK's defaults.
SDK_TIMEOUT = 600.0
SDK_CONNECTIONS = 1000
SDK_LONGEST_HINT = 120.0


class Stage(Struct):
    """What a client is handed. The config and the transport lead only to simulated providers."""

    config: Config
    transport: httpx.AsyncBaseTransport
    seed: int
    statistics: Callable[[], Mapping[str, EndpointStatistics]] = dict  # a client may set this


Caller = Callable[[Call], Awaitable[object]]  # returns once answered, or raises AgentError
Client = Callable[[Stage], AbstractAsyncContextManager[Caller]]


@asynccontextmanager
async def seawall_client(stage: Stage, tuning: Tuning | None = None) -> AsyncIterator[Caller]:
    """The client for `run_scenario` that makes each call through a Seawall runtime."""

    async def send(call: Call) -> None:
        load = call.load
        options = dict(call.params)
        options.update(model=load.model, request_class=load.request_class, timeout=load.deadline)
        options.update(session=call.session, tenant=call.tenant)
        if load.stream:
            async with runtime.stream(call.messages, **options) as stream:
                async for _ in stream:
                    pass
        else:
            await runtime.generate(call.messages, **options)

    # Simulated calls must not spend a real budget.
    store = ":memory:" if has_budgets(stage.config) else None
    async with open_runtime(
        stage.config, transport=stage.transport, seed=stage.seed, store=store, tuning=tuning
    ) as runtime:
        stage.statistics = runtime.statistics
        yield send


@asynccontextmanager
async def backoff_client(stage: Stage, retries: int = 2) -> AsyncIterator[Caller]:
    """The baseline client, which retries as the openai SDK does, then tries the next fallback."""
    config, random = stage.config, Random(stage.seed)
    urls, pools = {}, {}
    replicas: dict[str, dict[str, float]] = {}
    for name, endpoint in config.endpoints.items():
        urls[name] = httpx.URL(endpoint.base_url + APIS[endpoint.dialect].path.removeprefix("/v1"))
        pools[name] = anyio.Semaphore(SDK_CONNECTIONS, fast_acquire=True)
        if endpoint.enabled:
            replicas.setdefault(endpoint.model, {})[name] = endpoint.weight

    async def attempt(call: Call, name: str) -> tuple[httpx.Response | None, bool]:
        """The response if one began, and whether all of it came."""
        endpoint, reply = config.endpoints[name], None
        body = {"messages": call.messages, **call.params}
        if endpoint.dialect != "openai":
            body = APIS[endpoint.dialect].from_common(body)
        content = encode(body | {"model": endpoint.model, "stream": call.load.stream})
        request = httpx.Request("POST", urls[name], content=content, headers=_JSON)
        timeout = min(endpoint.attempt_timeout, SDK_TIMEOUT)
        with anyio.move_on_after(timeout) as silence, suppress(httpx.TransportError, AgentError):
            async with pools[name]:
                async with aclosing(await stage.transport.handle_async_request(request)) as reply:
                    async for _ in reply.aiter_raw():  # the timeout is on each read
                        silence.deadline = anyio.current_time() + timeout
                return reply, True
        return reply, False

    async def send(call: Call) -> None:
        chain = config.fallback.chain(config.model_of(call.load.model))
        for model in (model for model in chain if model in replicas):
            for retry in range(retries + 1):
                (name,) = random.choices(list(replicas[model]), list(replicas[model].values()))
                reply, whole = await attempt(call, name)
                if reply and reply.is_success:
                    if whole:
                        return
                    if call.load.stream:  # the SDK has handed it over, and can't retry it
                        break
                elif reply and not _should_retry(reply):
                    break
                if retry < retries:
                    backoff = 0.5 * 2 ** min(retry, 4) * random.uniform(0.75, 1)
                    await anyio.sleep((reply and _hint(reply)) or backoff)
        raise AgentError("out of retries", code=_failure(reply))

    yield send


_JSON = {"content-type": "application/json"}


def _failure(reply: httpx.Response | None) -> str:
    if not reply or reply.is_success:
        return "TIMEOUT"  # or a stream that was cut
    return "RATE_LIMIT" if reply.status_code == 429 else "MODEL_ERROR"


def _hint(reply: httpx.Response) -> float:
    millis, seconds = (float(reply.headers.get(n, 0)) for n in ("retry-after-ms", "retry-after"))
    return millis / 1000 or seconds


def _should_retry(reply: httpx.Response) -> bool:
    said, status = reply.headers.get("x-should-retry"), reply.status_code
    if said == "false" or _hint(reply) > SDK_LONGEST_HINT:
        return False
    return said == "true" or status in (408, 409, 429) or status >= 500
