"""What must hold of money and of tenants, whatever happened. Each check yields its findings."""

import json

from tests.simulation.money.story import PAYERS

OVERBOOKED = 16  # the attempts that the bound allows where requests set no limit on output
DUST = 1e-9


def _works(history, tenant):
    return [each for each in history.hosts.works if each.tenant == tenant]


def books(history):
    """The books are short of the true bill by one attempt at most."""
    for tenant in PAYERS:
        if "empty" in history.troubles and tenant not in history.configs[-1][1]["tenants"]:
            continue  # only a budget is restored, and it has none
        bills = [each.bill for each in _works(history, tenant)]
        booked = sum(row.cost or 0.0 for row in history.rows if row.tenant == tenant)
        if booked < sum(bills) - max(bills, default=0) - DUST:
            yield f"{tenant} was billed {sum(bills)}, and {booked} is in the books"


def bound(history):
    """Nothing is sent that takes the true bill further past the budget than the stated bound."""
    overdrawers = history.processes if history.overdraft and "outage" in history.troubles else 0
    for tenant in PAYERS:
        bills, allowed = [], 1
        for work in _works(history, tenant):
            bills.append(work.bill)
            allowed = allowed if work.has_limit else OVERBOOKED
            listed = history.config_at(work.at)["tenants"].get(tenant)
            counted = sum(sorted(bills)[: -allowed - overdrawers]) - overdrawers * history.overdraft
            if work.bill and listed and counted > listed["budget"]["usd"]:
                yield f"{tenant} had been billed {sum(bills)} of {listed['budget']} by {work.at}"


def exactness(history):
    """What the books do not mark as estimated was really billed."""
    for tenant in PAYERS:
        rows = [row for row in history.rows if row.tenant == tenant and row.model != "(restored)"]
        firm = sum((row.cost or 0.0) - row.estimated for row in rows)
        if firm > (billed := sum(each.bill for each in _works(history, tenant))) + DUST:
            yield f"{tenant} was billed {billed}, and the books are sure of {firm}"


def chargeback(history):
    """Divided further, each tenant's spending is the same, and no part of it is negative."""
    for tenant in PAYERS:
        whole, parts = (
            [row.cost or 0.0 for row in rows if row.tenant == tenant]
            for rows in (history.rows, history.shares)
        )
        if abs(sum(whole) - sum(parts)) > DUST or min(parts, default=0) < 0:
            yield f"{tenant} spent {sum(whole)}, in parts of {parts}"


def rights(history):
    """Each request that a provider gets is one that its key could make at that moment."""
    for work in history.hosts.works:
        listed = history.config_at(work.at)["tenants"].get(work.tenant, {})
        if listed.get("key_env") != f"{work.tenant}_key":
            yield f"{work.tenant} reached {work.host} at {work.at}, with a key that was revoked"
        elif work.host not in listed.get("models", [work.host]):
            yield f"{work.tenant} reached {work.host} at {work.at}, and may use {listed['models']}"


def stored_state(history):
    """An id reaches only the provider that issued it, and only from the tenant that it was for."""
    issued = {each.id: each for each in history.hosts.works if each.id}
    for work in history.hosts.works:
        named = json.dumps([work.body.get("thread"), work.body.get("previous_response_id")])
        for id, first in issued.items() if named != "[null, null]" else ():
            if id in named and (first.tenant, first.host) != (work.tenant, work.host):
                yield f"{work.tenant} sent {work.host} the id of {first.tenant} at {first.host}"


def bystanders(history):
    """A tenant whom every provider would answer is answered, by the model that it asked for."""
    for visit in history.visits if not history.hosts.failing else ():
        if visit.tenant == "bystander" and not visit.is_cut and "Hello" not in visit.text:
            yield f"a bystander got {visit.status} {visit.text[:200]}"
    for work in _works(history, "bystander") if not history.hosts.failing else ():
        said = json.dumps(work.body.get("messages") or work.body.get("input"))
        asked = next(v for v in history.visits if _opening(v.body) in said).body["model"]
        if work.host != asked:
            yield f"a bystander asked for {asked} at {work.at}, and was sent to {work.host}"


def _opening(body):
    return str((body.get("messages") or body.get("input"))[0]["content"])[:30]


def logs(history):
    """Nothing failed inside, and no loss is reported unless there was one."""
    for record in history.logs:
        message = record.getMessage()
        is_loss = "had lost" in message or "come back empty" in message
        is_expected = "empty" in history.troubles if is_loss else "was not stored" in message
        if record.levelname == "ERROR" and not is_expected:
            yield message


CHECKS = (books, bound, exactness, chargeback, rights, stored_state, bystanders, logs)
