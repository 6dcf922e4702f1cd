"""What a call does when its stream breaks after its first content.

A break is a failed attempt like any other. It uses a retry, and the call goes back into its loop,
now asking either for the whole answer again or for the rest of it.
"""

from collections.abc import Awaitable

from msgspec.structs import replace

from seawall_machines.config import OnBreak
from seawall_machines.failures.errors import Again, AgentError, error_for
from seawall_machines.routing.progress import CALL
from seawall_machines.routing.routes import Replica

from ...providers.apis.conversation import ChatRequest, Untranslatable
from ...providers.apis.reader import Reader
from ...providers.apis.registry import APIS
from ...providers.apis.sizes import estimate_tokens, output_limit
from ...providers.client import Prepared
from ...providers.continuation.asking import is_free_text, lower_limit, rest_of
from ...providers.continuation.joining import Parts, Repeats
from ...providers.continuation.prefills import PREFILL, TO_CHAT, Prefill, prefill_of, prefill_shown
from ...providers.draft import CHAT, RESPONSES
from ...providers.fixes.learned import LearnedFix
from ...providers.http.post import Post
from ...providers.profiles import profile_for
from ..actors.lease import Lease
from .chat import Opening
from .payload import ChatPayload

_REFUSED = ("invalid_request", "model_not_found")  # the second if it does not serve chat


class Resumable(Opening):
    parts: Parts | None = None  # from the first break on
    stalls = 0
    _asked: ChatRequest
    _prefills: dict[Replica, Prefill | None]  # by what each has shown this call
    _model: str  # that began the answer
    _likely: Prefill | None = None  # of a server that it has not heard from

    @property
    def on_break(self) -> OnBreak | None:
        return self.ledger.options["on_break"] or self.ledger.plan.policy.on_break

    def can_go_on(self, lease: Lease, reader: Reader, error: AgentError) -> bool:
        is_passing = error.retryable and error.failure.again in (Again.RETRY, Again.QUEUE)
        if self.on_break == "raise" or not is_passing or self.may_act(lease):
            return False
        if self.parts is None:
            self._asked, self._prefills = self.request, {}
        if self.on_break == "restart":
            return True
        endpoint, asked, turn = lease.actor.state, self._asked, reader.turn
        text = self.parts.so_far(reader) if self.parts else reader.text
        is_free = is_free_text(asked.body) and is_free_text(endpoint.config.params)
        if not (is_free and turn.has_only_text() and rest_of(asked, text)):
            return False
        if asked.every_event and not APIS[asked.dialect].take_over:
            return False
        if asked.dialect == RESPONSES and asked.body.get("store"):
            return False  # its caller may go on from the id, which names only a part
        shown = self._likely = prefill_shown(turn.response, [reader.sample])
        self._prefills.setdefault(endpoint, prefill_of(endpoint.config, shown))
        if self.on_break == "continue":
            return True
        replicas = self.ledger.plan.routes.replicas.get(endpoint.config.model, ())
        return not turn.reasoning and any(map(self._prefill_at, replicas))

    def _prefill_at(self, endpoint: Replica) -> Prefill | None:
        return self._prefills.get(endpoint, prefill_of(endpoint.config, self._likely))

    def go_on(self, lease: Lease, reader: Reader) -> Parts:
        """Make the call ready to run again."""
        plan, endpoint = self.ledger.plan, lease.actor.state
        if (
            self.parts is None and self.on_break
        ):  # whoever asks for it gets it, even with no retries
            plan.progress[endpoint.config.model].failures -= 1
        plan.running.remove(endpoint)
        for outrun in plan.running:
            plan.progress[outrun.config.model].failures += 1
        parts = self.parts = self.parts or Parts()
        parts.end(reader)
        self.state, self.answer, self._loops = CALL[self.state, "break"], None, 1
        plan.running[:], plan.repeatable = [endpoint], {}
        if self.on_break == "restart":
            parts.restart()
            return parts
        self.request = rest_of(self._asked, parts.text) or self._asked
        plan.demand = replace(plan.demand, prompt_tokens=estimate_tokens(self.request))
        before, plan.payload = plan.payload, ChatPayload(self.request, self.ledger, True)
        plan.payload.tenant, plan.payload.is_in_session = before.tenant, before.is_in_session
        if self.on_break is None:
            self._model = model = endpoint.config.model
            plan.keep_to(lambda each: each.config.model == model and bool(self._prefill_at(each)))
        return parts

    def is_at_limit(self, lease: Lease, reader: Reader) -> bool:
        """Whether the parts so far have all the output that was allowed."""
        config = lease.actor.state.config
        limit = output_limit(ChatRequest(config.params, config.dialect))
        limit = limit or self.ledger.plan.demand.output_limit
        spent = reader.usage.output_tokens + (self.parts.output_tokens if self.parts else 0)
        return self.on_break != "restart" and limit is not None and spent >= limit

    def repeats(self, lease: Lease) -> Repeats:
        """Of the attempt that has answered."""
        if self.request is self._asked:
            return Repeats.NOTHING
        if not _has_prefill(lease):
            return Repeats.ANY
        prefill = self._prefill_at(lease.actor.state)
        return Repeats.ALL if prefill and prefill.may_echo else Repeats.NOTHING

    def prepare(self, lease: Lease, stream: bool) -> Prepared:
        if self.parts is None or self.on_break == "restart":
            return super().prepare(lease, stream)
        endpoint = lease.actor.state
        if not is_free_text(endpoint.config.params):
            raise Untranslatable("its `params` may constrain the text, so it cannot go on with it")
        is_begun, fixes = self.request is not self._asked, [lower_limit(self.parts.output_tokens)]
        if is_begun and (prefill := self._prefill_at(endpoint)):
            fixes += [TO_CHAT, prefill.fix()]
        named = self.fixes_at(endpoint).named
        for name in (PREFILL, TO_CHAT.name):
            named.pop(name, None)
        named |= {fix.name: LearnedFix(fix) for fix in fixes}
        prepared = super().prepare(lease, stream)
        is_exact = _has_prefill(lease) or not is_begun
        if self.on_break is None and not (is_exact and endpoint.config.model == self._model):
            raise Untranslatable("it cannot go on with the answer exactly")
        path = prepared.client.dialect == CHAT and profile_for(endpoint.config).prefill_path
        if path and _has_prefill(lease):
            post = prepared.post
            moved = Post.to(post.url.copy_with(path=path), post.headers)
            prepared.post = replace(moved, content=post.content)
        return prepared

    def _open(self, lease: Lease, prepared: Prepared) -> Awaitable[Reader]:
        if self.request.body.get("background"):
            prepared.may_reconnect = self.on_break != "raise"
        opening = super()._open(lease, prepared)
        if self.parts and _has_prefill(lease) and not prefill_of(lease.actor.state.config):
            return self._verified(lease, opening)
        return opening

    async def _verified(self, lease: Lease, opening: Awaitable[Reader]) -> Reader:
        """A server that was only taken to be like its replica may have begun a new turn."""
        reader = await opening
        events = (each.data for each in reader.pending)
        if not reader.outputs or prefill_shown(reader.turn.response, events):
            return reader
        self._prefills[lease.actor.state] = None
        await reader.aclose()
        why, billed = "the server may have ignored the text so far", {"usage": reader.usage}
        raise error_for("invalid_request", why, status=200, retryable=True, metadata=billed)

    def fix(self, lease: Lease, error: AgentError) -> bool:
        if super().fix(lease, error):
            return True
        # llama.cpp refuses a prefill for a model that thinks, and older ones do so with a 500.
        is_invalid = error.subtype in _REFUSED and error.status != 200
        if not (_has_prefill(lease) and (is_invalid or PREFILL in error.message)):
            return False
        self._prefills[lease.actor.state] = None
        return True


def _has_prefill(lease: Lease) -> bool:
    return lease.prepared is not None and PREFILL in lease.prepared.fixes
