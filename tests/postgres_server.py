"""The Postgres fixtures, which conftest.py gives to every test."""

import os

import pytest

from tests.postgres_process import INITDB, PGBOUNCER, PostgresServer, pgbouncer


def _require(program, name):
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def _server():
    _require(INITDB, "Postgres")
    return PostgresServer("fsync=off")


@pytest.fixture(scope="session")
def _shared_postgres():
    with _server() as server:
        yield server


@pytest.fixture
def postgres_url(_shared_postgres, tmp_path):
    """An empty database on a server that other tests use too."""
    name = _shared_postgres.new_database()
    yield _shared_postgres.url_of(name)
    _shared_postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def postgres_server(tmp_path):
    """A server of the test's own, which it may kill."""
    with _server() as server:
        yield server


@pytest.fixture
def pgbouncer_url(postgres_url):
    """That empty database, through PgBouncer in transaction mode."""
    _require(PGBOUNCER, "PgBouncer")
    with pgbouncer(postgres_url) as url:
        yield url
