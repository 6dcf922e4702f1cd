"""The checks hold on the runtime as it is, and fail on one that is broken on purpose."""

import os
import re
from collections import Counter
from itertools import count, islice, pairwise, product
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from seawall import BudgetError
from seawall.core.bookkeeper import Bookkeeper
from seawall.core.calls import chat, ledger
from seawall.core.calls.call import Call
from seawall.core.calls.chat import Chat
from seawall.core.calls.ledger import Ledger
from seawall.providers.apis.responses.writing import ResponsesWriter
from seawall.providers.auth.credentials import Credentials
from seawall.providers.chat import ChatClient
from seawall.providers.continuation import asking, joining
from seawall.providers.fixes import learned
from seawall.providers.upstream import Upstream
from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.admission.group import Group
from seawall_machines.admission.tenant import TenantState
from seawall_machines.health.circuit import Circuit
from seawall_machines.health.health import Health
from seawall_machines.limits.declared import Declared
from seawall_machines.limits.throttle import Throttle
from seawall_machines.money.budget import BudgetState
from seawall_machines.money.meter import Quote
from seawall_machines.outcome import Ending
from seawall_machines.routing import refusals
from seawall_machines.routing.plan import Plan
from seawall_machines.ticket import Demand
from tests.simulation.apis import PATHS, turns_of
from tests.simulation.checks import MAX_RESENDS
from tests.simulation.run import report, simulate
from tests.simulation.story import Story


@pytest.mark.parametrize("first", range(0, 300, 50))
@pytest.mark.slow
def test_seeds(first):
    faults = list(filter(None, map(report, range(first, first + 50))))
    assert not faults, "\n".join(faults)


def _went_on(call, role):
    turns = turns_of(call.requests[-1].body) if call.requests and call.requests[-1].body else ()
    return isinstance(call.result, str) and len(turns) > 1 and turns[-1]["role"] == role


def situations(history):
    """Names for what came about in a run."""
    reloads = [when for when, _ in history.configs[1:]]
    for call in history.calls:
        attempts, requests = [each for _, each in call.attempts], call.requests
        fixed = Counter(each.endpoint for each in attempts if each.outcome == "fixed")
        if isinstance(call.result, str) and call.kind != "operation":
            answer = next(each for each in attempts if each.outcome == "success")
            if call.is_http:
                yield call.api, answer.dialect, "plain" if call.kind == "plain" else "streamed"
            yield from (f"{fix} is {'learned' if fixed else 'remembered'}" for fix in answer.fixes)
            if "_sw" in call.extras.get("previous_response_id", ""):
                yield "a response is continued away from its model's first endpoint"
        facts = {
            "a hosted tool is sent again": call.may_act and len(requests) > 1,
            "a hosted tool is not sent again": "may have acted" in str(call.result),
            "stored state is retried": call.holder and len(requests) > 1,
            "a call runs out of fixes": MAX_RESENDS in fixed.values(),
            "a fixed call is cancelled": fixed and call.cancelled <= call.returned,
            "a fixed call meets a fault": fixed and any(each.error for each in attempts),
            "a fixed call is hedged": fixed and any(a.ended > b.at for a, b in pairwise(requests)),
            "a fixed call spans a reload": fixed
            and any(call.began < when < call.returned for when in reloads),
            "a stream is continued exactly": _went_on(call, "assistant"),
            "a stream is continued in words": _went_on(call, "user"),
            "a budget refuses": isinstance(call.result, BudgetError),
        }
        yield from (name for name, is_so in facts.items() if is_so)


@pytest.mark.slow
def test_the_rarer_situations_come_about():
    fixes = ("chat_api", "responses_api", "no_temperature", "no_top_p", "max_completion_tokens")
    missing = {
        *product(PATHS, PATHS, ("plain", "streamed")),
        *(f"{fix} is {how}" for fix in fixes for how in ("learned", "remembered")),
        "a response is continued away from its model's first endpoint",
        "a hosted tool is sent again",
        "a hosted tool is not sent again",
        "stored state is retried",
        "a call runs out of fixes",
        "a fixed call is cancelled",
        "a fixed call meets a fault",
        "a fixed call is hedged",
        "a fixed call spans a reload",
        "a budget refuses",
        "a stream is continued exactly",
        "a stream is continued in words",
    }
    for seed in range(300):
        missing -= set(situations(simulate(seed)[0]))
        if not missing:
            break
    assert not missing


def test_one_request_that_is_always_rejected_teaches_no_rate():
    assert report(12000) is None


def test_a_seed_replays_exactly():
    first, second = (repr(simulate(7)[0].trace) for _ in range(2))
    assert re.sub(r"req_\w+", "", first) == re.sub(r"req_\w+", "", second)  # no seed fixes an id


def never_wait(*_):
    return 0.0


def leak_a_lease(settle, self, outcome, now):
    if outcome.usage.total_tokens:
        settle(self, outcome, now)


def skip(limit):
    return lambda change, self, limits, *rest: change(self, replace(limits, **{limit: None}), *rest)


def retry_once_more(failed, self, endpoint, *rest):
    is_first = self.progress[endpoint.config.model].error is None
    failed(self, endpoint, *rest)
    self.progress[endpoint.config.model].failures -= is_first


def never_recover(trip, self, now, open_for=None):
    trip(self, now, 1e9)


def end_twice(close, self, *arguments):
    close(self, *arguments)
    close(self, *arguments)


def lose_the_limit(body, *arguments):
    return {name: value for name, value in body(*arguments).items() if name != "max_output_tokens"}


def lose_a_chunk(delta, self, each):
    return b"" if each.text == "two " else delta(self, each)


def blame_the_endpoint(settle, self, outcome, now):
    is_fixed = outcome.ending is Ending.FIXED
    settle(self, replace(outcome, ending=Ending.FAILED) if is_fixed else outcome, now)


def tell_every_endpoint(accepted, self, lease, prepared):
    for fixes in (self._fixes or {}).values():
        for actor in self.ledger.supervisor.directory.actors.values():
            actor.upstream.learn(fixes, prepared)


def spend_a_retry(fixed, self, endpoint):
    fixed(self, endpoint)
    self.progress[endpoint.config.model].is_spent = True


BREAKAGES = {
    "ignore the pause": (Throttle, "wait", never_wait, "pauses"),
    "ignore the open circuit": (Circuit, "wait", never_wait, "circuits"),
    "let one request shut it": (
        Health,
        "holds",
        lambda _, self, *rest: bool(self.open_for),
        "isolation",
    ),
    "pass on another's error": (refusals, "_told", lambda _, cause, *rest: cause, "isolation"),
    "count no failure as billed": (ledger, "may_be_billed", lambda *_: False, "billing"),
    "keep what a join repeats": (joining, "_repeated", lambda *_: 0, "endings"),
    "lower no limit at a join": (asking, "_lower", lambda *_: False, "continuations"),
    "leak a lease": (EndpointState, "settle", leak_a_lease, "balance"),
    "skip max_concurrency": (Declared, "change", skip("max_concurrency"), "declared_limits"),
    "skip the request limit": (Declared, "change", skip("requests_per_minute"), "declared_limits"),
    "skip the token limit": (Declared, "change", skip("tokens_per_minute"), "declared_limits"),
    "reserve nothing": (BudgetState, "quote", lambda *_: Quote(0, 0, 0, 0), "budgets"),
    "store no spending": (Bookkeeper, "record", lambda *_: None, "budgets"),
    **{
        f"skip {limit} of a {name}": (owner, "reconfigure", skip(limit), "shared_limits")
        for name, owner in (("tenant", TenantState), ("group", Group))
        for limit in ("max_concurrency", "requests_per_minute")
    },
    "lose the output limit": (ChatClient, "body", lose_the_limit, "requests_are_whole"),
    "lose a translated chunk": (ResponsesWriter, "delta", lose_a_chunk, "endings"),
    "pin nothing": (chat, "pin", lambda _, request, *rest: (request, None), "stored_state"),
    "repeat a hosted tool": (Chat, "may_act", lambda *_: False, "sent_once"),
    "fix nothing": (Chat, "fix", lambda *_: False, "refusals_are_fixed"),
    "give up after a fix": (Plan, "fixed", spend_a_retry, "isolation"),
    "count a refusal": (EndpointState, "settle", blame_the_endpoint, "refusals_are_no_evidence"),
    "share a fix": (Chat, "accepted", tell_every_endpoint, "fixes_stay_with_their_host"),
    "forget a fix": (Upstream, "learn", lambda *_: None, "fixes_are_remembered"),
    "one retry too many": (Plan, "failed", retry_once_more, "attempt_bounds"),
    "never recover": (Circuit, "trip", never_recover, "recovery"),
    "end twice": (Ledger, "close", end_twice, "endings"),
    "redact nothing": (Credentials, "redact", lambda _, self, error: error, "keys"),
    "fail in a timer": (Call, "_consider_hedge", lambda *_: 1 / 0, "logs"),
}


def has_small_budget(world):
    payer = world.tenants.get("payer", {})
    return payer.keys() == {"budget"} and 0 < payer["budget"]["usd"] < 0.003


def has_few_tokens(world):
    limits = [each.get("tokens_per_minute") for each in world.endpoints.values()]
    return not world.is_mixed and set(limits) == {130}


def has_slow_tenant(world):
    return world.tenants.get("limited", {}).get("requests_per_minute") == 2


def has_slow_group(world):
    return world.config()["limit_groups"] == {"org": {"requests_per_minute": 6}}


# Few worlds can show these, and it is cheap to make a world and not run it.
NEEDS = {
    "reserve nothing": has_small_budget,
    "skip the token limit": has_few_tokens,
    "skip requests_per_minute of a tenant": has_slow_tenant,
    "skip requests_per_minute of a group": has_slow_group,
    "pin nothing": lambda world: world.is_mixed and len(world.endpoints) > 2,
}


def is_caught_by(check, suits=lambda world: True):
    seeds = count(1, 4) if check in ("shared_limits", "budgets") else count()
    with patch.dict(os.environ):
        suitable = islice((seed for seed in seeds if suits(Story(seed).world)), 300)
        return any(check in dict(simulate(seed)[1]) for seed in suitable)


@pytest.mark.parametrize("name", BREAKAGES)
@pytest.mark.slow
def test_a_breakage_is_caught(name, monkeypatch):
    owner, method, broken, check = BREAKAGES[name]
    whole = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: broken(whole, *arguments))
    assert is_caught_by(check, NEEDS[name]) if name in NEEDS else is_caught_by(check)


@pytest.mark.slow
def test_endless_fixing_is_caught(monkeypatch):
    monkeypatch.setattr(learned, "MAX_RESENDS", 100)
    assert is_caught_by("refusals_are_fixed")


def test_an_ignored_deadline_is_caught(monkeypatch):
    monkeypatch.setattr(Demand, "deadline", property(lambda self: self.began + self.timeout + 1))
    assert is_caught_by("deadlines")
