"""Anthropic's messages API."""

from ..api import AccountAffinity, Api
from .affinity import holder_of, issued, may_issue, restore
from .from_common import STATE_ORIGIN, from_common
from .reading import MessagesTurn
from .to_common import to_common
from .writing import PING, MessagesWriter, relay

MESSAGES = Api(
    title="messages",
    path="/v1/messages",
    count_path="/v1/messages/count_tokens",
    key_header="x-api-key",
    headers={"anthropic-version": "2023-06-01"},
    caller_headers=("anthropic-version", "anthropic-beta"),
    prompt_fields=("messages", "system"),
    output_limit_fields=("max_tokens",),
    to_common=to_common,
    from_common=from_common,
    turn=MessagesTurn,
    origin=lambda config: STATE_ORIGIN,
    restore=restore,
    affinity=AccountAffinity(holder_of, issued, may_issue),
    may_act=lambda body: bool(body.get("mcp_servers")),
    writer=MessagesWriter,
    relay=relay,
    take_over=MessagesWriter.taking_over,
    closing_events=("content_block_stop",),
    ping=PING,
    first_ping=PING,
    error_body=lambda error: {"type": "error", "error": error},
    overflow_words=("prompt is too long", "exceed context limit"),
)
