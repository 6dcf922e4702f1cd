"""Reading a trace however it was saved, and replaying it faster or with more calls."""

from collections import Counter
from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest

from seawall import ValidationError
from seawall.lab import backoff_client, load_scenario, run_scenario

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.5000000,4000,10
2023-11-17 00:00:09.5000000,300,700
"""


def with_trace(folder, text):
    (folder / "calls.csv").write_bytes(text.encode())
    (folder / "day.toml").write_text(
        "duration = 60\n[providers]\nprimary = { like = 'openai', tpm = 90_000 }\n"
        "[[loads]]\ntrace = 'calls.csv'\nstart = 1\nspeed = 2\n"
    )
    return load_scenario(folder / "day.toml")


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "\ufeff" + TRACE.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
        "output_tokens,Time,note,prompt_tokens\n700,15,x,300\n10,5,y,4000",
    ],
)
def test_a_trace_gives_the_times_and_sizes(tmp_path, text):
    given = with_trace(tmp_path, text)
    assert [(call.at, call.prompt_tokens) for call in given.calls(0)] == [(1, 4000), (6, 300)]
    result = run_scenario(given)
    assert (result.answered, result.tokens) == (2, 5010)
    assert result.classes["foreground"].p99 == pytest.approx(0.22 + 7)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("ContextTokens", "Size", "prompt_tokens"),
        (",300,", ",-3,", "line 3: prompt_tokens"),
        ("2023-11-16", "2023-13-16", "line 2: time"),
        (",700", "", "line 3: output_tokens"),
        (TRACE, "", "time"),
    ],
)
def test_a_wrong_trace_is_refused_by_line(tmp_path, old, new, named):
    with pytest.raises(ValidationError, match=rf"calls\.csv.*{named}"):
        with_trace(tmp_path, TRACE.replace(old, new))


HEAD = "time,prompt_tokens,output_tokens"
CLASSES = "[config.retry_policy.request_classes.bulk]\npriority = 1\n"


@pytest.fixture
def replay(tmp_path):
    def replay(text, load="", top="", providers="smart = {}\ncheap = {}"):
        (tmp_path / "calls.csv").write_text(text, encoding="utf-8", newline="")
        (tmp_path / "day.toml").write_text(
            f"{top}\n[providers]\n{providers}\n[[loads]]\ntrace = 'calls.csv'\n{load}\n{CLASSES}"
        )
        return load_scenario(tmp_path / "day.toml")

    return replay


def at(times, name="time"):
    return f"{name};prompt_tokens;output_tokens\n" + "".join(f"{t};9;9\n" for t in times.split("|"))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ("2023-11-16 18:17:03,980|2023-11-16 18:17:04,032", [0, 0.052]),
        ("2023-11-16T18:17:03.5+01:00|2023-11-16T17:17:04Z", [0, 0.5]),
        ("11/16/2023 11:59:59 PM|11/17/2023 12:00:01 AM", [0, 2]),
        ("31/01/25 23:59:59|01/02/25 0:00:01", [0, 2]),
        ("01.02.2025 23:59:59|02.02.2025 00:00:01", [0, 2]),
        ("01/02/2025 10:00:00|01/02/2025 10:00:07", [0, 7]),  # either order gives the same
        ("18:17:03.5|18:17:05", [0, 1.5]),
        ("45246,7618516199|45246,7618522223", [0, 0.052]),
        ("1700158623.98|1700158624.03", [0, 0.05]),
        ("1700158623980|1700158624032", [0, 0.052]),
        ("1700158623980000000|1700158624032000000", [0, 0.052]),
        ("0,5|1,125|1.000,5", [0, 0.625, 1000]),
        ("0|0|1e-03|2", [0, 0, 0.001, 2]),
        # A clock's whole seconds are no burst.
        ("18:17:03|18:17:03|18:17:04", [0, 0.5, 1]),
        ("1700158623|1700158623|1700158624", [0, 0.5, 1]),
        ("45246.76185|45246.76185|45246.76186", [0, 0.432, 0.864]),
    ],
)
def test_times_are_read_as_they_were_meant(replay, times, expected):
    assert [call.at for call in replay(at(times)).calls(0)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "last"), [("Seconds", 1.5), ("days", 129_600), ("milliseconds", 0.0015)]
)
def test_a_columns_name_can_give_its_unit(replay, name, last):
    assert replay(at("45246.25|45247.75", name)).calls(0)[-1].at == last


@pytest.mark.parametrize(
    ("times", "said"),
    [
        ("17:04.0|17:05.1", r"line 2: time is '17:04\.0'.*lost.*yyyy-mm-dd hh:mm:ss"),
        ("11/16/2023 18:17|11/16/2023 18:18", "line 2.*'11/16/2023 18:17'.*seconds are lost"),
        ("2023-11-16|2023-11-17", "line 2.*lost"),
        ("18:17:00|18:17:00|18:18:00|18:18:00", "seconds are lost"),
        ("45246.76|45246.76|45246.77", "seconds are lost"),
        ("45246.25|45247.75", "`days` or `seconds`"),
        ("1.70016E+12|1.70016E+12", "last digits are lost"),
        ("01/02/2025 10:00:00|02/02/2025 10:00:00", "line 3.*day or the month"),
        ("23:59:59|00:00:01", "line 3.*another day"),
        ("2023-11-16 18:17:03|2023-11-16 18:17:04Z", "line 3.*zone"),
        ("1.500|2.250", "line 2.*decimals or for thousands"),
        ("5|2023-11-16 18:17:03", "line 3: time"),
        ("5|nan", "line 3: time"),
        ("0|1700158623", "lasts.*duration"),
    ],
)
def test_times_that_are_ambiguous_or_cut_short_are_refused(replay, times, said):
    with pytest.raises(ValidationError, match=said):
        replay(at(times))


@pytest.mark.parametrize(
    "text",
    [
        f'{HEAD}\n0,"4,808",10\n1,"1,000",20\n2,7,30',
        f"{HEAD}\n0,4808.0,10.0\n1,1000.0,20.0\n2,7.0,30.0\n",
        "sep=;\r\nTime;Prompt tokens;Output tokens\r\n0;4.808;10\r\n\r\n1;1.000;20\r\n2;7;30\r\n",
        "time\tinput_tokens\toutput_tokens\r0\t4\u202f808,00\t10\r1\t1\xa0000,00\t20\r2\t7,00\t30",
        f'Monday,,\n,,\n"time", "prompt_tokens", output_tokens\n0, 4808 ,10\n1,1000,20\n'
        f"{HEAD}\n2,7,30",
    ],
)
def test_counts_and_layouts_read_as_a_clean_file(replay, text):
    sizes = [(call.prompt_tokens, call.output_tokens) for call in replay(text).calls(0)]
    assert sizes == [(4808, 10), (1000, 20), (7, 30)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"{HEAD}\n0,4,808,10\n", "line 2 has more cells"),
        (f"{HEAD}\n0,4.5,10\n", "line 2: prompt_tokens is '4.5'"),
        (f"{HEAD}\n0,,10\n", "line 2: prompt_tokens is ''"),
        (f'{HEAD},tenant\n0,4,10,"acme\n1,4,10,b\n', "line 2.*quotes"),
        (f"{HEAD},timestamp\n0,4,10,3\n", "'time' and 'timestamp'"),
        (f"{HEAD}\n", "no calls"),
        (f"{HEAD},prefix_keys\n0,4,9,a:50\n1,4,9,a:50/b\n", "line 3: prefix_keys is 'a:50/b'"),
        (f"{HEAD},prefix_keys\n0,4,9,a:101\n", "line 2: prefix_keys.*percentages"),
        (f"{HEAD},session_key,answer_ms\n0,4,9,s,-1\n", "line 2: answer_ms"),
        (
            f"{HEAD},model\n0,4,9,smart\n\n1,4,9,smrt\n",
            "line 4 of .*calls.csv.*'smrt'.*cheap, smart",
        ),
        (f"{HEAD},class\n0,4,9,batch\n", "line 2 of .*'batch'.*background, bulk, foreground"),
    ],
)
def test_a_row_that_cannot_be_trusted_is_refused(replay, text, said):
    with pytest.raises(ValidationError, match=said):
        replay(text)


def test_rows_name_their_class_tenant_and_model_or_leave_them_to_the_load(replay):
    rows = "0,9,9,bulk,acme,cheap,70\n1,9,9,,,,\n2,9,9,bulk,,cheap,\n"
    given = replay(f"{HEAD},class,tenant,model,max_tokens\n{rows}", "tenant = 'us'\nmax_tokens = 5")
    calls = given.calls(0)
    assert [(c.load.request_class, c.tenant, c.load.model, c.params) for c in calls] == [
        ("bulk", "acme", "cheap", {"max_tokens": 70}),
        ("foreground", "us", "smart", {"max_tokens": 5}),
        ("bulk", "us", "cheap", {"max_tokens": 5}),
    ]
    result = run_scenario(given)
    assert {name: each.calls for name, each in result.endpoints.items()} == {"smart": 1, "cheap": 2}
    assert {name: each.answered for name, each in result.classes.items()} == {
        "bulk": 2,
        "foreground": 1,
    }


def test_an_unknown_length_is_taken_from_calls_like_it(replay):
    rows = "0,9,400,smart\n1,9,20,cheap\n2,9,,smart\n3,9,,cheap\n"
    calls = replay(f"{HEAD},model\n{rows}").calls(0)
    assert [call.output_tokens for call in calls] == [400, 20, 400, 20]
    assert run_scenario(replay(f"{HEAD}\n0,100,\n")).tokens == 100 + 30  # the provider's own


def test_a_scenario_runs_to_its_traces_end_and_answers_the_last_calls(replay):
    text = f"{HEAD}\n0,9,9\n40,9,9\n99.9,9,5000\n"
    whole, cut = replay(text), replay(text, top="duration = 41")
    assert type(whole.duration) is float and 99.9 < whole.duration <= 101
    assert [(r.offered, r.answered) for r in map(run_scenario, (whole, cut))] == [(3, 3), (2, 2)]
    assert run_scenario(replay(text, top="drain = 5")).failures == {"UNFINISHED": 1}


LINKED = f"{HEAD},answer_ms,session_key,prefix_keys,tenant\n"
SERVER = "a.like = 'vllm'"


def tasks_of(given):
    """The sizes of each task's prompts."""
    tasks = {}
    for call in given.calls(0):
        tasks.setdefault(call.arrival, []).append(call.prompt_tokens)
    return list(tasks.values())


@pytest.mark.parametrize(
    ("rows", "tasks"),
    [
        ("0,100,9,500,,a:100|1,200,9,500,,a:50/b:100|2,400,9,,,b:50/c:100", [[100, 200, 400]]),
        ("1,200,9,500,s,|0,100,9,500,s,|2,400,9,500,t,", [[100, 200], [400]]),
        ("0,100,9,500,,a:100|1,200,9,,,a:50/b:100|2,400,9,,,a:25/c:100", [[100, 200], [400]]),
        ("0,100,9,500,,a:50/b:100|1,200,9,500,,a:25/c:100", [[100], [200]]),  # one document
        ("0,100,9,500,,a:100|1,100,9,500,,a:100", [[100], [100]]),  # asked again
        ("0,100,9,,s,|1,200,9,500,s,", [[100], [200]]),  # after no answer
        ("0,100,9,2000,s,|1,200,9,500,s,", [[100], [200]]),  # before the answer
        ("0,100,9,500,s,|400,200,9,500,s,", [[100], [200]]),
        ("0,100,9,500,s,,acme|1,200,9,500,s,,bolt", [[100], [200]]),
    ],
)
def test_which_rows_are_turns_of_one_task(replay, rows, tasks):
    assert tasks_of(replay(LINKED + rows.replace("|", "\n"))) == tasks


def test_a_turn_waits_for_the_replayed_answer_and_a_lost_one_ends_its_task(replay):
    text = LINKED + "0,9,9,100,s,\n4.1,9,9,100,s,\n4.2,9,9,100,s,\n"
    arrivals = []

    @asynccontextmanager
    async def slow(stage):
        async def send(call):
            arrivals.append(call.at)
            await anyio.sleep(30)

        yield send

    assert run_scenario(replay(text, "speed = 2"), client=slow).tasks_finished == 1
    assert arrivals == pytest.approx([0, 30 + 2, 62])
    lost = run_scenario(replay(text, "deadline = 5"), client=slow)
    assert lost.failures == {"LATE": 1, "NOT_REACHED": 2}
    assert [call.session for call in replay(text, "hints = false").calls(0)] == [None] * 3


# A document of 2,000 tokens, a question on it and two ways to go on from that, and a stranger.
FAMILY = """0,4000,5,500,,d:50/a:100
10,2500,6,500,,d:80/b:100
20,5000,7,500,,d:40/b:50/c:100
30,3125,8,500,,b:80/e:100
40,1000,9,500,,f:100
"""


@pytest.mark.parametrize("scale", [1, 3])
def test_prompts_repeat_what_the_recorded_ones_did_in_each_copy(replay, scale):
    given = replay(LINKED + FAMILY, f"scale = {scale}", providers=SERVER)
    result = run_scenario(given, client=backoff_client)
    prompts = 4000 + 2500 + 5000 + 3125 + 1000
    assert (result.tasks, result.tokens) == (4 * scale, (prompts + 35) * scale)
    assert result.cached_share == pytest.approx((2000 + 2500 + 2500) / prompts, abs=0.002)


def test_a_sample_keeps_tasks_whole(replay):
    rows = "".join(f"{n + turn / 4},9,9,10,s{n},\n" for n in range(200) for turn in range(3))
    tasks = tasks_of(replay(LINKED + rows, "scale = 0.3"))
    assert 40 < len(tasks) < 80 and set(map(len, tasks)) == {3}


def test_what_is_attainable_counts_on_the_caches(replay):
    rows = "".join(f"{n},10000,9,500,,d:99/q{n}:100\n" for n in range(30))
    limited = "a = { like = 'anthropic', input_tpm = 20_000 }"
    assert run_scenario(replay(LINKED + rows, "deadline = 1", providers=limited)).attainable == 30


def test_keys_in_any_order_and_of_any_size_replay_at_their_rows_sizes(replay):
    random, rows = Random(0), ""
    for n in range(300):
        keys = (f"k{random.randrange(40 + n)}:{random.randrange(101)}" for _ in range(4))
        rows += f"{n},{random.choice([8, 11, 19, 30, 300, 900])},5,10,,{'/'.join(keys)}\n"
    given = replay(LINKED + rows, providers=SERVER)
    result = run_scenario(given, client=backoff_client)
    assert result.answered == 300 and result.cached_share > 0
    assert result.tokens == sum(call.prompt_tokens + 5 for call in given.calls(0))


def test_a_trace_is_read_once(replay, tmp_path):
    given = replay(f"{HEAD}\n0,9,9\n1,9,9\n")
    (tmp_path / "calls.csv").unlink()
    assert run_scenario(given.scaled(2)).answered == 4


@pytest.mark.parametrize("scale", [0.3, 1, 2.5, 10])
def test_scaling_keeps_the_bursts_and_the_lulls(replay, scale):
    rows = "".join(f"{60 * burst + n / 100},9,9\n" for burst in range(5) for n in range(400))
    given = replay(f"{HEAD}\n{rows}", f"scale = {scale}")
    times = [call.at for call in given.calls(1)]
    assert len(set(times)) == len(times) and all(time % 60 < 5 for time in times)
    assert list(Counter(time // 60 for time in times).values()) == pytest.approx(
        [400 * scale] * 5, abs=30
    )
    assert given.calls(1) == given.calls(1)
    assert (times == [call.at for call in given.calls(2)]) == (scale == 1)
    with pytest.raises(ValidationError, match="limit"):
        given.scaled(1001 / scale)


@pytest.mark.parametrize(
    "provider",
    [
        "{ like = 'anthropic', input_tpm = 300_000, output_tpm = 20_000 }",
        "{ like = 'vllm', slots = 16 }",
    ],
)
def test_the_ideal_client_is_not_beaten_on_rows_of_every_size(replay, provider):
    random = Random(1)
    rows = "".join(
        f"{n / 4},{int(10 ** random.uniform(1, 4.5))},{int(10 ** random.uniform(0, 3.3))},"
        f"{random.choice(['bulk', ''])},t{n % 50}\n"
        for n in range(600)
    )
    given = replay(f"{HEAD},class,tenant\n{rows}", "deadline = 30", providers=f"a = {provider}")
    result = run_scenario(given, client=backoff_client)
    assert 0.9 * result.answered <= result.attainable <= result.offered
