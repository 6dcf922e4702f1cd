"""The runtime for code that blocks: one asyncio loop in a thread, shared by every other thread."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from math import inf
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack

import anyio
from msgspec.structs import asdict

from seawall_machines.config import Config, Dialect
from seawall_machines.failures.errors import ClosedError
from seawall_machines.records import Usage

from ..core.calls.hooks import Hooks, check_hooks
from ..core.calls.options import CallKeywords, chat_signature, embed_signature, map_signature, takes
from ..core.calls.runtime import Runtime, mapping_of, open_runtime
from ..core.calls.stream import Stream
from ..core.telemetry.events import Listener
from ..core.telemetry.statistics import EndpointStatistics, TenantStatistics
from ..providers.apis.conversation import ChatRequest, Delta, Prompt, Reply
from ..providers.apis.embeddings.inputs import Texts, checked
from ..providers.apis.embeddings.vectors import Embeddings
from ..providers.auth.credentials import Endpoint
from .forwarding import Blocking, BlockingIterator, forwarded
from .thread import LoopThread

if TYPE_CHECKING:
    from ..durability.tables.results import Rows

P = ParamSpec("P")
T = TypeVar("T")


@takes(open_runtime)
def open_runtime_sync(*arguments: Any, **keywords: Any) -> "BlockingRuntime":
    """`open_runtime` for blocking code. Use it in a `with`, call `close`, or just exit."""
    keywords["hooks"] = awaited_hooks(keywords.get("hooks"))
    return BlockingRuntime(open_runtime(*arguments, **keywords))


class BlockingRuntime(Blocking[Runtime]):
    """A `Runtime` for code that blocks, made by `open_runtime_sync`.

    Each method takes the arguments of its namesake on `Runtime`. Any thread may call it.
    """

    def __init__(self, opening: AbstractAsyncContextManager[Runtime]) -> None:
        self.loop_thread = LoopThread(opening)
        self.async_runtime = self.loop_thread.opened  # for the callables that `run` is given

    @property
    def config(self) -> Config:
        """The config that is in force."""
        return self.async_runtime.config

    def run(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an async callable on the runtime's loop, in a copy of this thread's context."""
        return self.loop_thread.run(partial(function, *args, **kwargs))

    generate = forwarded(Runtime.generate)
    reload = forwarded(Runtime.reload)
    spending = forwarded(Runtime.spending)
    balance = forwarded(Runtime.balance)

    @takes(chat_signature)
    def stream(self, prompt: Prompt | ChatRequest, **keywords: Any) -> "BlockingStream":
        """As `generate`, a piece at a time. Nothing is sent until the stream is opened."""
        stream = self.async_runtime.stream(prompt, **self._keywords(keywords))
        return BlockingStream(stream, self.loop_thread)

    @takes(embed_signature, but="fallbacks")
    def embed(self, texts: Texts, **keywords: Any) -> Embeddings:
        """A vector for each text. An iterator is read in this thread, where it may block."""
        return self.run(self.async_runtime.embed, checked(texts), **self._keywords(keywords))

    @takes(map_signature)
    def map(self, table: Any, prompt: Any, **keywords: Any) -> "Rows":
        """Answer a prompt for each row. The table is read in this thread, where it may block."""
        given = self.async_runtime, table, prompt, self._keywords(keywords)
        mapping = self.loop_thread.run_plain(partial(mapping_of, *given))
        for _ in mapping.reading():
            pass
        return self.run(mapping.answer)

    def call(
        self,
        operation: Callable[[Endpoint], T],
        *,
        tokens: int = 0,
        usage: Callable[[T], Usage] | None = None,
        **keywords: Unpack[CallKeywords],
    ) -> T:
        """Run a blocking operation against one of the model's endpoints, as `Runtime.call` does.

        It runs in a worker thread. Past a deadline it is left to finish, and its result is dropped.
        """
        awaited: Callable[[Endpoint], Awaitable[T]] = _awaited(operation)
        options = self._keywords(dict(keywords))
        return self._run(lambda own: own.call(awaited, tokens=tokens, usage=usage, **options))

    def statistics(self) -> dict[str, EndpointStatistics]:
        """A snapshot of each endpoint, by name."""
        return self.loop_thread.run_plain(self.async_runtime.statistics)

    def tenant_statistics(self) -> dict[str, TenantStatistics]:
        """A snapshot of each active tenant that has declared limits, by name."""
        return self.loop_thread.run_plain(self.async_runtime.tenant_statistics)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hand every event to a listener, which runs in the runtime's thread and must not block."""
        stop = self.loop_thread.run_plain(partial(self.async_runtime.subscribe, listener))

        def unsubscribe() -> None:
            with suppress(ClosedError):
                self.loop_thread.run_plain(stop)

        return unsubscribe

    def close(self) -> None:
        """Stop the runtime. Calls under way in other threads fail with `ClosedError`."""
        self.loop_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, function: Callable[[Runtime], Awaitable[T]]) -> T:
        return self.run(function, self.async_runtime)

    def _keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"hooks": awaited_hooks(given["hooks"])} if "hooks" in given else given


class BlockingStream(BlockingIterator[Delta]):
    """A `Stream` for code that blocks. Open it with `with`, and read it with `for`."""

    # Who is answering, once it is open.
    endpoint: str
    model: str
    dialect: Dialect
    request_id: str

    _stream: Stream

    @property
    def reply(self) -> Reply:
        """The whole answer, once the stream has been read to its end."""
        return self._stream.reply

    def open(self) -> Self:
        """Send the call, and wait for its first content."""
        stream = super().__enter__()._stream
        self.endpoint, self.model, self.dialect = stream.endpoint, stream.model, stream.dialect
        self.request_id = stream.request_id
        return self

    __enter__ = open


def _awaited(function: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    """A plain function goes to a worker thread, where it cannot hold up other threads' calls."""

    async def in_thread(argument: Any) -> Any:
        result = await anyio.to_thread.run_sync(
            function, argument, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(inf)
        )
        return await result if isawaitable(result) else result

    return in_thread if callable(function) and not iscoroutinefunction(function) else function


def awaited_hooks(hooks: Hooks | None) -> Hooks | None:
    check_hooks(hooks)
    if hooks is None:
        return None
    fields: dict[str, Any] = {
        name: _awaited(given) if callable(given) else [*map(_awaited, given)]
        for name, given in asdict(hooks).items()
        if given
    }
    return Hooks(**fields)
