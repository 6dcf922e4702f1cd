"""Showing people text that a provider or a file wrote, which must not steer their terminal."""

import sys

LOG_EVERY = 30.0  # seconds between lines of progress, where stderr is no terminal

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def safe(text: object) -> str:
    """Text with its control characters spelled out. Hand it to rich as a `Text`, never markup."""
    return str(text).translate(_ESCAPES)


def safe_line(text: object) -> str:
    return " ".join(safe(text).split())


def tell(message: object) -> None:
    """Say something on stderr, which keeps stdout for results."""
    print(safe(message), file=sys.stderr, flush=True)
