"""A call in a provider's flex tier, which is slow, and says so at once when it has no room."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from seawall_machines.failures.errors import AgentError, Fault
from seawall_machines.jobs.tiers import FLEX_CALL
from seawall_machines.money.prices import BATCH, in_tier
from seawall_machines.outcome import Outcome
from seawall_machines.records import Itemised
from seawall_machines.routing.routes import Replica

from ...providers.apis.conversation import ChatRequest, Reply
from ...providers.apis.sizes import estimate_tokens, output_limit
from ..actors.lease import Lease
from .chat import Generation
from .options import CallKeywords
from .runtime import Runtime

FLEX = "flex"
NO_FLEX = "NO_FLEX_CAPACITY"  # the code of its refusal


class _Flex(Generation):
    may_hedge = False  # its silence is usual, and a hedge would be paid for too
    was_flex = False

    def classify(self, lease: Lease, raised: Exception) -> AgentError:
        """Ordinary calls there are served as ever, so the refusal must not slow or trip them."""
        error = super().classify(lease, raised)
        said = f"{error.metadata.get('provider_code')} {error.message}".lower().replace("_", " ")
        if error.status in (429, 503) and ("resource unavailable" in said or FLEX in said):
            return AgentError(error.message, code=NO_FLEX, status=error.status)
        return error

    async def report_failure(self, lease: Lease, outcome: Outcome, is_final: bool) -> None:
        """It does not sit out an outage, as an ordinary call could go to a fallback."""
        await super().report_failure(lease, outcome, is_final)
        if not is_final and outcome.error and outcome.error.failure.fault is Fault.ENDPOINT:
            self.abort(outcome.error)

    def take(self, lease: Lease, result: Reply, is_answer: bool) -> Awaitable[None]:
        usage, meter = result.usage, lease.actor.meter
        self.was_flex = type(usage) is Itemised and usage.service_tier == FLEX
        rates = meter.offer.price.tiers if meter else ()
        if self.was_flex and all(each.service_tier != FLEX for each in rates):
            result.usage = in_tier(usage, BATCH)  # OpenAI sells the two at one price
        return super().take(lease, result, is_answer)


async def generate_flex(
    runtime: Runtime,
    request: ChatRequest,
    options: CallKeywords,
    has_flex: Callable[[Replica], bool],
) -> tuple[Reply, bool]:
    """The reply, and whether it came in that tier. No fallback is asked, as that costs more."""
    request = replace(request, body={**request.body, "service_tier": FLEX})
    options = options | {"fallbacks": [], "timeout": FLEX_CALL}
    ledger = runtime._ledger("generate", options, estimate_tokens(request), output_limit(request))
    call = _Flex(ledger, request)
    ledger.plan.keep_to(has_flex)
    lease, reply = await call.run()
    reply = call.signed(lease, reply)
    ledger.close("success", None, reply.finish_reason)
    return reply, call.was_flex
