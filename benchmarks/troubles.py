"""Troubles that a scenario cannot state, as wrappers round any of the lab's clients."""

from contextlib import asynccontextmanager, suppress
from itertools import count
from random import Random

import anyio
import httpx
from msgspec.structs import replace

from seawall import AgentError

POISON = {"user": "poisoned"}


def cancelling(client):
    """Callers state no timeout, and give up by cancelling, as a gateway's clients do."""

    @asynccontextmanager
    async def wrapped(stage):
        async with client(stage) as send:
            yield lambda call: send(replace(call, load=replace(call.load, deadline=None)))

    return wrapped


class Refusing(httpx.AsyncBaseTransport):
    """Fails each poisoned request itself, so those use up none of the provider's limits."""

    def __init__(self, inner, status, wait):
        self.inner, self.status, self.wait = inner, status, wait
        self.refused = 0

    async def handle_async_request(self, request):
        if POISON["user"].encode() not in request.content:
            return await self.inner.handle_async_request(request)
        self.refused += 1
        await anyio.sleep(0.02 if self.status else float("inf"))
        headers = {"retry-after": str(self.wait)} if self.wait else {}
        body = httpx.ByteStream(b'{"error": {"message": "This request failed."}}')
        return httpx.Response(self.status, headers=headers, stream=body)


def poisoning(status, share=0.0, first=0, wait=None, tenant=None):
    """Requests that always fail with `status`, or with None always hang. No figure counts them.

    One comes beside that `share` of the calls, and a run of `first` comes before them all.
    """

    def wrap(client):
        @asynccontextmanager
        async def wrapped(stage):
            stage.transport = Refusing(stage.transport, status, wait)
            random, numbers, run = Random(stage.seed), count(10**8), [None] * first

            async def doomed(call):
                load = replace(call.load, params=POISON)
                call = replace(call, load=load, arrival=next(numbers), tenant=tenant or call.tenant)
                with suppress(AgentError), anyio.move_on_after(call.patience):
                    await send(call)

            async def send_both(call):
                for _ in range(len(run) + (random.random() < share)):
                    tasks.start_soon(doomed, call)
                run.clear()
                await anyio.sleep(0.001)
                await send(call)

            async with client(stage) as send, anyio.create_task_group() as tasks:
                yield send_both
                tasks.cancel_scope.cancel()

        return wrapped

    return wrap
