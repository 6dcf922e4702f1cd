"""Sharing pauses, open circuits and declared limits with other processes, through the store.

One task makes one exchange with the store at a time, for all endpoints, limit groups and active
tenants: at once when there is news, and otherwise a few times a second. Another stands in for a
store that is gone or hangs.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from urllib.parse import urlsplit

import anyio
import msgspec
from msgspec import Struct

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.admission.group import Group
from seawall_machines.admission.tenant import TenantState
from seawall_machines.audience import Audience
from seawall_machines.changes import StateChanged
from seawall_machines.failures.errors import FAILURES, AgentError, error_for
from seawall_machines.limits.overload import LONG_PAUSE
from seawall_machines.limits.reports import Answer, Ask, News, Report
from seawall_machines.limits.share import Grant, Want
from seawall_machines.limits.units import TOKEN_LIMITS

from ..stores.store import SharedLimits
from .actors.endpoint import EndpointActor
from .actors.supervisor import Supervisor
from .telemetry.events import Event

logger = logging.getLogger("seawall")

_IDLE_POLL = 0.1
_BUSY_POLL = 0.02  # while a call waits for a permit
_GRACE = 3.0  # through a shorter absence of the store, calls simply wait
_RECONNECT = 0.5
_MOST_PERMITS = 64
_LONGEST_NEWS = 86400.0  # the store takes no key that never expires


Party = EndpointState | Group | TenantState  # whatever can declare limits


class Link(Struct):
    """What passes between one party and the fleet."""

    key: str
    tick: Callable[[], None]  # has it look at its waiting calls
    actor: EndpointActor | None  # takes its news; any member does for a group
    told: dict[str, tuple[News, float]] = {}  # and when, until the store has taken it
    known: dict[str, str] = {}  # the id of the latest news of each kind
    members: int = 0  # none until the store has counted this one


class Fleet:
    def __init__(self, supervisor: Supervisor, limits: SharedLimits) -> None:
        self._supervisor = supervisor
        self._limits = limits
        self._member = secrets.token_hex(8)
        self._links: dict[Party, Link] = {}
        self._is_relaying = False  # what the actors now report came from the fleet
        self._members = 1  # the most that any party had, when the store last counted
        self._news = anyio.Event()
        self._joined = anyio.Event()
        self._left: anyio.Event | None = None
        self._failure: AgentError | None = None
        self._silence = 0.0  # counted in polls, so that a stall of this process is not the store's
        supervisor.listeners += (self._listen,)
        supervisor.wake_fleet = self._wake

    async def join(self) -> None:
        """Learn what the fleet knows. Raises if the store cannot be used now."""
        self._supervisor.spawn(self._run)
        await self._joined.wait()
        if self._failure:
            raise self._failure
        self._supervisor.spawn(self._stand_in)

    async def leave(self) -> None:
        """Report once more, so that others need not wait for this member's slots to expire."""
        self._left = anyio.Event()
        self._wake()
        with anyio.move_on_after(0 if self._failure else 1):
            await self._left.wait()

    def _wake(self) -> None:
        self._news.set()

    def _listen(self, event: Event) -> None:
        if type(event) is not StateChanged or (self._is_relaying and event.cause):
            return
        if not (kind := _worth_sharing(event)):
            return
        if actor := self._supervisor.directory.actors.get(event.endpoint):
            party = group if kind == "pause" and (group := actor.state.group).name else actor.state
            cause, link = event.cause or AgentError(), self._link(party, actor)
            suspect = None if event.holds_others else actor.state.health.blame.failed_last[1]
            wait = min(event.wait, _LONGEST_NEWS)
            news = News(
                secrets.token_hex(8), wait, cause.subtype, cause.status, suspect, event.tenant
            )
            link.told[kind] = (news, self._supervisor.timers.now())
            link.known[kind] = news.id
            self._wake()

    async def _run(self) -> None:
        while True:
            try:
                async with self._limits.connected():
                    while True:
                        left = self._left
                        is_wasted = await self._exchange()
                        if left:
                            left.set()
                        if self._failure:
                            logger.warning("the store %s is back", self._limits.name)
                        self._failure, self._silence = None, 0.0
                        self._joined.set()
                        if is_wasted:  # a call has one permit of two, and would ask without end
                            await anyio.sleep(_BUSY_POLL)
                        await self._rest()
            except AgentError as error:
                if self._joined.is_set() and not self._failure:
                    logger.warning("%s; going on with an even share of the limits", error)
                self._failure = error
                self._joined.set()
            await anyio.sleep(_RECONNECT)

    async def _stand_in(self) -> None:
        while True:
            await anyio.sleep(poll := _BUSY_POLL if self._silence > _GRACE else _RECONNECT)
            self._silence += poll
            if self._silence > _GRACE:
                self._share_alone()

    async def _rest(self) -> None:
        is_busy = any(_want(party) for party in self._links)
        with anyio.move_on_after(_BUSY_POLL if is_busy else _IDLE_POLL):
            await self._news.wait()
        self._news = anyio.Event()

    async def _exchange(self) -> bool:
        """Says whether any party was given permits and could use none."""
        self._links = dict(self._parties())
        asked = [(party, link, _want(party)) for party, link in self._links.items()]
        now, sent = self._supervisor.timers.now(), [link.told.copy() for _, link, _ in asked]
        reports = [_report(party, link, want, now) for party, link, want in asked]
        answers = await self._limits.run(self._member, reports)
        grants = []
        for (party, link, want), told, answer in zip(asked, sent, answers, strict=True):
            link.told = {kind: each for kind, each in link.told.items() if each != told.get(kind)}
            link.members = answer.members
            if link.actor:
                self._is_relaying = True
                _pass_on(answer, link, link.actor)
                self._is_relaying = False
            if want and answer.grant:
                grants.append((party, link, want, answer.grant))
        self._members = max((link.members for _, link, _ in asked), default=0) or self._members
        return any(_use(grants))

    def _share_alone(self) -> None:
        self._links = dict(self._parties())
        for _ in range(_MOST_PERMITS):
            now, grants = self._supervisor.timers.now(), []
            for party, link in self._links.items():
                if (share := party.declared.share) and (want := _want(party)):
                    members = link.members or self._members
                    grant = share.alone(party.declared.limits, members, party.in_flight, now)
                    grants.append((party, link, want, grant))
            if all(_use(grants)):
                return

    def _parties(self) -> Iterator[tuple[Party, Link]]:
        supervisor = self._supervisor  # groups first, as their members' permits follow theirs
        for group, actors in supervisor.groups.actors.items():
            yield group, self._link(group, actors[0])
        for actor in supervisor.directory.actors.values():
            yield actor.state, self._link(actor.state, actor)
        for tenant in supervisor.tenants.actors.values():
            state = tenant.state
            yield state, self._links.get(state) or Link(_key(state), tenant.tick, None)

    def _link(self, party: Party, actor: EndpointActor) -> Link:
        tick = partial(actor.handle, EndpointState.tick)
        if party not in self._links:
            self._links[party] = Link(_key(party), tick, actor)
        link = self._links[party]
        link.tick, link.actor = tick, actor  # a reload may change a group's members
        return link


def _key(party: Party) -> str:
    identity: tuple[object, ...] = (
        "group" if isinstance(party, Group) else "tenant",
        ascii(party.name),
    )
    if isinstance(party, EndpointState):
        url = urlsplit(party.config.base_url)  # its query and user may hold keys
        where = (url.hostname, url.port, url.path.rstrip("/"))
        identity = (party.name, *where, party.config.upstream_model)
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]


def _pass_on(answer: Answer, link: Link, actor: EndpointActor) -> None:
    for kind, message in (("pause", EndpointState.pause), ("open", EndpointState.trip)):
        news = getattr(answer, kind)
        if news and news.id != link.known.get(kind) and news.subtype in FAILURES:
            link.known[kind] = news.id
            cause = _cause(news)
            if news.suspect is not None:
                actor.handle(EndpointState.suspect, (news.tenant or "", news.suspect), cause)
            actor.handle(message, news.wait, cause, Audience(news.tenant, news.suspect is not None))
    if answer.open is None and "open" in link.known and "open" not in link.told:
        del link.known["open"]  # its time is up, or another member got through
        actor.handle(EndpointState.probe_now)


def _use(grants: list[tuple[Party, Link, Want, Grant]]) -> list[bool]:
    """Hand all the permits over together, as a call may need its endpoint's and its group's.

    Says, of each party that was given any, whether it used none.
    """
    shares = [
        (share, link, want, grant)
        for party, link, want, grant in grants
        if (share := party.declared.share)
    ]
    for share, _, want, grant in shares:
        share.receive(grant, want.tokens)
    for _, link, _, _ in shares:
        link.tick()
    wasted = [share.give_back() for share, _, _, grant in shares if grant.permits]
    for _, link, _, _ in shares:
        link.tick()
    return wasted


def _worth_sharing(event: StateChanged) -> str | None:
    cause = event.cause
    if cause is None:
        return "open" if event.new == "closed" else None
    if not event.wait:
        return None
    if event.machine == "overload":
        return "pause" if event.holds_others or event.wait > LONG_PAUSE else None
    # One member's bad key, or its own broken network, must not keep the others out.
    is_own_fault = cause.subtype in ("invalid_auth", "forbidden", "unknown")
    return None if is_own_fault or (cause.status is None and event.old != "closed") else "open"


def _cause(news: News) -> AgentError:
    return error_for(
        news.subtype,
        f"another member of the fleet met {news.subtype}",
        status=news.status,
        retry_after=news.wait,
    )


def _want(state: Party) -> Want | None:
    share = state.declared.share
    return share.want if share and state.waiting else None


def _report(state: Party, link: Link, want: Want | None, now: float) -> Report:
    told = {
        kind: msgspec.structs.replace(news, wait=max(0.0, at + news.wait - now))
        for kind, (news, at) in link.told.items()
        if not news.wait or at + news.wait > now
    }
    ask = None
    if share := state.declared.share:
        corrections, share.corrections, share.has_news = share.corrections, [], False
        share.want = want
        config, group = (
            state.declared.limits,
            state.group if isinstance(state, EndpointState) else None,
        )
        ask = Ask(
            max_concurrency=config.max_concurrency,
            requests_per_minute=config.requests_per_minute,
            token_limits=tuple(getattr(config, key) for key in TOKEN_LIMITS),
            group=_key(group) if group and group.declared.share else None,
            is_member=link.members > 0,
            open=state.in_flight,
            corrections=corrections,
            count=min(state.waiting, _MOST_PERMITS) if want else 0,
            priority=want.priority if want else 0,
            tokens=want.tokens if want else (),
        )
    return Report(link.key, told.get("pause"), told.get("open"), ask)
