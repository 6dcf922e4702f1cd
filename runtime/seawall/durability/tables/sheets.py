"""CSV and TSV that a spreadsheet opens as they are meant, and runs no part of."""

import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterable
from typing import Any, BinaryIO

from .cells import as_text

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]| *[\t\r]").match  # also at full width
_NUMBER = re.compile(r" *[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)? ?%? *", re.ASCII).fullmatch
_BOM = b"\xef\xbb\xbf"


def write_sheet(
    file: BinaryIO, rows: Iterable[Iterable[Any]], delimiter: str, *, had_bom: bool
) -> None:
    # Without a BOM, Excel garbles all but ASCII. With one, Python's csv garbles the first heading.
    # So it is written only if needed, which is known only at the end.
    with (
        tempfile.TemporaryFile() as body,
        io.TextIOWrapper(body, "utf-8", "backslashreplace", newline="") as text,
    ):
        csv.writer(text, delimiter=delimiter).writerows(map(_cell, row) for row in rows)
        text.seek(0)
        if had_bom or not all(block.isascii() for block in iter(lambda: body.read(2**20), b"")):
            file.write(_BOM)
        body.seek(0)
        shutil.copyfileobj(body, file)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if type(value) is str else as_text(value)
    if "\0" in text:  # pandas would end the cell there
        text = text.replace("\0", "\\x00")
    return f"'{text}" if _FORMULA(text) and not _NUMBER(text) else text
