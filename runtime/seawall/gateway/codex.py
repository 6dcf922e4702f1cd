"""What Codex CLI needs that other clients of the Responses API do not."""

from collections.abc import Mapping

from seawall_machines.config import Config
from seawall_machines.failures.errors import AgentError

from ..providers.apis.codec import Json
from ..providers.apis.registry import APIS
from .calls import Response
from .error_responses import body_of
from .refusals import reworded_for_codex

# It compacts or waits for these only if they come as a stream's event.
HEEDED_AS_EVENTS = ("context_length", "max_tokens", "rate_limit", "quota_exhausted")
_GO_ON = {"type": "message", "role": "user", "content": "Continue."}


def is_sender(headers: Mapping[str, str]) -> bool:
    return "x-codex-turn-metadata" in headers or headers.get("user-agent", "").startswith("codex")


def as_event(error: AgentError) -> Response:
    api = APIS["responses"]
    failed = api.error_event(body_of(reworded_for_codex(error), api), b"", b"")
    return Response(200, {"content-type": "text/event-stream"}, failed)


def resumable(body: Json, config: Config) -> Json:
    """After a broken stream, Codex sends back the items that had ended, for the model to go on.

    The messages API cannot answer an assistant's turn, so a fallback there would be skipped just
    when it is needed.
    """
    items, model = body.get("input"), body.get("model")
    if not isinstance(items, list) or not isinstance(model, str):
        return body
    said = (i for i in reversed(items) if isinstance(i, dict) and i.get("type") != "reasoning")
    if next(said, {}).get("role") != "assistant":
        return body
    chain = config.resolved.fallback.chain(model)
    if any(e.dialect == "anthropic" and e.model in chain for e in config.endpoints.values()):
        return body | {"input": [*items, _GO_ON]}
    return body
