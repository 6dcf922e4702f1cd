"""When work must leave a cheaper tier, and how much a batch API is sent."""

from math import inf

import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from seawall_machines.jobs.submission import MOVES, BatchQueue, Phase, Submission
from seawall_machines.jobs.tiers import CANCELLING, Availability, Backlog, Pace, Tier, Timing

HOUR = 3600
BATCH = Submission(
    **dict.fromkeys(("endpoint", "account", "upstream_model", "dialect"), ""),
    **dict.fromkeys(("rows", "output", "share", "deadline", "within"), 1),
    tokens=1000,
)


def timing(left, backlog, has_flex=False):
    return Timing(left, 12 * HOUR, backlog, has_flex)


@given(
    st.integers(1, 10**6), st.floats(0, HOUR), st.floats(0, 1e6), st.floats(0, 1e3), st.booleans()
)
def test_work_only_moves_up_as_time_passes_and_leaves_calls_time(rows, least, most, pace, flex):
    backlog = Backlog(rows, least, most, pace)
    tiers = [timing(left, backlog, flex).tier(True) for left in range(12 * HOUR, -HOUR, -600)]
    assert tiers == sorted(tiers, key=[*Tier].index)
    assert (tiers[0], tiers[-1]) == (Tier.BATCH, Tier.STANDARD)
    assert timing(least + CANCELLING, backlog, flex).batch_time < 0


def test_a_pace_that_has_been_seen_gives_a_batch_longer():
    unseen, seen = (timing(12 * HOUR, Backlog(100_000, pace=pace)) for pace in (0, 50))
    assert 5 * HOUR < unseen.batch_time < 6 * HOUR and seen.batch_time > 10 * HOUR


def test_a_batch_is_kept_where_calls_have_no_hope():
    assert timing(5 * HOUR, Backlog(10**6, least=30 * HOUR)).batch_time == inf
    assert timing(5 * HOUR, Backlog(10**6, least=30 * HOUR, has_left=True)).batch_time < 0
    assert timing(-13 * HOUR, Backlog(10**6, least=30 * HOUR)).batch_time < 0
    assert timing(-HOUR, Backlog(10, least=60)).batch_time < 0


def test_a_burst_is_not_taken_for_a_pace():
    pace = Pace()
    for _ in range(1000):
        pace.answered(0, 1)
    assert pace.best == 0
    pace.answered(0, 500)
    assert pace.best == pytest.approx(2, rel=0.01)


def test_failures_of_what_was_sent_together_pause_a_tier_once():
    tier = Availability()
    for now in (0, 0, 0.5):
        tier.failed(now)
    assert tier.paused_until == 1
    tier.failed(1)
    assert tier.paused_until == 3
    tier.worked()
    assert tier.paused_until < 0


def test_a_full_queue_shrinks_batches_and_they_grow_back_to_its_stated_limit():
    queue = BatchQueue()
    queue.was_full(BATCH, 2000, 0)
    assert (queue.room(HOUR, 0.5), queue.room(HOUR, 1)) == (0, 700)
    queue.packed("a", 600, True, 1)
    assert queue.room(HOUR, 2) == 0
    for _ in range(10):
        queue.ended("a", True)
    assert queue.room(HOUR, 3) == 1800


def test_a_batch_that_another_worker_saw_end_is_forgotten():
    queue = BatchQueue()
    queue.was_full(BATCH, inf, 0)
    queue.packed("a", 700, True, 1)
    assert (queue.room(HOUR, 100), queue.room(HOUR, 1000)) == (0, 700)


@pytest.mark.parametrize(
    ("left", "changes", "must"),
    [
        (200, {}, True),
        (HOUR, {}, False),
        (-1, {}, False),
        (200, {"recalled_at": 9900}, False),
        (200, {"lookalikes": ("theirs?",)}, False),
        (200, {"lookalikes": ("theirs?",), "has_failed": True}, True),
    ],
)
def test_rows_are_risked_twice_only_if_that_gets_them_in_on_time(left, changes, must):
    batch = replace(BATCH, **{"recalled_at": 1} | changes)
    assert batch.must_let_go(timing(left, Backlog(1)), HOUR, 10_000) == must


def test_only_a_batch_that_rows_wait_for_is_asked_after_more_often_as_time_runs_out():
    late = timing(0, Backlog(1))
    assert replace(BATCH, phase=Phase.OPEN).next_poll(late, HOUR, 0) == 1
    assert replace(BATCH, phase=Phase.SETTLED).next_poll(late, HOUR, 0) == HOUR / 2


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("event", ["create", "open", "settle"])
def test_a_submission_makes_only_the_listed_moves(phase, event):
    batch, ends = replace(BATCH, phase=phase), [new for *key, new in MOVES if key == [event, phase]]
    if ends:
        assert [batch.after(event).phase] == ends
    else:
        with pytest.raises(RuntimeError, match=event):
            batch.after(event)
