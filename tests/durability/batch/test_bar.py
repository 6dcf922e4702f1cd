"""Progress is shown on a terminal, in a notebook's cell or in a log, and disturbs none of them."""

import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall.durability.batch.progress import Progress, open_display

HOSTILE = "<b>[red]x</b>\x1b[2J\n$1"
SPELLED = r"<b>[red]x</b>\x1b[2J $1"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def screen(self):
        """The lines that a person would see."""
        lines, row, column = [""], 0, 0
        for number, code, letter in re.findall(r"(?s)\x1b\[([\d;]*)(\w)|(.)", self.getvalue()):
            assert code in ("", "m", "A", "J") and (code, number) != ("J", "2")
            if code == "A":
                row -= int(number)
            elif code == "J":
                lines[row:] = [lines[row][:column]]
            elif letter in ("\r", "\n"):
                row, column = row + (letter == "\n"), 0
                lines += [""] * (row + 1 - len(lines))
            elif letter:
                lines[row] = lines[row][:column] + letter + lines[row][column + 1 :]
                column += 1
        return lines


@pytest.fixture(autouse=True)
def usual_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def attach(monkeypatch):
    """pytest sets stderr itself after the fixtures have run."""
    return lambda: monkeypatch.setattr(sys, "stderr", Terminal()) or sys.stderr


def test_a_log_gets_plain_lines_if_it_wants_them(capsys):
    assert open_display(logs=False) is None
    display = open_display(logs=True, unit="lines")
    display.show(Progress(0, 1200, HOSTILE))
    display.close()
    display.show(Progress(1, 1200, "late"))
    assert (display.every, *capsys.readouterr()) == (30, "", f"0/1,200 lines, {SPELLED}\n")


def test_a_bar_is_redrawn_in_place_with_nothing_cut(attach):
    terminal, display = attach(), open_display(logs=False)
    detail = ", ".join(f"endpoint{number} healthy" for number in range(9))
    display.show(Progress(1, 20_000_000, detail * 2))
    display.show(Progress(10_000_000, 20_000_000, f"{detail} {HOSTILE}"))
    display.close()
    bar, *rest = terminal.screen
    assert "10000000/20000000" in bar and max(map(len, terminal.screen)) <= 80
    assert " ".join(rest).split() == f"{detail} {SPELLED}".split()


def test_a_bar_leaves_the_hosts_streams_and_lines_alone(attach):
    terminal, stdout, display = attach(), sys.stdout, open_display(logs=True)
    display.show(Progress(1, 3, "first"))
    assert (sys.stdout, sys.stderr) == (stdout, terminal)
    print("the host's own", file=terminal)
    display.show(Progress(3, 3, "last"))
    display.close()
    display.close()
    print("after", file=terminal)
    own, bar, *rest = terminal.screen
    assert own.startswith("the host's own") and "3/3" in bar and rest == ["last", "after", ""]


def test_two_bars_share_a_terminal_from_any_threads(attach):
    terminal, displays = attach(), {name: open_display(logs=False) for name in "ab"}

    def work(name):
        for done in range(21):
            displays[name].show(Progress(done, 20, name))
        displays[name].close()

    with ThreadPoolExecutor() as threads:
        [*threads.map(work, displays)]
    assert ["20/20" in line for line in terminal.screen] == [True, False, True, False, False]
    assert sorted(terminal.screen[1::2]) == ["a", "b"]


def test_work_outlives_its_terminal(attach):
    terminal, display = attach(), open_display(logs=True)
    display.show(Progress(0, 0, ""))
    terminal.close()
    display.show(Progress(1, 2, ""))
    display.close()


def test_ipython_is_not_imported_for_it():
    code = "open_display(logs=True); import sys; assert 'IPython' not in sys.modules"
    imports = "from seawall.durability.batch.progress import open_display"
    subprocess.run([sys.executable, "-c", f"{imports}; {code}"], check=True)


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs code in a real kernel, and gives the cell's id and the outputs that came meanwhile."""
    from jupyter_client.manager import start_new_kernel

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = start_new_kernel()

    def run(code):
        cell, outputs = client.execute(code), []
        while True:
            message = client.get_iopub_msg(timeout=60)
            kind, content = message["msg_type"], message["content"]
            parent = message["parent_header"].get("msg_id")
            if (parent, content.get("execution_state")) == (cell, "idle"):
                return cell, outputs
            if kind in ("display_data", "update_display_data", "stream", "error"):
                outputs.append((kind, parent, content))

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_notebook_has_one_output_that_any_thread_updates(run_cell):
    cell, first = run_cell(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from seawall.durability.batch.progress import Progress, open_display\n"
        "thread = ThreadPoolExecutor(1); thread.submit(int).result()\n"
        "bar = open_display(logs=True)\n"
        "bar.show(Progress(1, 4, 'begun'))"
    )
    _, later = run_cell(
        f"thread.submit(bar.show, Progress(3, 4, {HOSTILE!r})).result()\n"
        "thread.submit(bar.close).result()"
    )
    kinds, parents, contents = zip(*first, *later, strict=True)
    assert kinds == ("display_data", "update_display_data", "update_display_data")
    assert {*parents} == {cell}
    assert len({each["transient"]["display_id"] for each in contents}) == 1
    shown = contents[-1]["data"]
    assert shown["text/plain"] == f"3/4 rows, {SPELLED}"
    assert 'value="3" max="4"' in shown["text/html"] and "&lt;b&gt;[red]" in shown["text/html"]


@pytest.mark.slow
def test_a_map_in_a_notebook_shows_its_cost_in_its_own_cell(run_cell):
    run_cell(
        "import seawall, seawall.lab as lab\n"
        "endpoint = {'base_url': 'http://m/v1', 'price': {'input': 1000, 'output': 1000}}\n"
        "transport = lab.SimulatedTransport({'m': lab.Provider()})\n"
        "runtime = seawall.open_runtime_sync({'endpoints': {'m': endpoint}}, transport=transport)"
    )
    cell, outputs = run_cell("rows = runtime.map([{'q': 'one'}, {'q': 'two'}], '{q}')")
    assert {parent for _, parent, _ in outputs} == {cell}
    assert outputs[-1][2]["data"]["text/plain"].startswith("2/2 rows, $0.0")
