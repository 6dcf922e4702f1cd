import re
from pathlib import Path

import pytest

from seawall.cli.bench import progress
from seawall.providers.apis.registry import APIS
from tests.cli.bench.days import CALM, CROWD, PRICED, TASKS, figures, run, write

OUTAGE = """
duration = 20
providers.primary.phases = [{ start = 0, set = { fail_share = 1 } }]
loads = [{ rate = 1, deadline = 5 }, { rate = 1, deadline = 5, request_class = "background" }]
"""
WITH_FALLBACK = f"""{PRICED}
[endpoints.spare]
base_url = "http://b.invalid"
price = {{ input = 1, output = 1 }}
[fallback.fallbacks]
main = ["spare"]
"""


def words(text):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", text, flags=re.S).split())


def test_it_leads_with_the_share_of_all_calls_and_then_explains(capsys):
    out = words(run(capsys, CROWD, html=Path("day.html"))[1].out)
    page = words(Path("day.html").read_text())
    assert "seawall 40% 2.00 s 4.00 s 4.00 s - 6 40%" in out
    assert "seawall 40% answered in time p50 2.00 s p95 4.00 s" in page
    for shown in out, page:
        assert re.search(r"\d+(\.\d)?%", shown)[0] == "40%"
        assert "Lost 6: 6 timed out. It answered 100% of what was attainable." in shown


def test_tasks_and_caches_are_shown_on_a_day_that_has_them(capsys):
    out = words(run(capsys, TASKS, html=Path("day.html"))[1].out)
    page = words(Path("day.html").read_text())
    assert "Tasks 50% p50 1.00 s" in page and "Cost - Cached 50%" in page
    for shown in out, page:
        assert "6 calls in 20 s. They make up 2 tasks." in shown
        assert "Answered Tasks p50 p95 p99 Cost Cached Lost" in shown
        assert "load:early seawall 100% 100% 1.00 s 1.00 s 1.00 s - 58.3% 0" in shown
        assert "25% of its answers went to tasks that did not finish." in shown
    for result in figures(capsys, TASKS)[0].values():
        counts = [result[name] for name in ("tasks", "tasks_finished", "wasted", "cached_share")]
        assert counts == [2, 1, 1, 0.5]
    assert not re.search("[Tt]asks|Cached", run(capsys, CROWD)[1].out)


def test_cost_is_put_down_to_each_class_and_tenant(capsys):
    write("seawall.toml", PRICED)
    for result in figures(capsys, CALM)[0].values():
        parts = result, result["classes"]["background"], result["tenants"]["acme"]
        assert [part["cost"] for part in parts] == pytest.approx([0.026, 0.014, 0.012])


def test_work_that_nobody_waited_for_costs_too(capsys):
    write("seawall.toml", PRICED)
    scenario = CALM.replace("burst = 4", "burst = 4\ndeadline = 0.5")
    chat = figures(capsys, scenario)[0]["backoff"]["loads"]["chat"]
    assert (chat["answered"], chat["cost"]) == (0, pytest.approx(0.008))  # the prompts were read


def test_cost_is_unknown_once_an_endpoint_without_a_price_has_worked(capsys):
    write("seawall.toml", WITH_FALLBACK.replace("price = { input = 1, output = 1 }", ""))
    assert figures(capsys, CALM)[0]["seawall"]["cost"] == pytest.approx(0.026)
    assert figures(capsys, OUTAGE)[0]["seawall"]["cost"] is None


def test_two_configs_meet_the_same_arrivals(capsys):
    configs = [write("alone.toml", PRICED), write("spare.toml", WITH_FALLBACK)]
    (results,) = figures(capsys, OUTAGE, config=configs)
    alone, spare, backoff = (results[name] for name in ("alone.toml", "spare.toml", "backoff"))
    assert alone["timeline"]["offered"][:40] == spare["timeline"]["offered"][:40]
    assert spare["answered"] == spare["offered"] == alone["offered"] > 20
    assert alone["answered"] == backoff["answered"] == 0
    assert backoff["failures"] == {"MODEL_ERROR": backoff["offered"]}


def test_configs_of_one_name_are_told_apart(capsys):
    configs = [write(f"{folder}/seawall.toml", PRICED) for folder in ("old", "new")]
    labels = list(figures(capsys, CALM, config=configs)[0])
    assert labels == ["old/seawall.toml", "new/seawall.toml", "backoff"]


def test_every_class_and_endpoint_is_charted(capsys):
    configs = [write("alone.toml", PRICED), write("spare.toml", WITH_FALLBACK)]
    run(capsys, OUTAGE, config=configs, html=Path("day.html"), svg=Path("day.svg"))
    for shown in map(words, (Path("day.html").read_text(), Path("day.svg").read_text())):
        for name in "foreground", "background":
            assert f"{name}: answers in time" in shown and f"{name}: p95" in shown
        for name in "main", "spare":
            assert f"{name}: calls sent" in shown and f"{name}: calls held by spare.toml" in shown
        assert "circuit open" in shown


def test_seeds_show_their_mean_and_range(capsys):
    lost = [each["seawall"]["offered"] for each in figures(capsys, OUTAGE, seeds=2)]
    out = words(run(capsys, OUTAGE, seeds=2)[1].out)
    assert f"seawall 0% - - - $0.00 {sum(lost) / 2:.0f} 0% - range {min(lost)}-{max(lost)} " in out


def test_of_many_tenants_the_worst_served_is_shown(capsys):
    many = CALM.replace('tenant = "acme"', 'tenant = "acme"\ntenants = 50').replace(
        "= 4\n", "= 40\n"
    )
    out = words(run(capsys, many + "deadline = 0.5")[1].out)
    assert "the worst-served tenant seawall 0% " in out and "acme" not in out


def test_a_scenario_in_which_nothing_arrives_still_has_a_report(capsys):
    scenario = "duration = 1\nproviders.primary = {}\nloads = [{ rate = 0.0001 }]"
    status, printed = run(capsys, scenario, html=Path("day.html"), require=["answered>=1"])
    assert status == 1 and "there were no calls" in printed.err
    assert "0 calls in 1 s" in Path("day.html").read_text()


def test_progress_goes_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_EVERY", 0)
    lines = run(capsys, OUTAGE, json=True)[1].err.splitlines()
    shares = [int(line.split()[-1][:-1]) for line in lines]
    assert shares == sorted(shares) and shares[0] == 0 and shares[-1] > 75
    assert lines[0] == "day: 0%"


def test_on_a_terminal_progress_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_EVERY", 0)
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    printed = run(capsys, 'name = "[red]day"' + CROWD)[1]
    assert "[red]day" in printed.err and "━" in printed.err
    assert "\x1b" not in printed.out


@pytest.mark.parametrize("dialect", APIS)
@pytest.mark.parametrize("load", ["", "stream = true", "turns = 2"])
def test_every_client_speaks_every_api(capsys, dialect, load):
    write("seawall.toml", f'{PRICED}dialect = "{dialect}"')
    scenario = CALM.replace("burst = 4", f"burst = 4\nmax_tokens = 50\n{load}")
    for result in figures(capsys, scenario)[0].values():
        assert result["answered"] == result["offered"] >= 6
        assert result["classes"]["background"]["cost"] == pytest.approx(0.014)


def test_a_timeout_in_the_config_binds_every_client(capsys):
    write("seawall.toml", f"{PRICED}[retry_policy.request_classes.foreground]\ntimeout = 4.5")
    for result in figures(capsys, CROWD.replace("deadline = 4.5", ""))[0].values():
        assert (result["answered"], result["attainable"]) == (4, 4)


def test_no_client_keeps_a_traces_calls_waiting_for_hours(capsys):
    write("day.csv", "time,prompt_tokens,output_tokens\n0,9,9\n9000.5,9,9\n")
    scenario = """
    providers.primary.phases = [{ start = 0, end = 5000, set = { hang_share = 1 } }]
    loads = [{ trace = "day.csv" }]
    """
    for result in figures(capsys, scenario)[0].values():
        assert (result["answered"], result["attainable"]) == (1, 1)


def test_calls_that_the_end_cut_off_are_not_blamed_on_the_client(capsys):
    out = words(run(capsys, CROWD.replace("deadline = 4.5", "start = 5.5"))[1].out)
    assert out.count("Lost 6: 6 still open when the scenario ended") == 2


def test_beating_the_ideal_client_is_not_put_as_a_share(capsys):
    scenario = """
    duration = 10
    providers.primary = { output_tokens = 1, tokens = { rate = 100, burst = 1000 } }
    loads = [
        { burst = 3, prompt_tokens = 600, deadline = 9 },
        { burst = 10, prompt_tokens = 30, deadline = 1, start = 0.1, request_class = "background" },
    ]
    """
    backoff = figures(capsys, scenario)[0]["backoff"]
    assert backoff["offered"] > backoff["answered"] > backoff["attainable"]
    said = words(run(capsys, scenario)[1].out).partition("backoff: Lost")[2]
    assert "more than the ideal client" in said and "of what was attainable" not in said


def test_a_cost_that_is_unknown_for_one_seed_has_no_mean(capsys):
    write("seawall.toml", WITH_FALLBACK.replace("price = { input = 1, output = 1 }", ""))
    scenario = "duration = 30\nproviders.primary.fail_share = 0.8\nloads = [{ burst = 1 }]"
    costs = [each["backoff"]["cost"] for each in figures(capsys, scenario, seeds=8)]
    assert None in costs and any(costs)
    out = run(capsys, scenario, seeds=8)[1].out
    assert "$" not in re.search(r"^  backoff .*", out, re.M)[0] and "Cost needs a price" in out


def test_nothing_recovers_from_a_fault_that_no_call_met(capsys):
    write("seawall.toml", WITH_FALLBACK)
    fault = "[providers.spare]\nphases = [{ start = 1, end = 2, set = { fail_share = 1 } }]"
    out = words(run(capsys, CALM + fault)[1].out)
    assert "Calls sent into the fault: 0." in out and "recover" not in out


@pytest.mark.parametrize(
    ("bound", "said"),
    [("p95<=1.001", "1.00 s (1.004)"), ("p95<=1.004", "1.00 s"), ("p95<2", "1.00 s")],
)
def test_a_verdict_has_the_digits_that_decide_it(capsys, bound, said):
    scenario = CALM.replace("first_token = 1", "first_token = 1.004")
    assert figures(capsys, scenario, require=[bound])[0]["seawall"]["verdicts"][0]["said"] == said
