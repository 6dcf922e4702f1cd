from seawall_machines.jobs.matching import Ask, Matcher, difference
from seawall_machines.jobs.timeline import Timeline


def step(cents, **fields):
    return Ask("step charge", (("argument 1", str(cents)),), **fields)


def call(subject, wording="w", **fields):
    return Ask("generate", subject=subject, wording=wording, **fields)


def test_like_records_go_in_order_and_each_goes_once():
    matcher = Matcher({"0": step(7), "1": step(8), "2": step(7)})
    assert [matcher.claim(step(7)) for _ in range(3)] == ["0", "2", None]
    assert [*matcher.left] == ["1"]


def test_a_key_or_the_step_before_tells_like_steps_apart():
    matcher = Matcher({"0": step(7, key="a"), "1": step(7, after="x"), "2": step(7, after="y")})
    assert matcher.claim(step(7)) is None
    assert matcher.claim(step(7, after="y")) == "2"
    assert matcher.claim_moved(step(7), {"0"}) is None
    assert matcher.claim_moved(step(7), {"0", "1"}) == "1"


def test_an_edit_takes_only_a_record_that_is_due_and_that_nothing_else_fits():
    records = {"0": call("a"), "1": call("b"), "2": step(7)}
    assert Matcher(records).claim_edited({"x": call("a!")}, {"0"}) == {"x": "0"}
    assert Matcher(records).claim_edited({"x": call("a!")}, {"0", "1"}) == {}
    assert Matcher(records).claim_edited({"x": call("a!"), "y": call("b!")}, {"0"}) == {}
    assert Matcher(records).claim_edited({"x": call("b")}, {"0"}) == {}
    assert Matcher(records).claim_edited({"x": step(8)}, {"2"}) == {}
    asks = {"x": call("b", "new"), "y": call("a", "new")}
    assert Matcher(records).claim_edited(asks, {"0", "1"}) == {"x": "1", "y": "0"}


def test_an_edit_is_found_out_if_the_old_call_comes_after_all():
    matcher = Matcher({"0": call("a")})
    matcher.claim_edited({"x": call("new")}, {"0"})
    assert (matcher.mistaken(call("a")), matcher.mistaken(call("b"))) == ("0", None)


def test_a_difference_names_the_nearest_step_and_what_differs():
    assert difference(step(7), []) == "does not reach it"
    assert difference(step(7), [call("a")]) == "asks for 'generate'"
    assert (
        difference(step(7), [call("a"), step(8)]) == "asks for it with a change in its argument 1"
    )
    assert "the key 'b', and not 'a'" in difference(step(7, key="a"), [step(7, key="b")])


def test_an_outcome_waits_for_the_steps_that_began_before_it():
    timeline = Timeline(
        [((1, 0), ("outcome", "a")), ((0, 1), ("begin", "a")), ((0, 2), ("begin", "b"))]
    )
    assert timeline.due_to_begin() == {"a", "b"}
    timeline.passed(("begin", "a"))
    assert (timeline.next, timeline.due_to_begin()) == (("begin", "b"), {"b"})
    timeline.passed(("begin", "b"))
    assert timeline.next == ("outcome", "a") and timeline.is_replaying
    timeline.passed(("outcome", "a"), (1, 0))
    assert not timeline.is_replaying and timeline.now() == (1, 3)


def test_a_new_outcome_comes_after_what_began_before_its_turn():
    timeline = Timeline([])
    first, second = timeline.queue("a"), timeline.queue("b")
    before = timeline.now()
    timeline.passed(("outcome", "a"), first)
    assert before < first < timeline.now() < second and timeline.next == ("outcome", "b")
