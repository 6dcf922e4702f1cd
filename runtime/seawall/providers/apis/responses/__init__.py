"""OpenAI's Responses API."""

from ..api import AccountAffinity, Api
from ..state import account_of
from .affinity import holder_of, issued, issuer_of, may_act, may_issue, restore
from .from_common import from_common
from .reading import ResponsesTurn
from .to_common import to_common
from .writing import KEEPALIVE, ResponsesWriter, error_event, relay

RESPONSES = Api(
    title="Responses",
    path="/responses",
    count_path="/responses/input_tokens",
    caller_headers=("openai-beta",),
    prompt_fields=("input", "instructions"),
    output_limit_fields=("max_output_tokens",),
    to_common=to_common,
    from_common=from_common,
    turn=ResponsesTurn,
    origin=account_of,
    restore=restore,
    affinity=AccountAffinity(holder_of, issued, may_issue, issuer_of),
    may_act=may_act,
    writer=ResponsesWriter,
    relay=relay,
    take_over=ResponsesWriter.taking_over,
    closing_events=(
        "response.output_text.done",
        "response.content_part.done",
        "response.output_item.done",
    ),
    ping=KEEPALIVE,
    error_body=lambda error: {"error": error},
    error_event=error_event,
)
