"""Each kind of store, with ways to go behind its back."""

import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg


def sql(url, statement):
    """Run one statement on a SQL store, and give its rows."""
    if "://" not in url:
        with closing(sqlite3.connect(url, isolation_level=None)) as db:
            return db.execute(statement.replace("seawall.", "")).fetchall()
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []


def empty(server):
    """Have a running server lose all that it holds."""
    if server.url.startswith("redis"):
        server.send("FLUSHALL")
    else:
        server.execute("DROP SCHEMA IF EXISTS seawall CASCADE")


@contextmanager
def frozen(server):
    """Stop a server where it is, with the process that Postgres has for each connection."""
    os.kill(first := server.process.pid, signal.SIGSTOP)
    children = [*map(int, Path(f"/proc/{first}/task/{first}/children").read_text().split())]
    for each in children:
        os.kill(each, signal.SIGSTOP)
    try:
        yield
    finally:
        for each in (*children, first):
            os.kill(each, signal.SIGCONT)
