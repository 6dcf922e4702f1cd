"""Hours of a bulk run in virtual time, against one provider that has the cheaper tiers."""

import time
from collections import Counter

import anyio
import pytest

from seawall import Usage
from seawall.durability.workers import worker
from seawall.lab import Answer, Batches, Provider
from seawall.stores.sql.thread import StoreThread
from tests.support import running

HOUR = 3600
PRICE = {"input": 10.0, "output": 100.0}
ROW = 10 * 10e-6 + 5 * 100e-6  # USD, by an ordinary call
MAKERS = pytest.mark.parametrize("dialect", ["openai", "anthropic"])


@pytest.fixture
def virtual_time(virtual_time, monkeypatch, tmp_path):
    """The stores follow the loop's clock, and need no thread."""

    async def inline(work, *arguments, **options):
        await anyio.lowlevel.checkpoint()
        return work(*arguments)

    def now():
        try:
            return 1.8e9 + anyio.current_time()
        except RuntimeError:  # outside the loop
            return real()

    real = time.time
    monkeypatch.setattr(time, "time", now)
    monkeypatch.setattr(StoreThread, "run", staticmethod(inline))
    monkeypatch.setattr(anyio.to_thread, "run_sync", inline)
    monkeypatch.setattr(worker, "_POLL", 5.0)
    monkeypatch.setattr(worker, "_IDLE_POLL", 10.0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return virtual_time


def echo(request):
    return Answer(question(request), usage=Usage(10, 5))


def question(request):
    content = request.body.get("messages", request.body.get("input"))
    while not isinstance(content, str):
        first = content[0]
        content = first if isinstance(first, str) else first.get("content") or first["text"]
    return content


def provider(flex=None, **batches):
    return Provider(default=echo, batches=Batches(**{"time": 600} | batches), flex=flex)


def table(count, start=0):
    return [{"q": f"row {n}"} for n in range(start, count)]


def at(host, dialect="openai", sections=None, **settings):
    endpoint = {"dialect": dialect, "price": PRICE} | settings
    return running({"m": host}, endpoints={"m": endpoint}, **sections or {})


def tiers(host):
    return Counter(tier for tier, _ in host.paid)


def paid(host):
    return Counter(question(request) for _, request in host.paid)


def check_once(host, rows, count):
    assert [row.text for row in rows] == [f"row {n}" for n in range(count)]
    assert paid(host) == Counter(f"row {n}" for n in range(count))
    assert host.stored == set()
