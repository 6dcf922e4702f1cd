"""Each phrase in the table has a sample, so that a slip in one cannot go unseen."""

import re
from pathlib import Path

from seawall import error_from_response
from seawall_machines.failures import wording
from seawall_machines.failures.wording import Rule, Words


def expanded(line):
    if not (choice := re.search(r"\{(.*?)\}", line)):
        return [line]
    before, after = line[: choice.start()], line[choice.end() :]
    return [each for word in choice[1].split(",") for each in expanded(before + word + after)]


def read_samples():
    for line in Path(__file__).with_name("phrases.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            status, *meaning = line.strip("[]").split()
        elif line and not line.startswith("#"):
            yield from ((int(status), meaning, text) for text in expanded(line))


SAMPLES = [*read_samples()]
RULES = {
    *wording.RULES,
    *wording.MENTIONS,
    *wording.IMPLIED,
    *(rule for rules in wording.LAST_RESORTS.values() for rule in rules),
    *(Rule(limit, pattern) for limit, pattern in wording.LIMITS.items()),
    Rule("rate_limit", wording.SHORT_ALLOWANCE),
    Rule("rate_limit", wording.THROTTLE),
}


def alternatives(pattern):
    depth, start = 0, 0
    for at, character in enumerate(pattern + "|"):
        depth += (character == "(") - (character == ")")
        if character == "|" and not depth:
            yield " ".join(pattern[start:at].split())
            start = at + 1


def groups(pattern):
    """What comes before each pair of brackets, what is in it, and what follows."""
    opened = []
    for at, character in enumerate(pattern):
        if character == "(":
            opened.append(at)
        elif character == ")":
            start = opened.pop()
            yield pattern[:start], pattern[start + 1 : at], pattern[at + 1 :]


def unsampled(rules):
    """A choice in brackets needs a sample that would not match without it."""
    needed, met = set(), set()
    samples = [(meaning, Words(text)) for _, meaning, text in SAMPLES]
    for rule in rules:
        own = [words for meaning, words in samples if rule.subtype in meaning]
        for phrase in alternatives(rule.pattern):
            matched = [words for words in own if words.has(phrase)]
            needed.add((rule.subtype, phrase))
            if matched:
                met.add((rule.subtype, phrase))
            for before, group, after in groups(phrase):
                for choice in (choices := [*alternatives(group)]) if "|" in group else ():
                    without = f"{before}({'|'.join(c for c in choices if c != choice)}){after}"
                    needed.add((group, choice))  # a list that rules share needs its samples once
                    if not all(words.has(without) for words in matched):
                        met.add((group, choice))
    return sorted(needed - met)


def test_each_sample_is_read_as_its_heading_says():
    misread = []
    for status, (subtype, *limit), text in SAMPLES:
        error = error_from_response(status, {"error": {"message": text}})
        if error.subtype != subtype or limit not in ([], [error.metadata.get("limit")]):
            misread.append((text, error.subtype))
    assert misread == []


def test_each_alternative_of_each_rule_has_a_sample():
    assert unsampled(RULES) == []


def test_a_damaged_phrase_is_found():
    damaged = Rule("quota_exhausted", "past due | not_paid | spend* (limit|ceiling)")
    assert unsampled([damaged]) == [("limit|ceiling", "ceiling"), ("quota_exhausted", "not_paid")]
