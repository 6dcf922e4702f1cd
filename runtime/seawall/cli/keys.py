"""`seawall keys`: create, list and revoke the gateway's keys."""

import getpass
import os
import sys
import time
from datetime import UTC, datetime
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter
from rich.cells import cell_len, set_cell_size

from seawall_machines.failures.errors import ValidationError

from ..core.config.documents import read_toml
from ..stores import Store, open_store
from ..stores.keys import PREFIX, StoredKey, digest_of
from ..stores.places import default_store
from ..suggestions import suggestion
from .terminal import Flag, find_config, safe_line, span_in, tell

ConfigOption = Annotated[
    Path | None, Parameter(help="The gateway's config. By default, seawall.toml.")
]
StoreOption = Annotated[
    str | None,
    Parameter(
        help="A SQLite file, or a redis:// or postgresql:// URL."
        " By default $SEAWALL_STORE, or seawall.db beside the config."
    ),
]
_COLUMNS = ("tenant", "name", "hint", "state", "created", "expires", "revoked")
_LONGEST_INPUT = 4096

keys = App(name="keys")


@keys.command
async def create(
    tenant: str,
    name: str,
    *,
    expires: str | None = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Make a key, and print it. It cannot be shown again.

    Parameters
    ----------
    tenant
        Whose it is. The config must have a table for this tenant.
    name
        What to call it in logs and reports, such as "ci".
    expires
        How long it lasts, such as 90d or 12h, or the day or time at which it stops, such as
        2027-03-01, by UTC. By default, never.
    """
    _refuse_keys(tenant, name, expires)
    ends = None if expires is None else _time_in(expires)
    opened = _store(store, config)
    if path := find_config(config):
        _check_tenant(tenant, name, path)
    is_new = not opened.exists()
    async with opened.keys() as stored:
        key = await stored.create(tenant, name, ends)
    print(key, flush=True)
    if is_new:
        tell(f"Made the new store {opened.url}.")
    until = f", until {_moment(ends)}" if ends else ""
    tell(f"This is the key {name!r} of {tenant!r}{until}. It cannot be shown again.")
    if not path:
        tell(
            f"warning: with no config, could not check that {tenant!r} is a tenant;"
            " the gateway refuses this key unless its config has a table for that tenant"
        )


@keys.command(name="list")
async def show(
    tenant: str | None = None,
    *,
    config: ConfigOption = None,
    store: StoreOption = None,
    json: Flag = False,
) -> None:
    """Show every key that was ever made. A hint is the start of the key's SHA-256.

    Parameters
    ----------
    tenant
        Show only this tenant's keys.
    json
        Print JSON.
    """
    _refuse_keys(tenant)
    opened, found = _store(store, config), []
    if opened.exists() or _is_named(store):  # a default store is made when it is first needed
        async with _existing(opened).keys() as stored:
            found = await stored.read()
    now = time.time()
    rows = [_row(each, now) for each in found if tenant in (None, each.tenant)]
    if json:
        print(dumps(rows))
    elif rows:
        print(_table(rows))
    else:
        tell("There are no keys." if tenant is None else f"{tenant!r} has no keys.")


@keys.command
async def revoke(
    tenant: str | None = None,
    name: str | None = None,
    *,
    stdin: Flag = False,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Stop a key from working, for good.

    Parameters
    ----------
    tenant
        Whose it is.
    name
        The name that it was given.
    stdin
        Read the key itself from standard input, in place of a tenant and a name.
    """
    _refuse_keys(tenant, name)
    if (tenant is None, name is None) != (stdin, stdin):
        raise ValidationError("give either a tenant and the key's name, or --stdin")
    opened = _existing(_store(store, config))
    digest = digest_of(_read_key()) if stdin else None

    def is_meant(key: StoredKey) -> bool:
        return key.digest == digest or (key.tenant, key.name) == (tenant, name)

    async with opened.keys() as stored:
        if revoked := await stored.revoke(is_meant):
            for each in revoked:
                tell(f"Revoked the key {each.name!r} of {each.tenant!r} ({each.hint}).")
        elif any(map(is_meant, found := await stored.read())):
            tell("That key was already revoked.")
        else:
            raise ValidationError(_why_none(tenant, name, found))


def _refuse_keys(*arguments: str | None) -> None:
    if any(PREFIX in (each or "") for each in arguments):
        raise ValidationError(
            "a key has no place on the command line; to revoke one, use `keys revoke --stdin`"
        )


def _is_named(store: str | None) -> bool:
    return bool(store or os.environ.get("SEAWALL_STORE"))


def _store(store: str | None, config: Path | None) -> Store:
    """The one that `seawall serve` would use, which does not start without its config."""
    path = config or Path("seawall.toml")
    if (config or not _is_named(store)) and not os.path.isfile(path):
        raise ValidationError(f"there is no config at {path}; give --config FILE, or only --store")
    opened = open_store(store or default_store(path))
    if not opened.is_shared:
        raise ValidationError("no gateway could read keys from a store in memory")
    return opened


def _existing(store: Store) -> Store:
    if not store.exists():
        raise ValidationError(f"there is no store at {store.url}; give --store or --config")
    return store


def _check_tenant(tenant: str, name: str, path: Path) -> None:
    """The rest of the config is not checked, as that needs the providers' keys and prices."""
    tables = read_toml(path).get("tenants")
    known = tables if isinstance(tables, dict) else {}
    if tenant not in known:
        raise ValidationError(
            f"{path} has no table for the tenant {tenant!r:.300}, so the gateway would refuse its"
            f" key; {suggestion(tenant, known, 'tenants')}"
        )
    if isinstance(table := known[tenant], dict) and table.get("key_env") == name:
        raise ValidationError(f"the key in this tenant's key_env goes by {name!r}; choose another")


def _time_in(text: str) -> float:
    if (seconds := span_in(text)) is not None:
        return time.time() + seconds
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise ValidationError(
            f"--expires takes a time such as 90d or 12h, or a day such as 2027-03-01,"
            f" not {text!r:.60}"
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC).timestamp()


def _read_key() -> str:
    if sys.stdin and sys.stdin.isatty():
        text = getpass.getpass("The key: ")
    else:
        data = sys.stdin.buffer.read(_LONGEST_INPUT) if sys.stdin else b""
        text = data.decode("utf-8-sig", errors="replace")
    if len(words := text.split()) != 1:
        raise ValidationError("standard input must hold one key, and nothing else")
    return words[0]


def _why_none(tenant: str | None, name: str | None, found: list[StoredKey]) -> str:
    if tenant is None:
        return "the store has no such key; one from key_env is revoked by changing the config"
    if names := {each.name for each in found if each.tenant == tenant}:
        return f"{tenant!r} has no key named {name!r:.300}; {suggestion(name, names, 'names')}"
    tenants = {each.tenant for each in found if not each.is_damaged}
    return f"{tenant!r:.300} has no keys; {suggestion(tenant, tenants, 'tenants with keys')}"


def _row(key: StoredKey, now: float) -> dict[str, Any]:
    if key.is_damaged:
        return dict.fromkeys(_COLUMNS) | {"hint": key.hint, "state": "damaged"}
    state, times = key.state(now), map(_moment, (key.created, key.expires, key.revoked))
    return dict(zip(_COLUMNS, (key.tenant, key.name, key.hint, state, *times), strict=True))


def _moment(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [list(_COLUMNS), *([safe_line(each or "-") for each in row.values()] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
