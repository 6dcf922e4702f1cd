"""`seawall keys`, as an operator runs it."""

import hashlib
import json
import os
import re

import pytest

from tests.cli.commands import seawall

CONFIG = """
[endpoints.a]
base_url = "http://127.0.0.1:9/v1"
api_key_env = "A_KEY_THAT_IS_NOT_SET"

[tenants.acme]
budget = { usd = 5 }

[tenants.globex]
key_env = "GLOBEX"
"""


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "seawall.toml").write_text(CONFIG)
    return lambda *arguments, **options: seawall(tmp_path, "keys", *arguments, **options)


def test_a_key_is_shown_once_and_then_only_hinted_at(keys, tmp_path):
    assert keys("list", "--json")[:2] == (0, "[]\n")
    status, key, said = keys("create", "acme", "--name", "ci", "--expires", "2999-03-01")
    assert status == 0 and re.fullmatch(r"sk-seawall-[0-9a-f]{48}\n", key)
    keys("create", "globex", "--name", "[red]é", "--expires", "90d")
    digest, table = hashlib.sha256(key.strip().encode()).hexdigest(), keys("list")[1]
    [row] = json.loads(keys("list", "acme", "--json")[1])
    assert (row["name"], row["state"], row["hint"]) == ("ci", "live", digest[:8])
    assert row["expires"] == "2999-03-01T00:00:00Z"
    assert "[red]é" in table and digest[:8] in table and digest[:9] not in table
    stored = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    assert key.strip() not in said + table + stored.decode(errors="replace")


@pytest.mark.slow
def test_a_key_is_revoked_by_its_name_or_by_itself(keys):
    leaked = [keys("create", "acme", "--name", name)[1] for name in "abcd"][2]
    assert "did you mean 'acme'" in keys("revoke", "acne", "a")[2]
    assert "no key named 'e'" in keys("revoke", "acme", "e")[2]
    assert keys("revoke", "--stdin", piped=b"sk-other")[0] == keys("revoke", "acme")[0] == 1
    status, _, said = keys("revoke", leaked.strip())
    assert status == 1 and "--stdin" in said and leaked.strip() not in said
    assert keys("revoke", "acme", "a")[:2] == keys("revoke", "acme", "--name", "b")[:2] == (0, "")
    assert "'c' of 'acme'" in keys("revoke", "--stdin", piped=leaked.encode())[2]
    assert keys("revoke", "acme", "a") == (0, "", "That key was already revoked.\n")
    states = [row["state"] for row in json.loads(keys("list", "--json")[1])]
    assert states == ["revoked"] * 3 + ["live"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["acne", "ci"], "did you mean 'acme'"),
        (["globex", "GLOBEX"], "key_env goes by"),
        (["acme", "a\x1b[2J"], "printable"),
        (["acme", "ci", "--expires", "90"], "such as 90d"),
        (["acme", "ci", "--expires", "2020-01-01"], "in the future"),
        (["acme", "ci", "--expires", "9" * 400 + "d"], "before the year"),
        (["acme", "ci", "--config", "typo.toml"], "no config at typo.toml"),
        (["acme", "ci", "--store", ":memory:"], "in memory"),
    ],
)
def test_a_key_that_would_not_work_is_not_made(keys, tmp_path, arguments, problem):
    status, key, said = keys("create", *arguments)
    assert (status, key, os.listdir(tmp_path)) == (1, "", ["seawall.toml"])
    assert problem in said and "\x1b" not in said


@pytest.mark.slow
def test_the_store_is_the_one_that_serve_would_use(keys, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def create(name, *arguments, **variables):
        return seawall(elsewhere, "keys", "create", "acme", name, *arguments, **variables)

    assert create("nowhere")[0] == 1 and not os.listdir(elsewhere)
    assert "could not check" not in create("beside", "--config", "../seawall.toml")[2]
    create("variable", "--config", "../seawall.toml", SEAWALL_STORE="../v.db")
    assert "could not check" in create("option", "--store", "../o.db", SEAWALL_STORE="../v.db")[2]
    for file, name in {"seawall.db": "beside", "v.db": "variable", "o.db": "option"}.items():
        rows = json.loads(keys("list", "--json", "--store", file)[1])
        assert [row["name"] for row in rows] == [name]
    assert "no store at" in keys("list", "--store", "typo.db")[2]


def test_a_url_in_the_wrong_place_does_not_show_its_password(tmp_path):
    status, _, said = seawall(tmp_path, "usage", "postgresql://me:sesame@127.0.0.1:9/db")
    assert status == 2 and "postgresql://...@127" in said and "sesame" not in said
