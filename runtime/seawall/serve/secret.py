"""The secret behind the tags on stored responses, which must outlast a gateway's process."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from seawall_machines.failures.errors import StoreError, ValidationError

from ..spending.stores import is_redis

VARIABLE = "SEAWALL_SECRET"
_SHORTEST = 16


def given_secret() -> str:
    given = os.environ.get(VARIABLE, "").strip()
    if 0 < len(given) < _SHORTEST:
        raise ValidationError(f"{VARIABLE} needs at least {_SHORTEST} characters")
    return given


async def secret_for(store: str) -> str:
    """From the environment, or else from the store, where the first gateway to ask puts one."""
    if given := given_secret():
        return given
    fresh = secrets.token_hex(32)
    if is_redis(store):
        from ..fleet.script import RedisScript  # needs an extra

        script = RedisScript(store, "seawall.serve", "secret.lua")
        async with script.connected():
            return str((await script.run(fresh)).decode())
    return fresh if store == ":memory:" else _from_file(Path(f"{store}.secret"), fresh)


def _from_file(path: Path, fresh: str) -> str:
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # only its owner's
                draft.write(fresh)
                draft.flush()
                os.fsync(draft.fileno())
                with suppress(FileExistsError):  # another gateway was first
                    os.link(draft.name, path)
        return path.read_text().strip()
    except OSError as error:
        raise StoreError(f"cannot keep {path}: {error.strerror}; or set {VARIABLE}") from None
