"""A request's body while it is being fixed, and where each API keeps what a fix looks for."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from seawall_machines.config import Dialect

from .apis.codec import Json, plain
from .apis.conversation import ChatRequest, Reply, Untranslatable

CHAT, MESSAGES, RESPONSES = "openai", "anthropic", "responses"
BETAS = "anthropic-beta"

Check = Callable[[Reply], Awaitable[str | None]]  # says what is wrong with an answer, if anything


class Draft:
    def __init__(
        self, body: Json, dialect: Dialect, betas: str = "", is_checked: bool = False
    ) -> None:
        self.body = body  # its values are the caller's, until `own` has copied them
        self.dialect = dialect
        self.betas = betas  # the caller's `anthropic-beta` header
        self.is_checked = is_checked  # the caller checks the answer against the output's schema
        self.dropped: list[str] = []
        self.checks: list[Check] = []
        self._owned: set[str] = set()

    def own(self, name: str) -> Any:
        """A field as dicts and lists that may be edited, or None."""
        if name not in self._owned and name in self.body:
            self._owned.add(name)
            self.body[name] = plain(self.body[name])
        return self.body.get(name)

    def drop(self, name: str) -> bool:
        if name not in self.body:
            return False
        del self.body[name]
        self.dropped.append(name)
        return True

    def check(self, check: Check) -> None:
        """Take over a guarantee that the provider will no longer give."""
        if self.body.get("n") not in (None, 1) or self.body.get("background"):
            raise Untranslatable("it needs its answer checked, which takes one answer, at once")
        self.checks.append(check)

    def messages(self, *roles: str) -> list[Json]:
        messages = self.own("messages") or ()
        return [each for each in messages if not roles or each.get("role") in roles]

    def output_format(self) -> Json | None:
        """The object that holds the output's `schema`."""
        if self.dialect == CHAT:
            shape = (self.own("response_format") or {}).get("json_schema")
        else:
            shape = (self.own("text" if self.dialect == RESPONSES else "output_config") or {}).get(
                "format"
            )
        return shape if shape and isinstance(shape.get("schema"), dict) else None

    def tools(self) -> Iterator[tuple[Json, str]]:
        """Each definition that has a schema, and the schema's key in it."""
        key = "input_schema" if self.dialect == MESSAGES else "parameters"
        for tool in self.own("tools") or ():
            definition = tool.get("function", tool)
            if isinstance(definition.get(key), dict):
                yield definition, key

    def instruct(self, text: str) -> None:
        body = self.body
        if self.dialect == RESPONSES:
            body["instructions"] = "\n\n".join(filter(None, (self.own("instructions"), text)))
        elif self.dialect == MESSAGES:
            # A change to `system` would void the signature of all the thinking so far.
            _append(self.messages("user")[-1], text)
        elif (messages := self.own("messages"))[0]["role"] in ("system", "developer"):
            _append(messages[0], text)
        else:
            messages.insert(0, {"role": "system", "content": text})


def betas_of(request: ChatRequest) -> str:
    if request.dialect != MESSAGES:
        return ""
    return next(
        (str(value) for name, value in request.headers.items() if name.lower() == BETAS), ""
    )


def _append(message: Json, text: str) -> None:
    if isinstance(message["content"], str):
        message["content"] += f"\n\n{text}"
    else:
        message["content"].append({"type": "text", "text": text})
