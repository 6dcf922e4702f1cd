"""Who a request comes from, and what that caller may ask for."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from ipaddress import ip_address
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.config import LONGEST_TENANT, Config, TenantConfig, policies
from seawall_machines.failures.errors import ValidationError

from ..core.config.loading import key_faults
from ..providers.apis.codec import Json
from ..providers.apis.references import Names
from ..stores.keys import PREFIX, KeyState, StoredKey, digest_of
from .labels import LONGEST_TEXT, TAGS, tags_in
from .refusals import Refusal

SHORTEST_KEY = 16
_MASK = "(key)"
_STORED_KEY = re.compile(f"{PREFIX}[0-9a-f]+")
_SESSION_HEADERS = ("x-seawall-session", "x-claude-code-session-id", "session-id")
_OPTION_HEADERS = frozenset(
    ("x-seawall-request-class", "x-seawall-tenant", TAGS, *_SESSION_HEADERS)
)

_WHY_DEAD: dict[KeyState, str] = {
    "live": "this key's tenant is not in the gateway's config",
    "expired": "this key has expired",
    "revoked": "this key has been revoked",
}


class Caller(Struct, frozen=True):
    tenant: str | None  # None where there are no keys
    models: Mapping[str, str]  # each name that it may ask for, and the model that it stands for
    classes: tuple[str, ...]
    usual_class: str = "foreground"
    is_scoped: bool = False  # it may name only the stored state that it was given
    rights: TenantConfig = TenantConfig()
    # Where its models are listed: the provider's name for each name that it may use in a request.
    upstream: Mapping[str, str] | None = None
    key: str | None = None  # its name, or that of its variable

    def options(self, headers: Mapping[str, str]) -> dict[str, Any]:
        """The keywords of its call. No others can come from a request."""
        if _OPTION_HEADERS.isdisjoint(headers):
            return {"request_class": self.usual_class, "tenant": self.tenant}
        request_class = headers.get("x-seawall-request-class", self.usual_class)
        self.check_class(request_class)
        tenant = self.tenant or headers.get("x-seawall-tenant") or None
        if tenant and len(tenant) > LONGEST_TENANT:
            raise Refusal(400, f"a tenant's name may have at most {LONGEST_TENANT} characters")
        options: dict[str, Any] = {"request_class": request_class, "tenant": tenant}
        if TAGS in headers:
            options["tags"] = tags_in(headers[TAGS])
        for name in _SESSION_HEADERS:
            if name in headers:
                return options | {"session": f"{tenant or ''}\n{headers[name]}"}
        return options

    def check_class(self, name: str) -> None:
        if name not in self.classes:
            raise Refusal(403, f"the request class must be one of {', '.join(self.classes)}")

    def check_model(self, name: object) -> str:
        """Gives the model. One that it may not use looks the same as one that does not exist."""
        if not (isinstance(name, str) and name in self.models):
            status = 404 if isinstance(name, str) else 400
            choices = ", ".join(self.models) or "none, as this key's tenant has an empty `models`"
            raise Refusal(status, f"`model` must be one of: {choices}")
        return self.models[name]

    def check_inner_models(self, names: Names) -> None:
        """A model that a request names inside itself is run by the provider, under its name."""
        for place in names.models if self.upstream is not None else ():
            if (name := (self.upstream or {}).get(place.value)) is None:
                raise Refusal(
                    403,
                    f"`{place.name[:64]}` names a model that this key may not use;"
                    f" it may use: {', '.join(self.models)}",
                )
            place.put(name)


class Admission(Struct):
    """The grounds on which a request was let in, which each change of access tests again."""

    caller: Caller
    headers: Mapping[str, str]
    peer: str | None
    request_class: str
    model: str | None = None  # these two, once its body has come
    body: Json = {}


class DeadKey(Refusal):
    """The refusal of a key that was once good, whose holder the log can name."""

    def __init__(self, key: StoredKey, why: str) -> None:
        super().__init__(401, why)
        self.key = key


class Access:
    """A config's keys, and a store's. They are looked up by digest, so the time tells nothing.

    `keys` is None while the store's are not known. What needed a key `before` still does, or taking
    away the last key would let everyone in.
    """

    def __init__(
        self, config: Config, keys: Sequence[StoredKey] | None = (), before: "Access | None" = None
    ) -> None:
        self.config, self.keys = config, keys
        self.settings = config.gateway
        self._hosts = {"localhost", *(host.lower() for host in self.settings.hosts)}
        self._models = config.names_for()
        self._anyone = Caller(None, self._models, tuple(policies(config.retry_policy)))
        self._callers: dict[str, Caller] = {}
        self._operator: str | None = None
        if before and before.config is config:  # only a reload reads the variables again
            self._callers, self._operator = before._in_variables.copy(), before._operator
        else:
            self._read_variables()
        self._in_variables: dict[str, Caller] = self._callers.copy()
        self.states: dict[str, KeyState] = {}  # of the store's keys
        self.expires_at = inf  # the next of those
        self._dead: dict[str, tuple[StoredKey, str]] = {}
        self._add(keys or (), time.time())
        self.tenants = [*{each.tenant: None for each in self._callers.values() if each.tenant}]
        self.has_rivals = len(self.tenants) > 1
        has_keys = self._callers or keys or self.settings.require_keys
        self.needs_key: bool = bool(has_keys or (before and before.needs_key))
        self._needs_operator: bool = bool(
            self.needs_key or self._operator or (before and before._needs_operator)
        )

    def _read_variables(self) -> None:
        for name, tenant in self.config.tenants.items():
            if tenant.key_env is not None:
                digest = self._new_key(f"tenants.{name}.key_env", tenant.key_env)
                self._callers[digest] = replace(self._caller(name, tenant), key=tenant.key_env)
        if (variable := self.settings.operator_key_env) is not None:
            self._operator = self._new_key("gateway.operator_key_env", variable)

    def _add(self, keys: Sequence[StoredKey], now: float) -> None:
        listed = self.config.tenants
        names = {key.tenant for key in keys} & listed.keys()
        callers = {name: self._caller(name, listed[name]) for name in names}
        for key in keys:
            state = self.states[key.digest] = key.state(now)
            if state == "live" and key.expires is not None:
                self.expires_at = min(self.expires_at, key.expires)
            if state == "live" and key.tenant in callers:
                self._callers[key.digest] = replace(callers[key.tenant], key=key.name)
            else:
                self._callers.pop(key.digest, None)  # a variable may hold the same one
                self._dead[key.digest] = key, _WHY_DEAD[state]

    def _new_key(self, where: str, variable: str) -> str:
        for fault in key_faults(variable):
            raise ValidationError(f"{where}: {fault}")
        key = os.environ[variable].strip()
        if len(key) < SHORTEST_KEY:
            raise ValidationError(
                f"{where}: a key needs at least {SHORTEST_KEY} characters;"
                " make one with `openssl rand -hex 24`"
            )
        if other := self._callers.get(digest := digest_of(key)):
            raise ValidationError(f"{where}: the tenant {other.tenant!r} has the same key")
        return digest

    def _caller(self, name: str, tenant: TenantConfig) -> Caller:
        known = policies(self.config.retry_policy)
        highest = known[tenant.highest_class].priority
        classes = tuple(each.name for each in known.values() if each.priority <= highest)
        usual = "foreground" if "foreground" in classes else tenant.highest_class
        models, upstream = self._models, None
        if tenant.models is not None:
            models = self.config.names_for(tenant)
            own = [each for each in self.config.endpoints.values() if each.model in models]
            first = {each.model: each.upstream_model for each in reversed(own)}
            upstream = {name: first[model] for name, model in models.items()}
            upstream |= {each.upstream_model: each.upstream_model for each in own}
        return Caller(name, models, classes, usual, tenant.stored_state == "own", tenant, upstream)

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """A web page can reach loopback, under its own origin or a name that it has rebound."""
        name = _name_in(host := headers.get("host", ""))
        if not (name is None or name in self._hosts or "*" in self._hosts):
            raise Refusal(403, "this `Host` is not allowed; list it in `hosts` under [gateway]")
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host.lower():
            raise Refusal(403, "the gateway takes no requests from web pages")

    def caller(self, headers: Mapping[str, str], peer: str | None) -> Caller:
        if not self.needs_key:
            self._check_is_open(peer)
            return self._anyone
        for key in _keys_in(headers):
            if key and (caller := self._callers.get(digest_of(key))):
                return caller
        for key in _keys_in(headers):
            if key and (dead := self._dead.get(digest_of(key))):
                raise DeadKey(*dead)
        self._check_keys_are_known()
        raise Refusal(401, "give a valid key, as a bearer token or in `x-api-key`")

    def _check_keys_are_known(self) -> None:
        if self.keys is None:
            raise Refusal(503, "the gateway cannot read its keys from its store")

    def _check_is_open(self, peer: str | None) -> None:
        """A host that mounts the app may listen anywhere. A Unix socket's peer has no address."""
        self._check_keys_are_known()
        if peer and _is_address(peer) and not is_loopback(peer):
            raise Refusal(403, "with no keys, the gateway serves only its own machine")

    def label(self, text: str, headers: Mapping[str, str]) -> str:
        """A client's text as it may be kept. Some name their user by a key, or misplace one."""
        text = text[: 2 * LONGEST_TEXT].encode(errors="replace").decode()
        if len(text) < SHORTEST_KEY:
            return text
        text = _STORED_KEY.sub(_MASK, text)
        for key in _keys_in(headers):
            if key and len(key) >= SHORTEST_KEY:
                text = text.replace(key, _MASK)
        digest = digest_of(text)
        is_key = digest in self._in_variables or digest == self._operator
        return _MASK if is_key else text[:LONGEST_TEXT]

    def objection(self, admitted: Admission) -> Refusal | None:
        """Why a request that was let in earlier may not go on."""
        try:
            self._check_again(admitted)
        except Refusal as refusal:
            return refusal
        return None

    def _check_again(self, admitted: Admission) -> None:
        """Only a right that was taken away counts. A model that is retired loses no call."""
        old, new = admitted.caller, self.caller(admitted.headers, admitted.peer)
        if new.tenant != old.tenant:
            raise Refusal(401, "the key was changed before the request was sent; send it again")
        if new.is_scoped and not old.is_scoped:
            raise Refusal(403, "the key lost its right to any stored state; send the request again")
        if admitted.model and new.upstream is not None and new.rights.models != old.rights.models:
            if new.check_model(admitted.model) != admitted.model:
                raise Refusal(404, "that name is now another model's; send the request again")
            new.check_inner_models(Names(admitted.body))
        is_retired = admitted.request_class not in self._anyone.classes
        if not (is_retired and new.rights.highest_class == old.rights.highest_class):
            new.check_class(admitted.request_class)

    def check_operator(self, headers: Mapping[str, str], peer: str | None) -> None:
        if not self._needs_operator:
            self._check_is_open(peer)
        elif self._operator not in [digest_of(key) for key in _keys_in(headers) if key]:
            raise Refusal(401, "this path needs the key in `operator_key_env` under [gateway]")


def _keys_in(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Some clients send both headers, and a placeholder in one of them."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None, headers.get("x-api-key")


@lru_cache(256)
def _name_in(host: str) -> str | None:
    """The name in a `Host` header, or None if it has an address."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return None if _is_address(name) else name.lower()


@lru_cache(256)
def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


@lru_cache(256)
def is_loopback(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback
