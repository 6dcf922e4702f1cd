"""A stream that its provider keeps, and sends again from any of its events."""

from collections.abc import Iterable
from contextlib import suppress

import anyio
import httpx

from seawall_machines.backoff import backoff
from seawall_machines.failures.errors import AgentError

from .apis.reader import MAX_STREAM_BYTES, Body, Reader
from .apis.turn import Turn
from .apis.wire import Wire
from .http.post import Post, Send
from .http.sse import EventReader

_MOST_TRIES = 8  # for one stream


class Reconnecting(Reader):
    """Nothing is written twice, so it is still one attempt, whatever it holds."""

    def __init__(self, turn: Turn, wire: Wire, post: Post, send: Send) -> None:
        super().__init__(turn, wire)
        self.interrupt = None  # that would end only the first connection
        self._post, self._send, self._tries = post, send, 0

    async def _receive(self) -> None:
        try:
            await super()._receive()
        except httpx.TransportError:
            if not await self._reconnect():
                raise

    def _end(self, unterminated: Iterable[bytes]) -> None:
        with suppress(AgentError):  # the last event may have been cut too
            return super()._end(unterminated)
        raise httpx.ReadError("the stream ended before the answer did")

    async def _reconnect(self) -> bool:
        turn, post = self.turn, self._post
        while (place := turn.resumes_at()) and self._tries < _MOST_TRIES:
            await turn.response.aclose()
            self._tries += 1
            await anyio.sleep(backoff(self._tries, 0.1, 2.0))
            url = post.url.copy_with(path=f"{post.url.path}/{place[0]}").copy_merge_params(place[1])
            with suppress(httpx.TransportError):
                turn.response = await self._send(Post.to(url, post.headers, "GET"))
                if turn.response.is_success:
                    self._body, self._events = Body(turn, MAX_STREAM_BYTES), EventReader()
                    return True
                if turn.response.status < 500:
                    break
        return False
