"""OpenAI's chat completions. Its requests are what the common form is modelled on."""

from ..api import AccountAffinity, Api
from .affinity import holder_of, issued, may_issue, restore
from .from_common import from_common
from .reading import ChatTurn
from .to_common import to_common
from .writing import DONE, ChatWriter, relay

CHAT = Api(
    title="chat completions",
    path="/chat/completions",
    caller_headers=("openai-beta",),
    prompt_fields=("messages", "system"),
    output_limit_fields=("max_completion_tokens", "max_tokens"),
    stream_options={"include_usage": True},
    to_common=to_common,
    from_common=from_common,
    turn=ChatTurn,
    restore=restore,
    affinity=AccountAffinity(holder_of, issued, may_issue, asked_by="audio"),
    writer=ChatWriter,
    relay=relay,
    take_over=ChatWriter.taking_over,
    end_marker=DONE,
    error_body=lambda error: {"error": error},
)
