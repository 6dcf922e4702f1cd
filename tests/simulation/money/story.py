"""Gateways on one store, while clients leave and the config, the store and the fleet change."""

import copy
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from random import Random
from unittest.mock import patch

import anyio

import seawall
from seawall.stores.chargeback import Query
from seawall.stores.sql.spending import SqlSpending
from seawall.stores.sqlite import SqliteStore
from tests.gateway.gateways import CHAT, MESSAGES, RESPONSES, Visit, bearer
from tests.simulation.money.hosts import Hosts

PRICES = {
    "onprem": {"input": 0, "output": 0},
    "small": {"input": 1, "output": 5},
    "large": {"input": 3, "output": 15},
}
PAYERS = ("north", "south")
KEYS = {name: f"{name}-0123456789abcdef" for name in (*PAYERS, "bystander", "poisoner", "new")}
PDF = "data:application/pdf;base64,AAAA"
CALM = 15  # seconds between troubles, which is enough to notice that a process is dead


@dataclass
class History:
    hosts: Hosts
    configs: list = field(default_factory=list)  # each with the time from which it held
    visits: list = field(default_factory=list)
    troubles: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    shares: list = field(default_factory=list)  # the same, divided further
    overdraft: float = 0.0
    processes: int = 0  # at any one time

    def config_at(self, when):
        return [config for since, config in self.configs if since < when][-1]


class Client(Visit):
    is_cut = False  # by a kill

    def __init__(self, gateway, path, body, tenant):
        super().__init__(gateway, path, body, bearer(KEYS[tenant]))
        self.tenant, self.body, self.finished = tenant, body, anyio.Event()

    async def send(self, message):
        await super().send(message)
        if b'"finish_reason": "stop"' in message.get("body", b""):
            self.finished.set()


class Store:
    """What every process reaches, for as long as it lives and the store is there."""

    def __init__(self):
        self.books, self.is_away = SqlSpending(SqliteStore(":memory:")), False
        self.hangs = False  # while it is away, rather than refuse

    def empty(self):
        self.books.close()
        self.books = SqlSpending(SqliteStore(":memory:"))


class Process:
    def __init__(self, store):
        self.store, self.is_killed = store, False
        self.scope, self.stopping = anyio.CancelScope(), anyio.Event()
        self.visits = []

    async def exchange(self, report):
        await anyio.sleep(0.001)
        while self.store.is_away and self.store.hangs and not self.is_killed:
            await anyio.sleep(0.25)
        if self.is_killed or self.store.is_away:
            raise seawall.StoreError("the store does not answer")
        standings = await self.store.books.exchange(report)
        await anyio.sleep(0.001)
        return standings

    async def run(self, config, hosts, task_status):
        with self.scope:
            opening = seawall.open_runtime(config, transport=hosts, store="shared", seed=1)
            patching = patch.object(SqliteStore, "spending", lambda _: nullcontext(self))
            patching.start()
            async with opening as runtime:
                patching.stop()
                self.gateway = seawall.Gateway(runtime, secret="one for the fleet")
                task_status.started()
                await self.stopping.wait()

    def kill(self):
        self.is_killed = True
        self.scope.cancel()
        for visit in self.visits:
            visit.is_cut = True
            visit.leave.set()


class Story:
    def __init__(self, seed):
        self.rng = rng = Random(seed)
        self.history = History(Hosts(rng, PRICES))
        self.store, self.fleet = Store(), []
        self.store.hangs = seed % 5 < 2
        self.history.overdraft = (0, 0, 0.1, 1)[seed % 4]
        self.per = ("month", "week")[seed % 7 % 2]
        self.ids = []  # that answers have shown
        self.sets_limits = rng.random() < 0.6
        self.config = {
            "endpoints": {name: self.endpoint(name) for name in PRICES},
            "fallback": {"fallbacks": {"onprem": ["small"], "small": ["large"], "large": []}},
            "tenants": {name: {"key_env": f"{name}_key"} for name in KEYS if name != "new"},
            "retry_policy": {
                "request_classes": {
                    "foreground": {"hedge_after": rng.choice((5, 200, 200)), "spill_after": 50}
                }
            },
        }
        on_break = (None, "continue", "restart")[seed % 3]
        self.config["retry_policy"]["request_classes"]["foreground"]["on_break"] = on_break
        for name in PAYERS:
            self.config["tenants"][name] |= {"budget": self.budget()}
            if rng.random() < 0.3:
                self.config["tenants"][name]["max_concurrency"] = rng.choice((2, 8))

    def endpoint(self, name):
        dialect = self.rng.choice(("openai", "anthropic", "responses"))
        price = PRICES[name] | ({} if name == "onprem" else {"web_search": 0.01})
        return {"base_url": f"http://{name}/v1", "dialect": dialect, "price": price}

    def budget(self):
        usd = self.rng.choice((0.05, 0.3, 1, 5, 20))
        return {"usd": usd, "per": self.per, "overdraft": self.history.overdraft}

    async def run(self):
        os.environ.update({f"{name}_key": key for name, key in KEYS.items()})
        self.history.configs.append((-1, copy.deepcopy(self.config)))
        async with anyio.create_task_group() as self.processes:
            for _ in range(self.rng.randint(1, 3)):
                await self.start()
            self.history.processes = len(self.fleet)
            async with anyio.create_task_group() as self.clients:
                for _ in range(4):
                    self.clients.start_soon(self.traffic)
                    await anyio.sleep(self.rng.uniform(0, 6))
                    trouble = self.rng.choice(
                        (self.reload, self.reload, self.kill, self.store.empty, self.outage)
                    )
                    self.history.troubles.append(trouble.__name__)
                    if waiting := trouble():
                        await waiting
                    await anyio.sleep(CALM)
            for process in self.fleet:
                process.stopping.set()
        self.history.rows = await self.store.books.read(Query())
        self.history.shares = await self.store.books.read(Query(by=("tenant", "endpoint", "key")))
        self.store.books.close()

    async def start(self):
        process = Process(self.store)
        await self.processes.start(process.run, self.config, self.history.hosts)
        self.fleet.append(process)

    # Troubles.

    async def kill(self):
        victim = self.rng.choice(self.fleet)
        await self.start()
        self.fleet.remove(victim)
        victim.kill()

    async def outage(self):
        self.store.is_away = True
        if self.history.overdraft:
            self.clients.start_soon(self.traffic, PAYERS)
        await anyio.sleep(self.rng.choice((1, 5, 30)))
        self.store.is_away = False

    async def reload(self):
        rng, tenants = self.rng, self.config["tenants"]
        name = rng.choice(PAYERS)
        change = rng.choice(("budget", "budget", "models", "key", "tenant"))
        if change == "tenant":
            tenants.pop(name, None)
        elif name in tenants:
            tenants[name] |= {
                "budget": {"budget": self.budget()},
                "models": {"models": rng.choice((["onprem"], ["small"], ["onprem", "large"]))},
                "key": {"key_env": "new_key"} if name == "north" else {},
            }[change]
        self.history.configs.append((anyio.current_time(), copy.deepcopy(self.config)))
        for process in self.fleet:
            await process.gateway.reload(self.config)

    # Clients.

    async def traffic(self, tenants=(*PAYERS, *PAYERS, "poisoner")):
        rng = self.rng
        for _ in range(rng.randint(2, 4)):
            tenant = rng.choice(tenants)
            kind, leaves = rng.choice(("text", "text", "file", "tool")), rng.choice((0, 0.3, 1))
            for _ in range(rng.choice((1, 5, 25))):
                self.clients.start_soon(self.visit, tenant, kind, rng.random() < leaves)
            await anyio.sleep(rng.uniform(0, 3))
            self.clients.start_soon(self.visit, "bystander", "text", False)

    def request(self, tenant, kind):
        rng = self.rng
        text = f"from {tenant} {rng.random()} " + "word " * rng.choice((1, 200, 4000))
        path, limit = rng.choice((CHAT, MESSAGES, RESPONSES)), rng.choice((100, 4000, 32_000))
        body = {"model": rng.choice([*PRICES]), "stream": rng.random() < 0.5}
        if kind == "file":
            path, text = CHAT, [{"type": "text", "text": text}]
            text.append({"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}})
        elif kind == "tool" and path == RESPONSES:
            body["tools"] = [{"type": "web_search"}]
        elif kind == "tool" and path == MESSAGES:
            body["tools"] = [{"type": "web_search_20250305", "name": "web_search"}]
            body["context_management"] = {"edits": [{"type": "compact_20260112"}]}
        elif path != CHAT and tenant in PAYERS and self.ids and rng.random() < 0.3:
            id = rng.choice(self.ids)  # whoever's it is
            is_thread = path == MESSAGES
            body |= (
                {"thread": {"previous_message_id": id}}
                if is_thread
                else {"previous_response_id": id}
            )
        if self.sets_limits or path == MESSAGES or rng.random() < 0.5:
            body["max_output_tokens" if path == RESPONSES else "max_tokens"] = limit
        turns = [{"role": "user", "content": text}]
        return path, body | {"input" if path == RESPONSES else "messages": turns}

    async def visit(self, tenant, kind, leaves):
        process, (path, body) = self.rng.choice(self.fleet), self.request(tenant, kind)
        visit = Client(process.gateway, path, body, tenant)
        process.visits.append(visit)
        self.history.visits.append(visit)
        async with anyio.create_task_group() as tasks:
            if leaves:
                tasks.start_soon(self.leave, visit)
            await visit.run()
            tasks.cancel_scope.cancel()
        self.ids += re.findall(r'"((?:msg|resp)_\d{8}\w*)"', visit.text)[:1]

    async def leave(self, visit):
        if visit.body["stream"] and self.rng.random() < 0.5:
            await visit.finished.wait()
        else:
            await anyio.sleep(self.rng.choice((0.01, 0.3, 2, 10)) * self.rng.random())
        visit.leave.set()
