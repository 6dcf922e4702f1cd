"""Each kind of store, and the ways in which it can lose what it has."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg


class Place:
    name: str

    def usage(self, *arguments):
        command = [sys.executable, "-m", "seawall", "usage", *arguments, "--store", self.name]
        return subprocess.run(command, capture_output=True, text=True)


class InSqlite(Place):
    def __init__(self, request, folder):
        self.folder, self.name = folder, str(folder / "s.db")

    def empty(self):
        for file in self.folder.glob("s.db*"):
            file.unlink()

    def save(self):
        with closing(sqlite3.connect(self.name)) as db:
            db.execute("VACUUM INTO ?", [str(self.folder / "copy")])

    def go_back(self):
        with closing(sqlite3.connect(self.folder / "copy")) as copy:
            copy.backup(sqlite3.connect(self.name))

    def silence_the_dead(self):
        """Spare the ten seconds for which a process may only be slow."""
        with closing(sqlite3.connect(self.name)) as db, db:
            db.execute("UPDATE credit SET at = 0")


class InRedis(Place):
    def __init__(self, request, folder):
        self.server, self.copy = request.getfixturevalue("redis_server"), folder / "copy"
        self.name, self.files = self.server.url, self.server.folder / "appendonlydir"

    def empty(self):
        self.server.kill()
        shutil.rmtree(self.files)
        self.server.start()

    def save(self):
        self.server.kill()
        shutil.copytree(self.files, self.copy)
        self.server.start()

    def go_back(self):
        self.server.kill()
        shutil.rmtree(self.files)
        self.copy.rename(self.files)
        self.server.start()

    def silence_the_dead(self):
        script = (
            "local key = 'seawall:spending:credit:acme' local all = redis.call('HGETALL', key)"
            " for i = 1, #all, 2 do local entry = cjson.decode(all[i + 1]) entry[3] = 0"
            " redis.call('HSET', key, all[i], cjson.encode(entry)) end"
        )
        assert self.server.send(f'EVAL "{script}" 0') == b"$-1\r\n"


class InPostgres(Place):
    """Its connections outlive each loss, as they would behind a pooler."""

    TABLES = """
        SELECT tablename FROM pg_tables WHERE schemaname = 'seawall'
        AND tablename ~ '^(spending.*|estimates|credit|forfeits|refunds|books|reports)$'
    """
    LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('seawall:spending', 0))"

    def __init__(self, request, folder):
        self.name = request.getfixturevalue("postgres_url")

    def execute(self, statement):
        with psycopg.connect(self.name) as db:
            db.execute(self.LOCK)
            tables = [name for (name,) in db.execute(self.TABLES)] if "{0}" in statement else [""]
            for table in tables:
                db.execute(statement.format(table))

    def empty(self):
        self.execute("DROP TABLE seawall.{0}")

    def save(self):
        self.execute("CREATE TABLE public.{0} AS TABLE seawall.{0}")

    def go_back(self):
        self.execute("DELETE FROM seawall.{0}; INSERT INTO seawall.{0} TABLE public.{0}")

    def silence_the_dead(self):
        self.execute("UPDATE seawall.credit SET at = 0")


PLACES = {"sqlite": InSqlite, "redis": InRedis, "postgres": InPostgres}
