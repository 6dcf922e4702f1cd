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
