"""Making one answer of a stream's parts."""

from collections import deque
from enum import Enum, auto

from msgspec.structs import replace

from ..apis.conversation import STATE, Delta, Join, Reply
from ..apis.reader import Reader
from .asking import anchor_of

_SHORTEST, _SURE = 3, 12  # characters; between these, only whole words count as a repeat


class Repeats(Enum):
    """How much of the text so far the next part may open with."""

    NOTHING = auto()
    ALL = auto()  # or nothing
    ANY = auto()  # of its end, as it was asked for in words


class Parts:
    """What the reader has been given, from a stream's first break on."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""  # of the parts that have ended
        self.output_tokens = 0
        self._joins: list[Join] = []
        self._given: list[str] | None = None  # of the present part, unless it is the first
        self._repeats: Repeats | None = None  # until the join has been found
        self._held = ""
        self._mark = ""  # the field to set on the next delta

    def so_far(self, reader: Reader) -> str:
        return self.text + (reader.text if self._given is None else "".join(self._given))

    def end(self, reader: Reader) -> None:
        """Its part has broken. Text that was still held back is forgotten."""
        self.text, self._given, self._held = self.so_far(reader), [], ""
        self.reasoning += reader.turn.reply().reasoning
        self.output_tokens += reader.usage.output_tokens

    def restart(self) -> None:
        self.text, self.reasoning, self._mark = "", "", "is_restart"

    def join(self, repeats: Repeats) -> None:
        self._joins.append(Join(len(self.text), self.output_tokens, repeats is not Repeats.ANY))
        self._repeats, self._mark = repeats, "is_join"

    def pass_on(self, pending: deque[Delta], arrived: deque[Delta], is_last: bool) -> None:
        while pending:
            delta = pending.popleft()
            if self._repeats and (delta.text or delta.tool_calls):
                self._held += delta.text
                text = self._new_text(self._repeats, bool(delta.tool_calls))
                if not (text or delta.reasoning or delta.tool_calls):
                    continue
                delta = replace(delta, text=text, data=delta.data if text == delta.text else b"")
            self._give(delta, arrived)
        text = self._new_text(self._repeats, True) if is_last and self._repeats else ""
        if text or (is_last and self._mark):
            self._give(Delta(text), arrived)

    def _give(self, delta: Delta, arrived: deque[Delta]) -> None:
        if self._mark:
            delta, self._mark = replace(delta, **{self._mark: True}), ""
        if self._given is not None:
            self._given.append(delta.text)
        arrived.append(delta)

    def _new_text(self, repeats: Repeats, is_last: bool) -> str:
        stem, new = self.text.rstrip(), self._held
        if (count := _repeated(stem.lstrip(), new, repeats, is_last)) is None:
            return ""
        new, space = new[count:], self.text[len(stem) :]  # which the model was not shown
        if space.startswith(new) and not is_last:
            return ""
        self._repeats, self._held = None, ""
        while space and new.startswith(space[0]):
            space, new = space[1:], new[1:]
        return new

    def whole(self, last: Reply) -> Reply:
        """The last part's reply, made into that of them all."""
        if not self._joins:
            return last
        text = self.text + "".join(self._given or ())
        shift, least = len(text) - len(last.text), len(self.text)
        last.citations = tuple(
            replace(each, start=max(each.start + shift, least), end=max(each.end + shift, least))
            for each in last.citations
        )
        last.text, last.reasoning = text, self.reasoning + last.reasoning
        last.message["content"] = text or last.message["content"]
        last.message.get(STATE, {}).get("fields", {}).pop("content", None)  # only the last part's
        last.joins = tuple(self._joins)
        return last


def _repeated(said: str, new: str, repeats: Repeats, is_last: bool) -> int | None:
    """How many characters of `new` have been said already, or None if it is too soon to tell."""
    if repeats is Repeats.NOTHING or not said:
        return 0
    words = new.lstrip()
    lead = len(new) - len(words)
    if words.startswith(expected := said if repeats is Repeats.ALL else anchor_of(said)):
        return lead + len(expected)
    if repeats is Repeats.ALL:
        return None if said.startswith(words) and not is_last else 0
    if words in said and not is_last:
        return None
    at = max(len(said) - len(words), 0) - 1
    while (at := said.find(words[:_SHORTEST], at + 1)) >= 0 and len(said) - at >= _SHORTEST:
        size = len(said) - at
        around = said[max(at - 1, 0) : at] + words[size : size + 1]
        if words.startswith(said[at:]) and (size >= _SURE or not any(map(str.isalnum, around))):
            return lead + size
    return 0
