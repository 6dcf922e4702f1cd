"""What a run shows while it works."""

import re

from rich.text import Text

from seawall.durability.batch import progress
from seawall.lab import Answer
from tests.cli.commands import seawall, serving, write_config
from tests.durability.batch.support import COMMAND, go, write


def test_a_log_gets_plain_lines_while_the_run_lasts(a, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_EVERY", 0.05)
    a.default = Answer("slow", delay=0.5)
    write("one")
    go()
    log = capsys.readouterr().err
    assert re.search(r"(?ms)^0/1 lines, .*^1/1 lines, .* tokens, 0 failed, a normal", log)
    assert "\x1b" not in log and "\r" not in log


def test_nothing_is_cut_at_80_columns(a, tmp_path):
    names = [f"provider-in-region-{n}" for n in range(5)]
    write("one")
    with serving(a) as [url]:
        write_config(tmp_path, dict.fromkeys(names, url))
        terminal = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "COLUMNS": "80", "TERM": "xterm"}
        status, _, shown = seawall(".", *COMMAND, "--model", names[0], **terminal)
    plain = Text.from_ansi(shown).plain
    assert status == 0 and "━" in plain and all(name in plain for name in names)
    assert max(map(len, plain.splitlines())) <= 80
