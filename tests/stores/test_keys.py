"""What every kind of store does with the gateway's keys, and how a gateway follows them."""

import hashlib
import logging
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

import seawall
from seawall.stores import open_store
from seawall.stores.keys import KeyFollower, KeyStore, StoredKey, digest_of
from tests.stores.support import empty, frozen, sql
from tests.support import outcome, together

HASH = "seawall:gateway:keys"


class Place:
    """A store, and what can befall it."""

    def __init__(self, url, redis=None):
        self.url, self.redis = url, redis

    async def create(self, *arguments):
        async with open_store(self.url).keys() as keys:
            return digest_of(await keys.create(*arguments))

    async def revoke(self, name):
        async with open_store(self.url).keys() as keys:
            return await keys.revoke(lambda key: key.name == name)

    async def read(self):
        async with open_store(self.url).keys() as keys:
            return await keys.read()

    def lose_all(self):
        if self.redis:
            empty(self.redis)
        elif "://" in self.url:
            sql(self.url, "DROP SCHEMA seawall CASCADE")
        else:
            for file in sorted(Path(self.url).parent.glob("s.db*"), reverse=True):
                file.unlink(missing_ok=True)

    def copy(self):
        """Gives a function that takes the store back to this moment, as a stale replica would."""
        if self.redis:
            self.redis.send(f"COPY {HASH} copy")
            return lambda: self.redis.send(f"RENAME copy {HASH}")
        sql(self.url, "CREATE TABLE seawall.copy AS SELECT * FROM seawall.keys")
        [(version,)] = sql(self.url, "SELECT version FROM seawall.keys_version")

        def go_back():
            sql(self.url, "DELETE FROM seawall.keys")
            sql(self.url, "INSERT INTO seawall.keys SELECT * FROM seawall.copy")
            sql(self.url, f"UPDATE seawall.keys_version SET version = '{version}'")

        return go_back

    def overwrite(self, digest, record):
        if self.redis:
            self.redis.send(f"HSET {HASH} {digest} '{record}'")
        else:
            sql(self.url, f"UPDATE seawall.keys SET record = '{record}' WHERE digest = '{digest}'")


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def place(request, tmp_path):
    if request.param == "redis":
        return Place((server := request.getfixturevalue("redis_server")).url, server)
    is_file = request.param == "sqlite"
    return Place(str(tmp_path / "s.db") if is_file else request.getfixturevalue("postgres_url"))


@pytest.fixture(params=["redis", "postgres"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@asynccontextmanager
async def following(url):
    """The follower, and each set that it has been told of."""
    told = []
    follower = KeyFollower(url, told.append)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follower.run)
        await follower.first_look()
        yield follower, told
        tasks.cancel_scope.cancel()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


def live(keys):
    return [key.name for key in keys if key.is_live(time.time())]


async def test_only_the_digest_is_kept_and_a_revoked_key_stays_listed(place):
    async with open_store(place.url).keys() as keys:
        assert await keys.read() == []
        first = await keys.create("acme", "ci")
        await keys.create('o\'b "é" :x %s\\', "ci", expires := time.time() + 1000)
        [revoked] = await keys.revoke(lambda key: key.tenant == "acme")
        assert await keys.revoke(lambda key: key.tenant == "acme") == []
    old, new = await place.read()
    assert old == revoked and old.revoked >= old.created
    assert old.digest == hashlib.sha256(first.encode()).hexdigest()
    assert (new.tenant, new.expires, new.revoked) == ('o\'b "é" :x %s\\', expires, None)


async def test_one_of_many_who_make_a_name_at_once_has_it(place):
    names = iter(["ci"] * 6 + ["a", "b", "c"])
    made = await together(9, lambda: place.create("acme", next(names)))
    assert sum(isinstance(each, seawall.ValidationError) for each in made) == 5
    assert sorted(live(await place.read())) == ["a", "b", "c", "ci"]


async def test_a_revoked_or_expired_keys_name_is_free(place):
    async with open_store(place.url).keys() as keys:
        await keys.restore([StoredKey("a" * 64, "acme", "ci", 1.0, expires=2.0)])
    await place.create("acme", "ci")
    await place.revoke("ci")
    await place.create("acme", "ci")
    assert [key.is_live(time.time()) for key in await place.read()] == [False, False, True]


@pytest.mark.parametrize(
    "arguments",
    [
        ("", "ci"),
        ("acme", "a\0b"),
        ("acme", "\udc80"),
        ("acme", "x" * 65),
        ("acme", "ci", 5.0),
        ("acme", "ci", float("nan")),
        ("acme", "ci", float("inf")),
    ],
)
async def test_a_bad_name_or_expiry_is_refused(tmp_path, arguments):
    with pytest.raises(seawall.ValidationError, match="must"):
        await Place(str(tmp_path / "s.db")).create(*arguments)
    assert not os.listdir(tmp_path)


async def test_a_follower_is_told_of_each_change_and_reads_nothing_between(place, monkeypatch):
    async with following(place.url) as (follower, told):
        await until(lambda: told)
        await place.create("acme", "ci")
        await until(lambda: live(told[-1]))
        await place.revoke("ci")
        await until(lambda: not live(told[-1]))
        await anyio.sleep(0.5)
        monkeypatch.delattr(KeyStore, "read")
        await anyio.sleep(0.5)
    assert ([len(each) for each in told], follower.failure) == ([0, 1, 1], None)


@pytest.mark.parametrize("name", ["s.db", ":memory:"])
async def test_no_file_is_no_keys_and_none_is_made(virtual_time, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    async with following(name) as (follower, told):
        await anyio.sleep(60)
    assert (told, follower.failure, os.listdir()) == ([[]], None, [])


async def test_all_that_a_store_loses_is_put_back(place):
    for name in ("old", "new"):
        await place.create("acme", name)
    await place.revoke("old")
    before = await place.read()
    async with following(place.url) as (_, told):
        await until(lambda: told)
        place.lose_all()
        async with following(place.url) as (_, newcomer):
            await until(lambda: newcomer and newcomer[-1])
    assert told == [before] and newcomer[-1] == before == await place.read()


async def test_a_stale_copy_brings_no_revoked_key_back(place, caplog):
    await place.create("acme", "old")
    go_back = place.copy()
    await place.revoke("old")
    await place.create("acme", "new")
    before = await place.read()
    async with following(place.url) as (_, told):
        await until(lambda: told)
        go_back()
        await until(lambda: "had lost 2" in caplog.text)
    assert told == [before] == [await place.read()]


@pytest.mark.parametrize(
    "record",
    [
        "",
        "[1",
        '{"digest":"DIGEST","tenant":"acme","name":"bad","created":1,"expires":null}',
        '{"digest":"DIGEST","tenant":"acme","name":"bad","created":1,"expires":"x","revoked":null}',
    ],
)
async def test_a_damaged_record_is_a_revoked_key_and_harms_no_other(place, record):
    digest = await place.create("acme", "bad")
    await place.create("acme", "good")
    place.overwrite(digest, record.replace("DIGEST", digest))
    async with following(place.url) as (_, told):
        await until(lambda: told)
        await place.create("acme", "later")
        await until(lambda: len(told) == 2)
    assert (live(told[-1]), told[-1][0].digest) == (["good", "later"], digest)


async def test_a_follower_does_not_mend_a_damaged_revocation_into_a_live_key(place):
    digest = await place.create("acme", "bad")
    async with following(place.url) as (_, told):
        await until(lambda: told)
        place.overwrite(digest, "?")
        await place.create("acme", "good")
        await until(lambda: len(told) == 2)
    assert live(told[-1]) == live(await place.read()) == ["good"]


@pytest.mark.parametrize("value", ["CAST(x'ff' AS TEXT)", "x'00'", "7"])
async def test_a_file_may_hold_any_value_in_a_record(tmp_path, value):
    place = Place(str(tmp_path / "s.db"))
    await place.create("acme", "good")
    sql(place.url, f"INSERT INTO keys VALUES ({value}, {value}), (NULL, {value})")
    assert live(await place.read()) == ["good"]


async def test_a_file_that_is_restored_from_before_any_key_gets_them_back(tmp_path, caplog):
    place = Place(str(tmp_path / "s.db"))
    await place.create("acme", "ci")
    async with following(place.url) as (_, told):
        await until(lambda: told)
        sql(place.url, "DROP TABLE keys")
        await until(lambda: "had lost 1" in caplog.text)
    assert told == [await place.read()]


async def test_a_file_that_is_no_store_is_a_failure_and_not_an_empty_set(tmp_path):
    (path := tmp_path / "s.db").write_text("not a database, though long enough to be taken for one")
    async with following(str(path)) as (follower, told):
        assert isinstance(follower.failure, seawall.AgentError) and not told


@pytest.mark.slow
async def test_a_follower_rides_out_an_absence_and_says_so_once(server, caplog):
    place = Place(server.url)
    await place.create("acme", "first")
    async with following(server.url) as (follower, told):
        await until(lambda: told)
        caplog.clear()
        server.kill()
        await until(lambda: follower.failure)
        await anyio.sleep(1)
        server.start()
        await place.create("acme", "second")
        await until(lambda: len(told) == 2 and not follower.failure)
    said = [each for each in caplog.record_tuples if each[:2] == ("seawall.serve", logging.WARNING)]
    assert (live(told[-1]), len(said)) == (["first", "second"], 2)


@pytest.mark.slow
async def test_a_follower_rides_out_a_hang_from_its_start(server, monkeypatch):
    monkeypatch.setattr("seawall.stores.keys._SLOW", 0.2)
    await Place(server.url).create("acme", "ci")
    thaw = frozen(server)
    thaw.__enter__()
    async with following(server.url) as (follower, told):
        try:
            assert "does not answer" in str(follower.failure)
            await anyio.sleep(0.5)
            assert follower.failure and not told
        finally:
            thaw.__exit__(None, None, None)
        await until(lambda: told and not follower.failure)
    assert live(told[-1]) == ["ci"]


async def test_ten_thousand_keys_are_restored_in_one_commit(place):
    many = [StoredKey(digest_of(str(each)), "acme", str(each), each) for each in range(10_000)]
    async with open_store(place.url).keys() as keys:
        assert len(await keys.restore(many)) == 10_000
        assert isinstance(await outcome(keys.create("acme", "77")), seawall.ValidationError)
        assert await keys.read() == many
