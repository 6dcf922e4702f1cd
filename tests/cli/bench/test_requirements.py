from pathlib import Path

import pytest

from seawall import ValidationError
from seawall.cli.bench import bench
from tests.cli.bench.days import CALM, CROWD, PRICED, TASKS, figures, run, write
from tests.cli.commands import SEAWALL, finish

FLAKY = """
duration = 20
providers.primary = { fail_share = 0.3, fail_status = 400 }
loads = [{ rate = 2 }]
"""
LIMITED = """
duration = 30
providers.primary = { slots = 4, round_trip = 0, first_token = 1, per_output_token = 0 }
loads = [{ burst = BURST, deadline = 5.5 }]
config.endpoints.primary.max_concurrency = 4
"""


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ("answered>=1", "answered>1"),
        (" answered >= 100% ", "answered<99.9%"),
        ("p99<=1.01", "p99<0.99s"),
        ("mean<1010ms", "mean<990ms"),
        ("cost<$0.0261", "cost<0.0259"),
        ("cost_per_answer<4.4e-3", "cost_per_answer<4.3e-3"),
        ("lost<=0", "lost>0"),
        ("calls_per_answer<=1", "calls_per_answer<1"),
        ("tokens>=10600", "tokens>10600"),
        ("finish_time<1.1", "finish_time<0.9"),
        ("background.offered<=2", "foreground.offered<=2"),
        ("class:background.cost<.0141", "class:background.cost<.0139"),
        ("tenant:acme.cost<0.013", "tenant:*.cost<0.013"),
        ("load:chat.offered>=4", "load:chat.offered>=5"),
        ("model:main.attained>=1", "model:m*.attainable<1"),
    ],
)
def test_a_requirement_sets_the_exit_status(capsys, holds, fails):
    write("seawall.toml", PRICED)
    status, printed = run(capsys, CALM, require=[holds])
    assert (status, printed.err) == (0, "") and f"holds  seawall: {holds.strip()}" in printed.out
    status, printed = run(capsys, CALM, require=[holds, fails])
    assert status == 1 and f"FAILS  seawall: {fails}" in printed.out
    assert printed.err.startswith(f"failed: day, seawall: {fails}: ")


def test_tasks_and_caches_can_be_required(capsys):
    holds = ["tasks>=2", "load:early.tasks_finished>=1", "wasted<=25%", "cached_share>=0.5"]
    fails = ["tasks_finished>0.5", "wasted<0.25", "load:early.cached_share>=60%"]
    status, printed = run(capsys, TASKS, require=holds + fails)
    assert status == 1
    assert [line.split(": ")[2:] for line in printed.err.splitlines()] == [
        [*each] for each in zip(fails, ["50%", "25%", "58.3%"], strict=True)
    ]


def test_answered_is_of_the_calls_offered_and_not_of_the_attainable(capsys):
    status, printed = run(capsys, CROWD, require=["answered>=0.5", "attained>=1"])
    assert (status, printed.err) == (1, "failed: day, seawall: answered>=0.5: 40%\n")


@pytest.mark.parametrize(
    ("requirement", "why"),
    [("cost<100", "an endpoint has no price"), ("recovery_time<100", "no recovery was seen")],
)
def test_a_figure_that_is_missing_fails(capsys, requirement, why):
    status, printed = run(capsys, CALM, require=[requirement])
    assert status == 1 and why in printed.err


def test_only_the_configs_decide_and_not_the_baseline(capsys):
    write("seawall.toml", PRICED)
    scenario = "duration = 60\nproviders.primary.requests.rate = 5\nloads = [{ burst = 100 }]"
    status, printed = run(capsys, scenario, require=["answered>=1"])
    assert status == 0 and "FAILS  backoff" in printed.out


def test_the_worst_seed_decides(capsys):
    runs = [each["seawall"] for each in figures(capsys, FLAKY, seed=3, seeds=4)]
    shares = {each["seed"]: each["answered"] / each["offered"] for each in runs}
    least, second = sorted(shares.values())[:2]
    assert list(shares) == [3, 4, 5, 6] and least < second
    assert run(capsys, FLAKY, seed=3, seeds=4, require=[f"answered>={least - 1e-6}"])[0] == 0
    status, printed = run(capsys, FLAKY, seed=3, seeds=4, require=[f"answered>={second - 1e-6}"])
    assert status == 1 and f"with seed {min(shares, key=shares.get)}" in printed.err


def test_a_part_is_judged_in_the_scenarios_that_have_it(capsys):
    write("crowd.toml", CROWD), write("calm.toml", CALM)
    bench("crowd.toml", "calm.toml", require=["background.answered>=1"])
    assert capsys.readouterr().out.count("holds  seawall") == 1


@pytest.mark.parametrize(
    ("requirement", "named"),
    [
        ("answered", "in quotes for the shell"),
        ("answered=1", "in quotes for the shell"),
        ("answered>=nan", "a number"),
        ("anwsered>=1", "perhaps answered"),
        ("answered>=99", "a share, such as 0.99 or 99%"),
        ("p95<2%", "written as 2 or 2s or 2ms"),
        ("foreground.tokens<5", "only a whole run"),
        ("forground.p95<2", "there are background, foreground"),
        ("acme.p95<2", "tenant:NAME"),
        ("tenant:zed*.p95<2", "there are acme, bolt"),
    ],
)
def test_a_requirement_that_means_nothing_is_refused_before_any_run(capsys, requirement, named):
    with pytest.raises(ValidationError, match=named):
        run(capsys, CALM, require=[requirement])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("burst", [3, 20, 90])
def test_the_highest_load_is_found_from_above_and_below(capsys, burst):
    scenario = LIMITED.replace("BURST", str(burst))
    (results,) = figures(capsys, scenario, require=["answered>=1"], max_load=True)
    found = results["seawall"]["highest_load"]
    # Four slots, five times over.
    assert [round(burst * found[edge]) for edge in ("holds_at", "fails_at")] == [20, 21]
    assert found["failure"]["value"] == 20 / 21


def test_the_search_says_when_it_found_no_edge(capsys):
    status, printed = run(capsys, CALM, require=["answered>=1"], max_load=True)
    assert status == 0 and "64 times this one, about 384 calls. No more was tried" in printed.out
    status, printed = run(capsys, CALM, require=["p50<0.5"], max_load=True)
    assert status == 1 and "Highest load: none was found" in printed.out


def test_a_ci_job_gets_the_status_and_the_page(tmp_path):
    write("day.toml", CROWD), write("a.toml", PRICED), write("b.toml", PRICED)
    arguments = "--config a.toml --config b.toml --require p50<9 --require answered>=0.99 day.toml"
    status, _, errors = finish(tmp_path, *SEAWALL, "bench", *arguments.split(), "--html", "d.html")
    assert status == 1
    assert errors.splitlines() == [
        f"failed: day, {config}: answered>=0.99: 40%" for config in ("a.toml", "b.toml")
    ]
    assert (tmp_path / "d.html").read_text().count('class="fails"') == 3


def test_the_manuals_monday_needs_its_fallback(capsys):
    folder = Path(__file__).parents[3] / "examples/monday"
    configs = [folder / "alone.toml", folder / "fallback.toml"]
    with pytest.raises(SystemExit):
        bench(str(folder / "monday.toml"), config=configs, require=["answered>=0.99"])
    (failure,) = (line for line in capsys.readouterr().err.splitlines() if "failed" in line)
    assert failure.startswith("failed: monday, alone.toml")
