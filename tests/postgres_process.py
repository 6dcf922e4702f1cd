"""A real Postgres server on a free loopback port. The benchmarks use it too, without pytest."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psycopg

_FOLDERS = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
INITDB = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *_FOLDERS]))
PGBOUNCER = shutil.which("pgbouncer", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
AS_USER = {"user": "nobody"} if os.geteuid() == 0 else {}  # Postgres refuses to run as root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class PostgresServer:
    """`settings` are such as "fsync=off". Text sorts as in English, as on most servers."""

    def __init__(self, *settings, standby_of=None):
        self.port, self.settings, self._primary = free_port(), settings, standby_of
        self.url = self.url_of("postgres")
        self.programs = Path(INITDB).resolve().parent
        self._numbers = count()

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="seawall-postgres-")
        if AS_USER:
            shutil.chown(self.folder, **AS_USER)
        command = [self.programs / "initdb", "-D", self.folder, "-U", "postgres", "-A", "trust"]
        command += ["-N", "-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en"]
        if self._primary:
            command = [self.programs / "pg_basebackup", "-D", self.folder, "-d", self._primary.url]
            command += ["-N", "-R", "-c", "fast"]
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
        _wait_for(self.process, self.url)

    def kill(self):
        """Stop every process with no checkpoint, so the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def crash(self):
        """SIGKILL for every process. Start it again, or its shared memory is left behind."""
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
        os.waitpid(first := self.process.pid, os.WUNTRACED)
        children = Path(f"/proc/{first}/task/{first}/children").read_text().split()
        for each in (*children, first):
            os.kill(int(each), signal.SIGKILL)
        self.process.wait()
        for each in children:
            with suppress(FileNotFoundError, ProcessLookupError):
                while ") Z " not in Path(f"/proc/{each}/stat").read_text():
                    time.sleep(0.01)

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


@contextmanager
def pgbouncer(url, size=3):
    """PgBouncer in transaction mode, before that database. Gives the URL that goes through it."""
    given, port = psycopg.conninfo.conninfo_to_dict(url), free_port()
    with tempfile.TemporaryDirectory(prefix="seawall-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={given['port']} user={given['user']}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\n"
            "server_round_robin = 1\n"
        )
        command, quiet = [PGBOUNCER, "pgbouncer.ini"], subprocess.DEVNULL
        with subprocess.Popen(command, stderr=quiet, cwd=folder, **AS_USER) as process:
            try:
                _wait_for(process, url := url.replace(f":{given['port']}/", f":{port}/"))
                yield url
            finally:
                process.kill()


def _wait_for(process, url):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psycopg.OperationalError), psycopg.connect(url) as connection:
            connection.execute("SELECT 1")
            return
        time.sleep(0.02)
    raise RuntimeError(f"nothing started at {url}")
