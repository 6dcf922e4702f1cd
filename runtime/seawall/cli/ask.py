"""`seawall ask`: one answer, on stdout."""

import os
import stat
import sys
import threading
from pathlib import Path
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..core.calls.runtime import open_runtime
from ..interrupts import run_on_trio
from ..providers.apis.conversation import Reply
from .terminal import Flag, find_config, safe, safe_line, tell

_MAX_PIPED = 64 * 2**20


def ask(
    *prompt: str,
    config: Path | None = None,
    model: str | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    timeout: float | None = None,
    no_stream: Flag = False,
) -> None:
    """Stream an answer from your endpoints.

    Parameters
    ----------
    prompt
        The question. Text that is piped in goes after it.
    config
        By default, seawall.toml.
    model
        By default, the first endpoint's. With no config, one such as openai/NAME.
    system
        A system prompt.
    max_tokens
        The most tokens that the answer may have.
    timeout
        Seconds for the whole call, waits included.
    no_stream
        Wait for the whole answer, so that a failure part-way can still fall back.
    """
    if max_tokens is not None and max_tokens < 1:
        raise ValidationError("--max-tokens must be at least 1")
    text = "\n\n".join(part for part in (" ".join(prompt), _piped(bool(prompt))) if part.strip())
    if not text:
        raise ValidationError('there is no prompt; give one, as in `seawall ask "Hi"`, or pipe it')
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    options: dict[str, Any] = {"timeout": timeout}
    if max_tokens:
        options["max_tokens"] = max_tokens
    # The loop starts only now, so that Ctrl-C also ends a wait for stdin.
    run_on_trio(lambda: _answer(find_config(config, model), model, messages, options, no_stream))


async def _answer(
    config: Path | None,
    model: str | None,
    messages: list[dict[str, str]],
    options: dict[str, Any],
    no_stream: bool,
) -> None:
    async with open_runtime(config) as runtime:
        model = runtime.resolve(model or next(iter(runtime.config.endpoints.values())).model)
        last = "\n"
        try:
            if no_stream:
                reply = await runtime.generate(messages, model=model, **options)
                last = _show(reply.text) or last
            else:
                async with runtime.stream(messages, model=model, **options) as stream:
                    async for delta in stream:
                        if delta.is_restart:
                            last = _show("\n")
                            tell("the stream broke, so the answer starts again")
                        last = _show(delta.text) or last
                reply = stream.reply
        finally:
            if not last.endswith("\n"):
                _show("\n")
    _remark(reply, model)


def _piped(has_prompt: bool) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    # A socket that a parent process left as stdin may never end, and holds no prompt.
    if has_prompt and stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode):
        return ""
    hint = threading.Timer(3, tell, ["waiting for stdin to end; add `< /dev/null` to send none"])
    hint.daemon = True
    hint.start()
    content = sys.stdin.buffer.read(_MAX_PIPED + 1)
    hint.cancel()
    if len(content) > _MAX_PIPED:
        raise ValidationError("the piped text is larger than the limit of 64 MiB")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValidationError("the piped text is not UTF-8; convert it to UTF-8") from None


def _show(text: str) -> str:
    print(shown := safe(text), end="", flush=True)
    return shown


def _remark(reply: Reply, model: str) -> None:
    if reply.model != model:
        tell(f"answered by the fallback {reply.model} (endpoint {reply.endpoint}), not by {model}")
        for attempt in reply.attempts:
            if attempt.outcome != "success":
                tell(f"  {safe_line(attempt)}")
    if reply.joins:
        tell("the stream broke part way, and was continued")
    if reply.finish_reason != "stop":
        tell(f"the answer ended early: {safe_line(reply.finish_reason)}")
