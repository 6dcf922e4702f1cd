"""What every kind of store does alike."""

import pytest

import seawall
from seawall.stores import open_store


@pytest.mark.parametrize("url", ["", "mysql://me:sesame@127.0.0.1/db", "redis:/sesame"])
def test_an_unknown_kind_is_refused_and_its_url_is_not_repeated(url):
    with pytest.raises(seawall.ValidationError, match=r"a file's path, or .* redis://") as caught:
        open_store(url)
    assert "sesame" not in str(caught.value)


async def test_a_file_is_made_on_first_use_where_it_was_first_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("s.db")
    monkeypatch.chdir(tmp_path.parent)
    assert not store.exists()
    async with store.jobs():
        assert store.exists() and (tmp_path / "s.db").exists()


def test_libpqs_keywords_are_not_taken_for_a_files_name():
    with pytest.raises(seawall.ValidationError, match="postgresql:// URL") as caught:
        open_store("port=5432 password = sesame")
    assert "sesame" not in str(caught.value)


async def test_a_runtime_does_not_wait_on_a_database_that_it_cannot_use(postgres_server):
    postgres_server.execute(
        "CREATE DATABASE old ENCODING 'SQL_ASCII' LOCALE_PROVIDER libc TEMPLATE template0"
    )
    config = {"endpoints": {"a": {"base_url": "http://a/v1"}}}
    with pytest.raises(seawall.ValidationError, match="must be in UTF8"):
        async with seawall.open_runtime(config, store=postgres_server.url_of("old")):
            pass
