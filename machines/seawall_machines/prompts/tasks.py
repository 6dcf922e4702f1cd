"""Telling a call that goes on with a task from one that begins a task."""

from collections import OrderedDict

from ..ticket import Payload

_REMEMBERED = 256  # Examples that many prompts share come round again long before this many others.


class Tasks:
    """The model's turns in a prompt are a task's own, unless other prompts have them too.

    This needs no memory of the earlier turns, which another process may have sent.
    """

    def __init__(self) -> None:
        self._prompts: OrderedDict[int, int | None] = OrderedDict()  # By history; None if several.

    def has_begun(self, payload: Payload) -> bool:
        if payload.is_in_session:
            return True
        outline = payload.outline
        if outline.history is None or not outline.prefixes:
            return False
        whole = outline.prefixes[-1].key
        is_own = self._prompts.pop(outline.history, whole) == whole
        self._prompts[outline.history] = whole if is_own else None
        if len(self._prompts) > _REMEMBERED:
            self._prompts.popitem(last=False)
        return is_own
