"""A store's URL, which is libpq's, with defaults that suit a store."""

import os
import re
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ...extras import install_advice

try:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ValidationError(f"a Postgres store needs psycopg; {install_advice('postgres')}") from None

_FORM = (
    "the store's URL must be postgresql://[USER[:PASSWORD]@]HOST[:PORT],.../DATABASE[?OPTIONS], "
    "with libpq's options, and the password and any other @ percent-encoded"
)
# An unescaped password can pass for the host or the database, which errors repeat.
_ONE_LOGIN = re.compile(r"\w+://([^@/?]*@)?[^@\0]*")
_DEFAULTS = {
    "fallback_application_name": "seawall",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_CONNECT_TIMEOUT = "4"  # for each host, as there may be others to try
_REQUIRED = {"target_session_attrs": "read-write", "client_encoding": "UTF8"}


class Address:
    """`name` has no password, so it is safe to log."""

    def __init__(self, url: str) -> None:
        try:
            given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
        except (ProgrammingError, ValueError):
            given = None
        hosts, ports = ((given or {}).get(key, "").split(",") for key in ("host", "port"))
        are_numbers = all(port.isdigit() for port in ports if port)
        if given is None or not (are_numbers and _ONE_LOGIN.fullmatch(url)):
            raise ValidationError(_FORM)
        ports *= len(hosts) if len(ports) == 1 else 1
        places = (f"{h}:{port}" if port else h for h, port in zip(hosts, ports, strict=False))
        self.name = f"postgresql://{','.join(places)}/{given.get('dbname', '')}"
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT)}
        self.options: dict[str, Any] = _DEFAULTS | timeout | given | _REQUIRED
