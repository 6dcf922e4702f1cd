"""What the commands share: text that is safe to show, and finding the config."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.tiers import LONGEST_WITHIN

from ..showing import LOG_EVERY as LOG_EVERY, safe as safe, safe_line as safe_line, tell as tell

Flag = Annotated[bool, Parameter(negative="")]

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?) ?([dhms]) ?"


def span_in(text: str) -> float | None:
    """The seconds in a time such as 1d12h, or None if it is not one."""
    if not re.fullmatch(f"(?:{_SPAN})+", text.lower()):
        return None
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, text.lower()))


def seconds_in(within: str | None) -> float | None:
    if within is None:
        return None
    if (seconds := span_in(within)) is None:
        raise ValidationError(
            f"--within takes a time such as 12h, 90m or 1d12h, not {within!r:.60}"
        )
    if not 0 < seconds <= LONGEST_WITHIN:
        raise ValidationError(f"--within must be positive, and at most 30d, not {within!r:.60}")
    return seconds


def find_config(given: Path | None, model: str | None = "") -> Path | None:
    """The file named, or else seawall.toml. None leaves the providers' standard variables.

    Those serve only a command that names a model, so a `model` of None needs a file.
    """
    if given or os.path.lexists("seawall.toml"):
        return given or Path("seawall.toml")
    if model is None:
        raise ValidationError(
            "there is no seawall.toml here; give --config FILE, "
            "or --model openai/NAME or anthropic/NAME"
        )
    return None


@contextmanager
def quiet_log() -> Iterator[None]:
    """For a command that reports endpoints' failures itself."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
