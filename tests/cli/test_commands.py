import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import anyio
import httpx
import pytest

from seawall.lab import Answer, Fail, Hang, Provider, Reset
from tests.cli.commands import SEAWALL, finish, seawall, serving, start, write_config

FALLBACK = {"fallbacks": {"smart": ["local"]}, "num_retries": 0}
NOISY = "[bold]x[/nope] \x1b[2J\x9b1m\x07"


@contextmanager
def configured(folder, smart, local=None):
    with serving(smart, local or Provider()) as urls:
        write_config(folder, dict(zip(("smart", "local"), urls, strict=True)), fallback=FALLBACK)
        yield


@pytest.mark.parametrize(("flag", "shown"), [("--help", "simulate"), ("--version", "0.")])
def test_help_and_version_import_no_runtime(tmp_path, flag, shown):
    status, out, imports = finish(tmp_path, sys.executable, "-Ximporttime", "-m", "seawall", flag)
    assert status == 0 and shown in out and "cyclopts" in imports
    assert not re.search(r"\| +(httpx|trio|anyio|seawall\.actors)\b", imports)


def test_ask_streams_a_piped_prompt_with_its_options(tmp_path):
    provider = Provider(Answer(["Rain ", "på ", NOISY], finish_reason="length"))
    with configured(tmp_path, provider):
        options = ("--system", "Be brief.", "--max-tokens", "9")
        piped = "\ufeffblå\r\nsky".encode()
        status, out, err = seawall(tmp_path, "ask", "Sum", "up:", *options, piped=piped)
    assert (status, out) == (0, "Rain på [bold]x[/nope] \\x1b[2J\\x9b1m\\x07\n")
    assert err == "the answer ended early: length\n"
    body = provider.requests[0].body
    assert body["stream"] and body["max_tokens"] == 9
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "Sum up:\n\nblå\nsky"]


def test_ask_says_that_it_waits_for_a_pipe_that_stays_open(tmp_path):
    with (
        configured(tmp_path, Provider(Answer("Yes."))),
        start(tmp_path, *SEAWALL, "ask", "Rain?", stdin=subprocess.PIPE) as process,
    ):
        assert b"waiting for stdin" in process.stderr.readline()
        assert process.communicate() == (b"Yes.\n", b"")


def test_ask_tells_of_a_fallback_on_stderr(tmp_path):
    local = Provider(Answer("Yes."))
    with configured(tmp_path, Provider(Fail(503, NOISY)), local):
        status, out, err = seawall(tmp_path, "ask", "--no-stream", piped=b"Rain?")
    assert (status, out) == (0, "Yes.\n") and not local.requests[0].body.get("stream")
    assert "fallback local" in err and "smart: failure" in err and "\x1b" not in err


def test_ask_keeps_the_text_of_a_broken_stream_and_fails(tmp_path):
    with configured(tmp_path, Provider(Answer(["Half"], then=Fail(500, NOISY)))):
        status, out, err = seawall(tmp_path, "ask", "Hi")
    assert (status, out) == (1, "Half\n")
    assert err.startswith("error: ") and "\x1b" not in err and "Traceback" not in err


@pytest.mark.parametrize("command", [("ask", "Hi"), ("check",)])
@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_with_no_config_the_standard_variables_serve(tmp_path, command, dialect):
    provider = Provider(api_key="sk-test-key")
    with serving(provider) as [url]:
        variables = {
            f"{dialect.upper()}_BASE_URL": url,
            f"{dialect.upper()}_API_KEY": "sk-test-key",
        }
        status, _, err = seawall(tmp_path, *command, "--model", f"{dialect}/tiny", **variables)
    assert (status, err, provider.requests[0].body["model"]) == (0, "", "tiny")


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (("ask", "Hi"), b"", "no seawall.toml here"),
        (("ask", "Hi", "--config", "other.toml"), b"", "other.toml: cannot read"),
        (("ask",), b" \n", "no prompt"),
        (("ask",), "Hi".encode("utf-16"), "not UTF-8"),
        (("check", "--timeout", "0"), b"", "--timeout"),
        (("simulate", "--script", "503,oops"), b"", "'oops'"),
        (("simulate", "--fail-share", "2"), b"", "fail_share"),
    ],
)
def test_bad_input_gets_one_clear_line(tmp_path, arguments, piped, cause):
    status, out, err = seawall(tmp_path, *arguments, piped=piped)
    assert (status, out, len(err.splitlines())) == (1, "", 1) and cause in err


def test_ctrl_c_ends_quietly(tmp_path):
    with (
        configured(tmp_path, Provider(Answer(["Go"], then=Hang()))),
        start(tmp_path, *SEAWALL, "ask", "Hi") as process,
    ):
        assert process.stdout.read(2) == b"Go"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


CTRL_C_IN_A_SCOPES_EXIT = """
import signal, sys
from seawall.cli import main

def interrupt(frame, event, argument):
    if event == "call" and frame.f_code.co_qualname == "CancelScope.__exit__":
        if frame.f_globals["__name__"].startswith("anyio."):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

sys.setprofile(interrupt)
main()
"""


@pytest.mark.parametrize("command", [("ask", "Hi"), ("check",), ("demo",), ("bench", "day.toml")])
def test_ctrl_c_ends_quietly_even_as_a_cancel_scope_ends(tmp_path, command):
    day = "duration = 5\nproviders.primary = {}\nloads = [{ rate = 2 }]"
    (tmp_path / "day.toml").write_text(day)
    with configured(tmp_path, Provider()):
        status, _, err = finish(tmp_path, sys.executable, "-c", CTRL_C_IN_A_SCOPES_EXIT, *command)
    assert status == 130 and "Traceback" not in err


def test_ctrl_c_ends_a_wait_for_stdin(tmp_path):
    with start(tmp_path, *SEAWALL, "ask", "Hi", stdin=subprocess.PIPE) as process:
        assert b"waiting for stdin" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


@pytest.mark.parametrize("command", [("ask", "Hi"), ("check",), ("demo",)])
def test_a_closed_pipe_ends_quietly(tmp_path, command):
    with configured(tmp_path, Provider()), start(tmp_path, *SEAWALL, *command) as process:
        process.stdout.close()
        assert process.wait() != 0 and process.stderr.read() == b""


def test_check_tries_each_endpoint_once_and_by_itself(tmp_path):
    steps = {"smart": Fail(503, NOISY), "local": Answer("OK"), "cut": Reset()}
    steps |= {"busy": Fail(429, retry_after=0.1), "[red]locked": Fail(401)}
    providers = [Provider(step) for step in steps.values()]
    with serving(*providers) as urls:
        write_config(tmp_path, dict(zip(steps, urls, strict=True)), fallback=FALLBACK)
        status, out, err = seawall(tmp_path, "check")
    *lines, summary = out.splitlines()
    assert (status, err, summary) == (1, "", "1 of 5 answered.")
    assert {line.split()[1]: line.split()[2].rstrip(":") for line in lines} == {
        "smart": "model_unavailable",
        "local": "local",
        "cut": "network",
        "busy": "rate_limit",
        "[red]locked": "invalid_auth",
    }
    assert "\x1b" not in out and "[bold]x[/nope]" in out
    assert [len(provider.requests) for provider in providers] == [1] * 5


def test_check_tries_all_at_once(tmp_path):
    async def when_both_have_come(request):
        while len(provider.requests) < 2:
            await anyio.sleep(0.01)
        return Answer("OK")

    provider = Provider(default=when_both_have_come)
    with configured(tmp_path, provider, provider):
        assert seawall(tmp_path, "check")[0] == 0


@pytest.mark.parametrize("command", [("ask", "Hi"), ("check",)])
def test_timeout_ends_a_hang(tmp_path, command):
    with configured(tmp_path, Provider(default=Hang()), Provider(default=Hang())):
        status, out, err = seawall(tmp_path, *command, "--timeout", "0.5")
    assert status == 1 and "did not end within its 0.5 s" in out + err


def test_simulate_plays_its_script_and_then_its_behaviour(tmp_path):
    (tmp_path / "slow.toml").write_bytes(b"\xef\xbb\xbffail_share = 0\r\nfail_status = 529\r\n")
    options = ("--port", "0", "--script", "429,500", "--fail-share", "1", "--api-key", "k")
    with start(tmp_path, *SEAWALL, "simulate", "slow.toml", *options) as process:
        try:
            url = process.stdout.readline().decode().strip()
            with httpx.Client(base_url=url, trust_env=False) as client:
                statuses = [
                    client.post("messages", json={"messages": []}, headers={"x-api-key": key})
                    for key in "xkkk"
                ]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and b"Traceback" not in process.stderr.read()
    assert [response.status_code for response in statuses] == [401, 429, 500, 529]


def test_demo_survives_its_outage(tmp_path):
    status, out, err = seawall(tmp_path, "demo")
    assert (status, err) == (0, "") and "\x1b" not in out
    assert re.search("circuit opens.*circuit closes.*paused.*480 of 480 calls", out, re.DOTALL)
    answered = re.findall(r"^ +(?:primary|backup) +closed +0 +0 +\S+ +(\d+)", out, re.MULTILINE)
    assert sum(map(int, answered)) == 480 and "0" not in answered
