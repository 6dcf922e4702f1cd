"""Results that come oddly, late or never. What has been billed must not be asked for again."""

import json

import anyio
import httpx
import pytest

import seawall
from seawall.lab import Fail, SimulatedTransport
from tests.durability.tiers.support import HOUR, MAKERS, PRICE, ROW, at, check_once, provider, table

ASKED = {"max_tokens": 50, "within": 6 * HOUR}


def is_download(path):
    return path.endswith(("/content", "/results"))


class Editing(SimulatedTransport):
    """Passes the lines of the first download through `edit`."""

    def __init__(self, host, edit):
        super().__init__({"m": host})
        self.edits = [edit]

    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        if not (is_download(request.url.path) and self.edits):
            return response
        lines = self.edits.pop()([*map(json.loads, (await response.aread()).splitlines())])
        return httpx.Response(200, content="\r\n".join(map(json.dumps, lines)))


def failed(line):
    error = {"response": None, "error": {"code": "x"}, "result": {"type": "errored", "error": {}}}
    return line | error


EDITS = {
    "empty": lambda lines: [],
    "cut between lines": lambda lines: lines[:3],
    "repeated": lambda lines: lines * 2,
    "a failure first": lambda lines: [*map(failed, lines), *lines],
    "no id": lambda lines: [failed(lines[0]) | {"custom_id": None}, *lines],
    "another's id": lambda lines: [lines[0] | {"custom_id": "other"}, *lines],
}


@MAKERS
@pytest.mark.parametrize("edit", EDITS)
async def test_an_odd_download_costs_nothing_more(virtual_time, dialect, edit):
    host = provider(time=60)
    config = {"endpoints": {"m": {"base_url": "http://m/v1", "dialect": dialect, "price": PRICE}}}
    transport = Editing(host, EDITS[edit])
    async with seawall.open_runtime(config, transport=transport, store=":memory:") as runtime:
        check_once(host, await runtime.map(table(9), "{q}", **ASKED), 9)
        [booked] = await runtime.spending()
    assert booked.cost == pytest.approx(9 * ROW / 2) and not transport.edits


@MAKERS
@pytest.mark.parametrize("status", [404, 429, 403])
@pytest.mark.parametrize("on_download", [False, True])
async def test_one_refusal_loses_no_batch(virtual_time, dialect, status, on_download):
    host, faults = provider(time=60), [Fail(status)]

    def refuse(method, path, when):
        is_ours = method == "GET" and not path.endswith("/batches")
        return faults.pop() if faults and is_ours and is_download(path) == on_download else None

    host.on_batch_request = refuse
    async with at(host, dialect) as runtime:
        check_once(host, await runtime.map(table(3), "{q}", **ASKED), 3)
    assert not faults


@MAKERS
async def test_results_that_stay_gone_are_asked_for_again_with_a_warning(
    virtual_time, dialect, caplog
):
    host, gone = provider(time=60), []

    def lose(method, path, when):
        if is_download(path) and path in (gone or [path]):
            gone.append(path)
            return Fail(404)

    host.on_batch_request = lose
    async with at(host, dialect) as runtime:
        rows = await runtime.map(table(3), "{q}", **ASKED)
    assert {row.status for row in rows} == {"whole"} and len(host.paid) == 6
    assert "billed twice" in caplog.text


@MAKERS
async def test_a_key_that_cannot_read_the_results_stops_the_run(virtual_time, dialect, tmp_path):
    host = provider(time=60)
    host.on_batch_request = lambda method, path, when: Fail(403) if is_download(path) else None
    async with at(host, dialect) as runtime:
        with pytest.raises(seawall.AgentError, match="cannot be followed: forbidden"):
            await runtime.map(table(3), "{q}", resume=tmp_path, **ASKED)
        assert anyio.current_time() < 300
        host.on_batch_request = None
        check_once(host, await runtime.map(table(3), "{q}", resume=tmp_path, **ASKED), 3)
