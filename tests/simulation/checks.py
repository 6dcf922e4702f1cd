"""What must hold after every run. Each check yields what it finds wrong."""

import re
import traceback
from collections import Counter
from itertools import pairwise
from math import inf

from msgspec.structs import replace

import seawall
from tests.simulation.apis import (
    LIMITS,
    PARAMETERS,
    REFUSALS,
    SAMPLING,
    is_refused,
    prompt_of,
    said_in,
    turns_of,
)
from tests.simulation.history import Planted
from tests.simulation.world import CALM_DELAY, CHUNKS, USAGE

SLACK = 0.01  # timers are set at least a millisecond ahead
TINY = 1e-5
MAX_RESENDS = 8
MEMORY = 3600  # of a fix
ENDPOINT_WIDE = ("quota_exhausted", "invalid_auth")


def endings(history):
    """Every call ends exactly once, with the whole answer or a typed error."""
    for call in history.calls:
        result, outcomes = call.result, [event.outcome for _, event in call.endings]
        is_typed = isinstance(result, seawall.AgentError)
        if not (is_typed or result in (None, "".join(CHUNKS))):
            yield f"call {call.number} gave {result!r}"
        # These may be cancelled, or lose their model to a reload, before they have begun.
        starts_late = call.kind == "operation" or (call.is_http and call.kind != "plain")
        never_began = starts_late and not call.attempts and call.returned == call.began
        if len(outcomes) != 1 and (outcomes or not never_began):
            yield f"call {call.number} ended as {outcomes}"
        elif isinstance(result, str) and outcomes != ["success"]:
            yield f"call {call.number} was answered, and ended as {outcomes}"
        elif is_typed and outcomes == ["success"]:
            yield f"call {call.number} ended as a success, and raised {result!r}"


def deadlines(history):
    for call in history.calls:
        times = [when - call.in_hooks for when, _ in call.endings]
        # A stream that won a race is handed over once the hooks of the loser have run.
        held_up = 0 if call.kind in ("plain", "operation") else call.in_hooks
        times += [max(request.at, request.ended - held_up) for request in call.requests]
        if call.kind in ("plain", "operation", "read"):
            times.append(call.returned - call.in_hooks)
            if call.returned - call.in_hooks > call.cancelled + SLACK:
                yield f"call {call.number} outlived its cancellation at {call.cancelled}"
        if max(times, default=0) > call.deadline + SLACK:
            yield f"call {call.number} was due at {call.deadline}, and went on to {max(times)}"
        elif call.returned > 100_000:
            yield f"call {call.number} never ended"


def balance(history):
    yield from (f"{count} {what} left" for what, count in history.left_open.items() if count)
    for call in history.calls:
        attempts = [attempt for _, attempt in call.attempts]
        if sorted(map(id, attempts)) != sorted(map(id, call.billed)):
            yield f"call {call.number}: {len(attempts)} attempts, {len(call.billed)} billed"
        if len(call.requests) > len(attempts):
            yield f"call {call.number}: {len(call.requests)} requests, {len(attempts)} attempts"
        if any(request.ended == inf for request in call.requests):
            yield f"call {call.number} left a request open"


def attempt_bounds(history):
    config = history.configs[0][1]
    for call in history.calls:
        attempts = [attempt for _, attempt in call.attempts]
        others = {attempt.model for attempt in attempts} - {call.options.get("model")}
        if len(others) > config.fallback.max_fallbacks:
            yield f"call {call.number} fell back to {others}"
        if (
            sum(attempt.outcome == "success" for attempt in attempts) > 1
            and call.kind == "operation"
        ):
            yield f"call {call.number}'s operation succeeded twice"
        for model in {attempt.model for attempt in attempts}:
            tries = [each for each in attempts if each.model == model and each.outcome != "fixed"]
            failed = [(each.endpoint, each.error.subtype) for each in tries if each.error]
            free = sum(
                each.error.subtype == "rate_limit"
                for each in tries
                if each.error and not each.is_billed
            )
            # A first break uses no retry where the call has asked to get past one.
            is_asked = call.options.get("on_break") in ("continue", "restart")
            is_stream = call.kind not in ("plain", "operation")
            free += is_asked and is_stream and any(each.error and each.is_billed for each in tries)
            if config.retry_policy.context_overflow:
                free += min(3, sum(subtype == "context_length" for _, subtype in failed))
            for hook, mends in (
                ("on_authentication_failure", "invalid_auth"),
                ("on_transport_failure", "network"),
            ):
                # One more try for each endpoint that a hook, or a reload's new key, mends.
                names = {name for name, subtype in failed if subtype == mends}
                rekeyed = {name for _, name in history.rekeyed if mends == "invalid_auth"}
                free += len(names if hook in history.hooks else names & rekeyed)
            if len(tries) - free > config.fallback.num_retries + 1:
                yield f"call {call.number} tried {model} {len(tries)} times"


def declared_limits(history):
    for host, requests in history.requests.items():
        # A removed endpoint serves the calls that it has, under its last limits.
        settings = [
            (since, endpoint)
            for since, config in history.configs
            for endpoint in config.endpoints.values()
            if f"//{host}/" in endpoint.base_url
        ]
        for request in requests:
            at = request.at
            minute = [other for other in requests if at - 60 < other.at <= at]
            for limit, used, back in (
                ("max_concurrency", sum(each.at <= at < each.ended for each in requests), 0),
                ("requests_per_minute", len(minute), 60),
                ("tokens_per_minute", sum(map(_tokens, minute)), 60),
            ):
                loosest = max(
                    getattr(endpoint, limit) or inf
                    for (since, endpoint), (until, _) in pairwise([*settings, (inf, None)])
                    if since <= at and until >= at - back
                )
                if used > loosest:
                    yield f"{host} had {used} at {at}, with {limit} = {loosest}"


def _tokens(request):
    return USAGE.total_tokens * any(
        replace(attempt.usage, cost=None) == USAGE
        and abs(when - attempt.latency - request.at) < TINY
        for when, attempt in request.call.attempts
        if attempt.outcome == "success" and len(request.call.requests) == 1
    )


def pauses(history):
    """A host that asked for a wait hears nothing until it is over."""
    for call in history.calls:
        for when, attempt in call.attempts:
            error = attempt.error
            if not (error and error.wait_hint) or (when, attempt.endpoint) in history.crashes:
                continue
            # One request cannot renew a pause for the rest.
            holds_others = error.wait_hint <= 60 and attempt is next(
                each
                for _, each in call.attempts
                if each.endpoint == attempt.endpoint and each.error
            )
            holds_others &= not _may_be_noise(history, attempt, when)
            host = re.search(r"\[(h\d+)\]", error.message)[1]
            cleared = _copy_answered(history, attempt.endpoint, when) if call.is_poisoned else inf
            for request in history.requests[host]:
                is_fellow = _tenant(request.call) == _tenant(call)  # nor one tenant for another
                is_held = request.call is call or (
                    holds_others and is_fellow and not call.is_poisoned
                )
                if is_held and when < request.at < min(when + error.wait_hint, cleared) - TINY:
                    yield f"{host} asked at {when} for {error.wait_hint} s; heard at {request.at}"


def _may_be_noise(history, attempt, when):
    """A 429 that comes after a pause has run its course need not start another."""
    moves = [(at, c.new) for at, c in history.changes[attempt.endpoint] if c.machine == "overload"]
    is_paused = any(abs(at - when) < TINY and new == "paused" for at, new in moves)
    has_resumed = any(at <= when and new == "paced" for at, new in moves)
    return attempt.error.subtype == "rate_limit" and has_resumed and not is_paused


def _tenant(call):
    return call.options.get("tenant") or ""


def _copy_answered(history, endpoint, since):
    """Poisoned calls are copies of one request. An answer to any ends a wait that only it had."""
    attempts = (each for call in history.calls if call.is_poisoned for each in call.attempts)
    times = (
        at - each.latency + CALM_DELAY  # its first content, as a stream may be left or read slowly
        for at, each in attempts
        if each.endpoint == endpoint and not each.error and each.usage.output_tokens
    )
    return min((at for at in times if at > since - TINY), default=inf)


def circuits(history):
    """An open circuit lets nothing through, and a half-open one a probe a second at most."""
    for name, changes in history.changes.items():
        urls = {c.endpoints[name].base_url for _, c in history.configs if name in c.endpoints}
        if len(urls) > 1:
            continue  # events name the endpoint, so they cannot tell its hosts apart
        requests = history.requests[urls.pop().split("/")[2]]
        rekeyed = [when for when, each in history.rekeyed if each == name]
        moves = [(when, change) for when, change in changes if change.machine == "circuit"]
        for (since, change), (until, after) in pairwise([*moves, (inf, None)]):
            if any(since <= when <= until for when in rekeyed):
                continue  # a new key is tried at once
            if not change.holds_others:
                continue
            sent = [each for each in requests if since <= each.at < until]
            sent = [each for each in sent if change.tenant in (None, _tenant(each.call))]
            if change.new == "open":
                if any(each.at > since for each in sent):
                    yield f"{name} opened at {since}, and was sent to at {sent[-1].at}"
                wait = change.wait if change.cause.subtype in ENDPOINT_WIDE else min(change.wait, 2)
                if change.cause.subtype == "invalid_auth" and (until, name) in history.refreshed:
                    wait = 0  # the hook's new key is tried at once
                if change.tenant is None and _is_another_tenants(requests, until):
                    wait = 0  # one tenant's probes cannot keep the rest out
                if after and after.new == "half-open" and until < since + wait - TINY:
                    yield f"{name} opened at {since} for {change.wait} s; probed at {until}"
            elif change.new == "half-open":
                for first, second in pairwise(sent):
                    is_same = _tenant(first.call) == _tenant(second.call)
                    if is_same and second.at < min(first.ended, first.at + 1) - TINY:
                        yield f"{name} had two probes, at {first.at} and {second.at}"


def _is_another_tenants(requests, at):
    pairs = (pair for pair in pairwise(requests) if abs(pair[1].at - at) < TINY)
    return any(_tenant(before.call) != _tenant(probe.call) for before, probe in pairs)


def keys(history):
    for host, requests in history.requests.items():
        for request in requests:
            if not request.key.startswith(f"sk-{host}-"):
                yield f"{host} was sent the key {request.key!r}"
    errors = [call.result for call in history.calls]
    errors += [attempt.error for call in history.calls for _, attempt in call.attempts]
    errors += [change.cause for changes in history.changes.values() for _, change in changes]
    texts = [record.getMessage() for record in history.logs]
    for error in errors:
        while isinstance(error, BaseException):
            texts.append(f"{error} {error!r} {getattr(error, 'metadata', '')}")
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    yield from (f"a key is in {text!r}" for text in texts if "-secret-" in text)


def isolation(history):
    """One request's failures keep no other call from an answer, and no call sees another's."""
    for call in history.calls:
        if history.is_healthy and not call.is_poisoned and not isinstance(call.result, str):
            yield f"call {call.number}, on a healthy endpoint, gave {call.result!r}"
        error = call.result
        while isinstance(error, BaseException):
            if others := set(re.findall(r"<(\d+)>", str(error))) - {str(call.number)}:
                yield f"call {call.number} was shown the error of {others}: {error}"
            error = error.__cause__


def billing(history):
    """Whatever a provider began to answer shows in the usage. `attempt_bounds` bounds those."""
    for call in history.calls:
        attempts = [attempt for _, attempt in call.attempts]
        paid = sum(request.is_billed for request in call.requests)
        if paid > sum(attempt.usage.total_tokens > 0 for attempt in attempts):
            yield f"call {call.number} paid for {paid} attempts, and shows {attempts}"
        shown = call.usage or getattr(call.result, "usage", None)
        total = sum((attempt.usage for attempt in attempts), seawall.Usage())
        if call.kind != "plain" or call.is_http or shown is None:
            continue
        # An attempt that was skipped is no event, and may cost 0 where the others have no price.
        if replace(shown, cost=shown.cost or 0) != replace(total, cost=total.cost or 0):
            yield f"call {call.number} used {total}, and shows {shown}"


def _attempts_of(history, tenant):
    calls = (call for call in history.calls if call.options.get("tenant") == tenant)
    return [attempt for call in calls for _, attempt in call.attempts]


def budgets(history):
    """A budget is passed by one attempt at most, refuses only its tenant, and is stored whole."""
    tenants = history.configs[0][1].tenants
    for call in history.calls:
        if isinstance(call.result, seawall.BudgetError) and call.options.get("tenant") != "payer":
            yield f"call {call.number} has no budget, and gave {call.result!r}"
    if not tenants:
        return
    costs = [attempt.cost or 0.0 for attempt in _attempts_of(history, "payer")]
    if sum(costs) - max(costs, default=0) > tenants["payer"].budget.usd + 1e-9:
        yield f"{costs} was spent of {tenants['payer'].budget}"
    if history.spending is not None:
        rows = (row for row in history.spending if row.tenant == "payer" and row.attempts)
        stored = sum(row.cost or 0.0 for row in rows)
        if abs(stored - sum(costs)) > 1e-9:
            yield f"{sum(costs)} was spent, and {stored} was stored"


def shared_limits(history):
    """A tenant's and a group's limits hold across endpoints."""
    start, config = history.configs[0]
    parties = [
        (
            name,
            limits,
            [r for c in history.calls if c.options.get("tenant") == name for r in c.requests],
        )
        for name, limits in config.tenants.items()
    ]
    reloaded_at = min((since for since, _ in history.configs[1:]), default=inf)
    for name, limits in config.limit_groups.items():
        members = (each for each in config.endpoints.values() if each.limit_group == name)
        hosts = [each.base_url.split("/")[2] for each in members]
        sent = [r for host in hosts for r in history.requests[host] if r.at < reloaded_at]
        parties.append((name, limits, sent))
    for name, limits, requests in parties:
        for at in {request.at for request in requests}:
            used = sum(each.at <= at < each.ended for each in requests)
            if used > (limits.max_concurrency or inf):
                yield f"{name} had {used} open at {at}, and may have {limits.max_concurrency}"
            minute = [each for each in requests if at - 60 + TINY < each.at <= at]
            if name in config.tenants:
                # It is refunded what is not billed, and charged before any wait for an endpoint.
                minute = [each for each in minute if each.is_billed and at < start + 60]
            sent = len(minute)
            if sent > (limits.requests_per_minute or inf):
                yield f"{name} sent {sent} in the minute to {at}, of {limits.requests_per_minute}"


def _sent(history):
    return [each for call in history.calls for each in call.requests if each.body]


def requests_are_whole(history):
    """A host gets the prompt and an output limit in its own API, and nothing of Seawall's."""
    for request in _sent(history):
        body, call = request.body, request.call
        known = {"model", "messages", "input", "stream", "stream_options", *call.extras}
        known |= {"metadata", "store", "user", "safety_identifier"}  # which translation may add
        known |= {"continue_final_message", "add_generation_prompt"} if said_in(body) else set()
        limits = [name for name in LIMITS[request.api] if name in body]
        if prompt_of(body) != call.prompt or len(limits) != 1 or body.keys() - known - {*limits}:
            yield f"call {call.number} reached {request.host} in {request.api} as {body}"
        for name in ("previous_response_id", "tools", "mcp_servers"):
            if name in call.extras and (name not in body or request.api != call.api):
                yield f"call {call.number} reached {request.host} without its {name}"


def continuations(history):
    """Only the text so far is gone on from, with less room, and only as `on_break` allows."""
    for request in _sent(history):
        body, call, on_break = request.body, request.call, request.call.options.get("on_break")
        if len(turns_of(body)) == 1:
            continue
        is_prefill = turns_of(body)[-1]["role"] == "assistant"
        is_allowed = on_break == "continue" or (on_break is None and is_prefill)
        limit = min(body[name] for name in LIMITS[request.api] if name in body)
        if not (is_allowed and "".join(CHUNKS).startswith(said_in(body))) or limit >= call.limit:
            yield f"call {call.number}, with {on_break=}, went on at {request.host} as {body}"


def stored_state(history):
    """A request that continues a response goes only to the host that has it."""
    reloads = [since for since, _ in history.configs[1:]]
    for request in _sent(history):
        if request.call.is_http and request.call.began in reloads:
            continue  # it may have begun under the next config, which has another first endpoint
        holder, id = request.call.holder, request.body.get("previous_response_id")
        if holder and (request.host, id) != (holder, f"resp_{holder}"):
            yield f"call {request.call.number} belongs at {holder}; {request.host} was sent {id}"


def sent_once(history):
    """A request with a hosted tool is sent again only once it has been turned away."""
    for call in history.calls:
        for first, second in pairwise(call.requests if call.may_act else ()):
            is_turned_away = first.status in (400, 401, 403, 404, 413, 429, 529)
            if not is_turned_away or second.at < first.ended:
                yield f"call {call.number} had {first.status} at {first.host}, and was sent again"


def refusals_are_fixed(history):
    """A first refusal is fixed, up to a bound, and is not held against the endpoint."""
    for call in history.calls:
        attempts = [attempt for _, attempt in call.attempts]
        fixed = Counter(each.endpoint for each in attempts if each.outcome == "fixed")
        if max(fixed.values(), default=0) > MAX_RESENDS * len(history.configs):
            yield f"call {call.number} was sent again {fixed}"
        refused = Counter((each.host, each.refused) for each in call.requests)
        for request in call.requests:
            name = request.refused
            if not (name and is_refused(name, request)) or refused[request.host, name] > 1:
                continue
            said = f"{REFUSALS[name][1]} [{request.host}]"
            for each in attempts:
                if each.error and said in each.error.message and fixed[each.endpoint] < MAX_RESENDS:
                    yield f"call {call.number} was not fixed: {each}"


def refusals_are_no_evidence(history):
    attempts = [attempt for call in history.calls for _, attempt in call.attempts]
    for name, counted in history.failures.items():
        ends = Counter(each.outcome for each in attempts if each.endpoint == name)
        if counted > ends["failure"] + ends["cancelled"]:
            yield f"{name} counts {counted} failures of {ends}"
    failures = {each.error.message for each in attempts if each.error}
    for name, changes in history.changes.items():
        for when, change in changes:
            said = change.cause.message if change.cause else ""
            is_refusal = any(words in said for _, words in REFUSALS.values())
            if is_refusal and not any(each.startswith(said) for each in failures):
                yield f"{name} became {change.new} at {when} for a refusal that was fixed: {said}"


def fixes_stay_with_their_host(history):
    """A request is changed only for a host that has asked for that change."""
    for host, requests in history.requests.items():
        for request in (each for each in requests if each.body):
            call, body = request.call, request.body
            is_as_written = request.api == call.api == "openai"
            changed = {*(PARAMETERS if is_as_written else SAMPLING)} & call.extras.keys() - {*body}
            if is_as_written and "max_tokens" not in body:
                changed.add("max_tokens")
            is_moved = request.api == "openai" and turns_of(body)[-1]["role"] == "assistant"
            if request.api != _usual_api(history, request) and not is_moved:
                changed.add("openai" if request.api == "responses" else "responses")
            asked = {
                each.api if _found_no_path(each) else each.refused
                for each in requests
                if each.ended <= request.at
            }
            if changed - asked:
                yield f"call {call.number} reached {host} fixed for {changed - asked}"


def _found_no_path(request):
    return (request.api, request.status) == ("responses", 404)


def _usual_api(history, request):
    endpoints = (each for _, config in history.configs for each in config.endpoints.values())
    own = next(each.dialect for each in endpoints if f"//{request.host}/" in each.base_url)
    return "responses" if (request.call.api, own) == ("responses", "openai") else own


def fixes_are_remembered(history):
    """Once a fixed request has been answered, its host does not have to refuse that again."""
    resets = [since for since, _ in history.configs[1:]]
    for host, requests in history.requests.items():
        for answered in requests:
            call = answered.call
            is_answer = isinstance(call.result, str) and answered is call.requests[-1]
            if not is_answer or any(a.ended > b.at for a, b in pairwise(call.requests)):
                continue  # of a race, it is not known here who won
            refusals = [each for each in call.requests if each.host == host and each.refused]
            names = [each.refused for each in refusals]
            learned = {
                each.refused
                for each in refusals
                if names.count(each.refused) == 1 and is_refused(each.refused, each)
            }
            until = min([call.began + MEMORY, *(each for each in resets if each >= call.began)])
            for later in requests:
                if answered.ended < later.at < until and later.refused in learned:
                    # What chat cannot carry is still offered to Responses.
                    has_choice = not (later.call.holder or later.call.may_act)
                    if later.refused == "openai":  # any 404 from Responses sends a call back
                        has_choice = not any(map(_found_no_path, later.call.requests))
                    if turns_of(later.body)[-1]["role"] == "assistant":
                        has_choice &= later.refused != "openai"  # only chat takes a prefill
                    if has_choice and is_refused(later.refused, later):
                        yield f"{host} had to refuse {later.refused} again at {later.at}"


def logs(history):
    for record in history.logs:
        error = record.exc_info and record.exc_info[1]
        is_planted = isinstance(error, Planted) or "failed with Planted\n" in record.getMessage()
        if record.levelname == "ERROR" and not is_planted:
            yield "".join([record.getMessage(), "\n", *traceback.format_exception(error or None)])


def recovery(history):
    for call in history.calls:
        if call.is_calm and not (isinstance(call.result, str) and call.returned - call.began < 2):
            yield f"call {call.number}, in the calm, gave {call.result!r} at {call.returned}"


CHECKS = (
    endings,
    deadlines,
    balance,
    attempt_bounds,
    declared_limits,
    pauses,
    circuits,
    keys,
    isolation,
    billing,
    budgets,
    shared_limits,
    requests_are_whole,
    continuations,
    stored_state,
    sent_once,
    refusals_are_fixed,
    refusals_are_no_evidence,
    fixes_stay_with_their_host,
    fixes_are_remembered,
    logs,
    recovery,
)
