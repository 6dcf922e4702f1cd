"""`seawall serve` with its log, stored keys, prices and a budget, beside others. It needs Linux.

    python -m benchmarks.gateway [cpu] [latency] [streams] [overload] \\
        [--before an/older/checkout] [--smg venv/bin/smg] [--vllm-router venv/bin/vllm-router] \\
        [--portkey node_modules/@portkey-ai/gateway] [--litellm venv/bin/litellm]

Everything runs in a network namespace that has only loopback. For `cpu` and `latency`, the gateways
take turns on one core, and the client and the provider have the others. Only Seawall logs a healthy
request, to a file. None exports traces, and those that keep Prometheus metrics by default still do.

The peers do less. smg, vllm-router and Portkey's open-source gateway run with no keys or accounts.
LiteLLM, with no database, checks its master key and prices each call but stores nothing. Portkey
1.15.2 fails every stream with @hono/node-server 1.19.20, and works with 1.13.8.
"""

import argparse
import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httptools
import httpx
import tomli_w
from anyio.from_thread import start_blocking_portal

from benchmarks import canned
from benchmarks.isolation import bare_environment, is_isolated, run_isolated
from seawall import lab, load_config
from seawall.stores import open_store
from seawall.stores.keys import StoredKey, digest_of

PARTS = ("cpu", "latency", "streams", "overload")
SCENARIOS = ["batch", "queueing", "flood", "hang", "errors", "outage"]
KEYS = {"foreground": "sk-foreground-0123456789", "background": "sk-background-0123456789"}
WAYS = ("direct", "gateway", "gateway with `timeout`")
OPERATOR_KEY = "sk-operator-0123456789"
ROUNDS = 3
STREAM_PACE = 1.0  # seconds between the chunks of a held stream
RAMP = 500  # held streams opened a second


@dataclass
class Workload:
    name: str
    prompt_bytes: int = 1000
    at_once: int = 32
    stream: bool = False
    model: str = "canned"  # or "paced"


WORKLOADS = [
    Workload("1 KB call"),
    Workload(f"Stream of {canned.CHUNKS} chunks, all at once", at_once=4, stream=True),
    Workload(f"Stream of {canned.CHUNKS} chunks, 1 ms apart", 1000, 4, True, "paced"),
    Workload("200 KB prompt", 200_000, at_once=4),
    Workload("1 MB prompt", 1_000_000, at_once=4),
]


@dataclass
class Target:
    port: int
    pid: int = 0
    headers: dict[str, dict[str, str]] = field(default_factory=dict)  # by model
    changes: dict[str, dict[str, str]] = field(default_factory=dict)  # to the body, by model

    def request(self, work):
        prompt = ("The tide is high, and the wall holds.\n" * work.prompt_bytes)[
            : work.prompt_bytes
        ]
        fields = {"model": work.model, "messages": [{"role": "user", "content": prompt}]}
        fields |= {"max_tokens": 500, "stream": work.stream} | self.changes.get(work.model, {})
        body = json.dumps(fields)
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "authorization": f"Bearer {KEYS['foreground']}",
            "content-type": "application/json",
            "content-length": len(body),
        } | self.headers.get(work.model, {})
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n{body}".encode()

    async def statistics(self, endpoint):
        headers = {"authorization": f"Bearer {OPERATOR_KEY}"}
        async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as client:
            page = await client.get(f"http://127.0.0.1:{self.port}/statistics")
        return page.json()["endpoints"][endpoint]

    def _stat(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()

    def cpu_seconds(self):
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self):
        return int(self._stat()[21]) * resource.getpagesize() / 1e6


@contextmanager
def launched(command, files, **variables):
    """A server in a folder of its own. PORT in its command stands for a free port."""
    port = free_port()
    with TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as output:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        server = subprocess.Popen(
            [word.replace("PORT", str(port)) for word in command],
            cwd=folder,
            env=bare_environment(Path(folder, "home"), **variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited:\n{log.read_text()}")
                time.sleep(0.1)
            yield Target(port, server.pid)
        finally:
            server.kill()
            server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def seawall(urls, config=None, tree=None):
    """With `tree`, it is that checkout's, and has its keys in variables."""
    config = config or {}
    priced = {"price": {"input": 1, "output": 4}}
    endpoints = {
        name: config.get("endpoints", {}).get(name, {}) | priced | {"base_url": url}
        for name, url in urls.items()
    }
    budget = {"usd": 1_000_000, "per": "month"}
    tenants = {name: {"highest_class": name, "budget": budget} for name in KEYS}
    variables = {"operator": OPERATOR_KEY}
    if tree:
        tenants = {name: tenant | {"key_env": name} for name, tenant in tenants.items()}
        variables |= KEYS | {"PYTHONPATH": f"{tree}/machines:{tree}/runtime"}
    gateway = {"operator_key_env": "operator"}
    text = tomli_w.dumps(config | {"endpoints": endpoints, "tenants": tenants, "gateway": gateway})
    with TemporaryDirectory() as folder:
        store = f"{folder}/seawall.db"
        if not tree:
            with start_blocking_portal() as portal:
                portal.call(store_keys, store)
        command = [sys.executable, "-m", "seawall", "serve", "--port", "PORT", "--store", store]
        with launched(command, {"seawall.toml": text}, **variables) as target:
            yield target


async def store_keys(store):
    async with open_store(store).keys() as keys:
        await keys.restore([StoredKey(digest_of(key), who, "ci", 0) for who, key in KEYS.items()])


@contextmanager
def portkey(package, urls):
    command = ["node", f"{package}/build/start-server.js", "--port=PORT", "--headless"]
    with launched(command, {}, NODE_ENV="production") as target:
        for model, url in urls.items():
            target.headers[model] = {"x-portkey-provider": "openai", "x-portkey-custom-host": url}
        yield target


def litellm(program, urls):
    upstream = {"model": "openai/gpt-4o-mini", "api_key": "unused"}
    models = [
        {"model_name": name, "litellm_params": upstream | {"api_base": url}}
        for name, url in urls.items()
    ]
    config = {"model_list": models, "general_settings": {"master_key": KEYS["foreground"]}}
    return launched(
        [program, "--config", "config.yaml", "--host", "127.0.0.1", "--port", "PORT"],
        {"config.yaml": json.dumps(config)},
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_LOG="ERROR",
        LITELLM_MODE="PRODUCTION",
        REPEATED_STREAMING_CHUNK_LIMIT="1000",  # the canned chunks are all alike
    )


@contextmanager
def router(command, urls):
    """smg and vllm-router share their options. Their default policy would index every prompt."""
    options = ["--host", "127.0.0.1", "--port", "PORT", "--policy", "round_robin"]
    options += ["--worker-urls", urls["canned"].removesuffix("/v1"), "--log-level", "error"]
    options += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with launched([*command, *options], {}) as target:
        target.changes["paced"] = {"model": "canned", "user": "paced"}  # a worker has one model
        yield target


PEERS = {  # each is started with the path in its option, and the provider's URL for each model
    "Before": lambda tree, urls: seawall(urls, tree=tree),
    "smg": lambda program, urls: router([program, "launch"], urls),
    "vllm-router": lambda program, urls: router([program], urls),
    "Portkey": portkey,
    "LiteLLM": litellm,
}


class Connection(asyncio.Protocol):
    """A client that costs little, and checks that every answer is whole."""

    def connection_made(self, transport):
        self.transport, self.close = transport, transport.close
        self.body = bytearray()
        self.on_body = self.body.extend
        self.parser = httptools.HttpResponseParser(self)
        self.ended = asyncio.Event()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_complete(self):
        self.ended.set()

    def connection_lost(self, error):
        self.ended.set()

    async def call(self, request, words):
        self.body.clear()
        self.ended.clear()
        self.transport.write(request)
        await self.ended.wait()
        if self.body.count(canned.WORD.encode()) != words:
            raise RuntimeError(f"a wrong answer, which ends {bytes(self.body[-300:])}")


async def connect(target):
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(Connection, "127.0.0.1", target.port))[1]


async def drive(target, work, seconds):
    """Call for that long, and at least once, and give each call's time."""
    request, times = target.request(work), []
    words = canned.CHUNKS if work.stream else canned.TEXT.count(canned.WORD)
    end = time.perf_counter() + seconds

    async def keep_calling():
        with closing(await connect(target)) as connection:
            while (start := time.perf_counter()) < end or not times:
                await connection.call(request, words)
                times.append(time.perf_counter() - start)

    await asyncio.gather(*(keep_calling() for _ in range(work.at_once)))
    return times


async def warm_up(target, seconds):
    """For lazy imports and Node's compiler. A router listens before it has found its worker."""
    for tries_left in reversed(range(60)):
        try:
            await drive(target, Workload("", at_once=1), 0)
            break
        except RuntimeError:
            if not tries_left:
                raise
            await asyncio.sleep(0.5)
    await drive(target, WORKLOADS[0], seconds)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


async def cpu(gateways, seconds):
    """The median round. The gateways take turns, to share any noise."""
    heading("CPU for a request, µs", *gateways)
    for work in WORKLOADS:
        costs = {name: [] for name in gateways}
        for _ in range(1 + ROUNDS):
            for name, target in gateways.items():
                before = target.cpu_seconds()
                calls = len(await drive(target, work, seconds))
                await asyncio.sleep(0.1)  # for accounting that follows the answer
                costs[name].append((target.cpu_seconds() - before) / calls * 1e6)
        ours, *theirs = (median(rounds[1:]) for rounds in costs.values())  # the first warms up
        row(work.name, f"{ours:,.0f}", *(f"{cost:,.0f} ({cost / ours:.2f}x)" for cost in theirs))


async def latency(gateways, direct, seconds):
    times = {name: [] for name in ("Direct", *gateways)}
    for _ in range(ROUNDS):
        for name, target in ({"Direct": direct} | gateways).items():
            times[name] += await drive(target, Workload("", at_once=1), seconds / 2)
    heading("1 KB calls, one at a time", "Calls", "Median, ms", "Added, ms", "99th percentile, ms")
    for name, each in times.items():
        figures = median(each), median(each) - median(times["Direct"])
        figures += (sorted(each)[int(0.99 * len(each))],)
        row(name, len(each), *(f"{figure * 1e3:.2f}" for figure in figures))


async def beside_peers(args):
    *others, core = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, [*others, core])
        os.sched_setaffinity(0, others or [core])  # a process inherits it
        origin = stack.enter_context(canned.running())
        urls = {"canned": f"{origin}/v1", "paced": f"{origin}/paced/v1"}
        os.sched_setaffinity(0, [core])
        gateways = {"Seawall": stack.enter_context(seawall(urls))}
        for name, start in PEERS.items():
            if path := getattr(args, name.lower().replace("-", "_")):
                gateways[name] = stack.enter_context(start(os.path.abspath(path), urls))
        os.sched_setaffinity(0, others or [core])
        for target in gateways.values():
            await warm_up(target, 3 * args.seconds)
        if "latency" in args.parts:
            await latency(gateways, Target(int(origin.rpartition(":")[2])), args.seconds)
        if "cpu" in args.parts:
            await cpu(gateways, args.seconds)


def serve_slowly(chunks):
    first, word, *_, last = canned.OPENAI.packets
    canned.OPENAI.packets, canned.PACE = [first, *[word] * chunks, last], STREAM_PACE
    asyncio.run(canned.serve(canned.Connection))


async def streams(count, chunks, waves):
    """Later waves show whether earlier ones left anything behind."""
    slow = f"from benchmarks.gateway import serve_slowly; serve_slowly({chunks})"
    connections = set()

    async def hold(number):
        await asyncio.sleep(number / RAMP)
        with closing(await connect(target)) as connection:
            connections.add(connection)
            try:
                await connection.call(request, chunks)
            finally:
                connections.discard(connection)

    with canned.started("-c", slow) as origin, seawall({"paced": f"{origin}/paced/v1"}) as target:
        request = target.request(Workload("", stream=True, model="paced"))
        columns = "Streams with content", "Memory, MB", "CPU so far, s", "Queued", "Learned limit"
        heading("Wave", "Seconds", *columns)
        for wave in range(1, waves + 1):
            start = time.monotonic()
            calls = asyncio.gather(*map(hold, range(count)), return_exceptions=True)
            while True:
                flowing = sum(canned.WORD.encode() in each.body for each in connections)
                figures = time.monotonic() - start, flowing, target.megabytes()
                seen = await target.statistics("paced")
                figures += target.cpu_seconds(), seen["queued"], seen["concurrency_limit"]
                row(wave, *("none" if each is None else f"{each:,.0f}" for each in figures))
                if calls.done():
                    break
                await asyncio.wait([calls], timeout=10)
            if errors := [error for error in calls.result() if error]:
                raise RuntimeError(f"{len(errors):,} streams failed") from errors[0]
    print(f"\nAll {waves * count:,} streams came whole.")


class WithKey(httpx.AsyncBaseTransport):
    def __init__(self, transport, key):
        self.transport, self.key = transport, key

    async def handle_async_request(self, request):
        request.headers["authorization"] = f"Bearer {self.key}"
        return await self.transport.handle_async_request(request)


@asynccontextmanager
async def through_gateway(config, stage):
    """The same client, given only a URL and a key. Batch work has a key of its own."""
    urls = {name: endpoint.base_url for name, endpoint in stage.config.endpoints.items()}
    async with AsyncExitStack() as stack:
        url = f"http://127.0.0.1:{stack.enter_context(seawall(urls, config)).port}/v1"
        models = {endpoint.model for endpoint in stage.config.endpoints.values()}
        plain = load_config({"endpoints": {model: {"base_url": url} for model in models}})
        senders = {
            name: await stack.enter_async_context(
                lab.backoff_client(lab.Stage(plain, WithKey(stage.transport, key), stage.seed))
            )
            for name, key in KEYS.items()
        }
        yield lambda call: senders[call.load.request_class](call)


def with_deadlines(scenario):
    """A request says nothing of how long its client will wait, but the gateway's config can."""
    classes = {
        load.request_class: {"timeout": load.deadline} for load in scenario.loads if load.deadline
    }
    return scenario.config | {"retry_policy": {"request_classes": classes}}


def play(name, way):
    scenario = lab.load_scenario(name)
    clients = (
        lab.backoff_client,
        partial(through_gateway, scenario.config),
        partial(through_gateway, with_deadlines(scenario)),
    )
    return lab.run_scenario(scenario, client=clients[WAYS.index(way)], real=True, loop="asyncio")


def overload(names, jobs):
    """The client retries as the openai SDK does. Direct, it also has the scenario's fallbacks."""
    columns = "Answered", "Attainable", "Calls for an answer", "Foreground", "Its p95, s", "Lost"
    heading("Scenario", "Way", *columns)
    cells = [(name, way) for name in names for way in WAYS]
    with ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool:
        for cell, got in zip(cells, pool.map(play, *zip(*cells, strict=True)), strict=True):
            figures = [f"{got.answered} of {got.offered}", got.attainable]
            figures.append(f"{got.calls_per_answer or 0:.2f}" if got.answered else "")
            urgent = got.classes.get("foreground")
            figures.append(f"{urgent.answered} of {urgent.offered}" if urgent else "")
            figures.append(f"{urgent.p95:.2f}" if urgent and urgent.p95 else "")
            row(*cell, *figures, ", ".join(f"{n} {code}" for code, n in got.failures.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--before", help="a checkout of an older Seawall")
    parser.add_argument("--smg", help="the smg program, from the package of that name")
    parser.add_argument("--vllm-router", help="the vllm-router program, likewise")
    parser.add_argument("--portkey", help="the folder of the npm package @portkey-ai/gateway")
    parser.add_argument("--litellm", help="the litellm program, from litellm[proxy]")
    parser.add_argument("--seconds", type=float, default=1.5, help="of a round")
    parser.add_argument("--streams", type=int, default=5000, help="to hold open")
    parser.add_argument("--chunks", type=int, default=60, help="in a held stream, one a second")
    parser.add_argument("--waves", type=int, default=3, help="of held streams")
    parser.add_argument("--scenarios", nargs="+", default=SCENARIOS)
    parser.add_argument("--jobs", type=int, default=3, help="scenarios to run at once")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}")
    if not is_isolated():
        return run_isolated([sys.executable, "-m", "benchmarks.gateway", *sys.argv[1:]])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if {"cpu", "latency"} & set(args.parts):
        asyncio.run(beside_peers(args))
    if "streams" in args.parts:
        asyncio.run(streams(args.streams, args.chunks, args.waves))
    if "overload" in args.parts:
        overload(args.scenarios, args.jobs)
    return 0


if __name__ == "__main__":
    sys.exit(main())
