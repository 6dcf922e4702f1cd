"""What one run looked like from the outside."""

from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf


@dataclass
class Request:
    """One attempt as its provider saw it."""

    host: str
    call: "Call"
    key: str
    at: float
    ended: float = inf
    is_billed: bool = False  # the provider began an answer
    api: str = ""  # by its path; an operation has none
    body: dict = field(default_factory=dict)
    status: int | None = None
    refused: str | None = None  # the parameter or the API that the provider would not take


@dataclass
class Call:
    number: int
    kind: str
    options: dict
    began: float
    deadline: float
    is_calm: bool  # begun after the faults stopped
    is_poisoned: bool = False  # it sends the one request that always fails
    is_cut: bool = False  # its first stream breaks, even at a host that is well
    api: str = "openai"
    is_http: bool = False  # it is made as an SDK would make it, and reads the bytes
    extras: dict = field(default_factory=dict)  # its body, besides the prompt and the output limit
    holder: str | None = None  # the host that has the response which it continues
    limit: int = 0  # of its output
    usage: object = None  # of its reply
    returned: float = inf
    result: object = None  # the answer's text, or an exception
    cancelled: float = inf
    in_hooks: float = 0.0  # the host's own time, which no deadline bounds
    requests: list = field(default_factory=list)
    attempts: list = field(default_factory=list)  # (when, Attempt), from the events
    billed: list = field(default_factory=list)  # what post_attempt was handed
    endings: list = field(default_factory=list)  # (when, CallEnded)

    @property
    def prompt(self):
        return "#!#" if self.is_poisoned else f"#{self.number}#"

    @property
    def may_act(self):
        return "tools" in self.extras or "mcp_servers" in self.extras


@dataclass
class History:
    is_healthy: bool = False  # nothing fails but the poisoned request
    calls: list = field(default_factory=list)
    requests: dict = field(default_factory=lambda: defaultdict(list))  # by host
    configs: list = field(default_factory=list)  # (since when, Config)
    changes: dict = field(default_factory=lambda: defaultdict(list))  # name: (when, StateChanged)
    crashes: set = field(default_factory=set)  # (when, name)
    rekeyed: set = field(default_factory=set)  # (when, name)
    refreshed: set = field(default_factory=set)  # (when, name), by the hook
    hooks: set = field(default_factory=set)  # the names of those in use
    spending: list | None = None  # what the store had at the end, unless the runtime closed early
    failures: dict = field(default_factory=dict)  # what each endpoint had counted at the end
    logs: list = field(default_factory=list)
    left_open: dict = field(default_factory=dict)
    trace: list = field(default_factory=list)  # (when, what)


current_call = ContextVar("current_call")  # poisoned calls look alike on the wire


class Planted(Exception):
    """Raised on purpose, in a hook or an actor."""
