"""A real Postgres server on a free loopback port. The benchmarks use it too, without pytest."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg

_FOLDERS = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
INITDB = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *_FOLDERS]))
AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}  # Postgres refuses to run as root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class PostgresServer:
    """`settings` are such as "fsync=off". Text sorts as in English, as on most servers."""

    def __init__(self, *settings):
        self.port, self.settings = free_port(), settings
        self.url = self.url_of("postgres")
        self.programs = Path(INITDB).resolve().parent
        self._numbers = count()

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="seawall-postgres-")
        if AS_USER:
            shutil.chown(self.folder, **AS_USER)
        command = [self.programs / "initdb", "-D", self.folder, "-U", "postgres", "-A", "trust"]
        command += ["-N", "-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/", **AS_USER)
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def url_of(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", *self.settings]
        command = [self.programs / "postgres", "-D", self.folder, "-p", str(self.port)]
        command += [part for each in settings for part in ("-c", each)]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd="/", **AS_USER)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            time.sleep(0.02)
        raise RuntimeError(f"Postgres did not start on port {self.port}")

    def kill(self):
        """Stop every process with no checkpoint, so the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        """Gives its name."""
        self.execute(f"CREATE DATABASE {(name := f'test{next(self._numbers)}')}")
        return name
