"""Stopping `seawall serve` so that no request is lost, and running it from a read-only folder."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from seawall.lab import Answer, Hang, Provider
from tests.cli.commands import SEAWALL, finish, seawall, serving, write_config
from tests.gateway.balancer import client_of, free_ports, haproxy, load, outcome_of_call
from tests.gateway.gateways import BODIES, CHAT, KEYED, altered, connect, process, said
from tests.gateway.wire import HEAD, HEALTH, SIZED, ask, sized

READY = HEALTH.replace(b"healthz", b"readyz")
# Root may write anywhere, unless it gives up that right.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override") if os.getuid() == 0 else ()


@pytest.fixture
def provider(tmp_path):
    answer = Answer(["the ", "end"], delay=0.02, chunk_delay=0.05)
    with serving(provider := Provider(default=answer)) as [url]:
        write_config(tmp_path, {"a": url})
        provider.url = url
        yield provider


def until_refused(server):
    with pytest.raises(ConnectionError):
        while True:
            connect(server).close()
            time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [0, 8], ids=["idle", "under load"])
def test_a_rolling_restart_behind_haproxy_loses_no_request(tmp_path, provider, clients):
    write_config(tmp_path, {"a": provider.url}, **KEYED)
    ports = dict(zip(("one", "two"), free_ports(2), strict=True))
    with ExitStack() as stack:

        def replica(name):
            return stack.enter_context(process(tmp_path, "--stop-delay", "3", port=ports[name]))

        replicas = {name: replica(name) for name in ports}
        balancer = stack.enter_context(haproxy(tmp_path, [*ports.values()], "300ms"))
        with load(balancer, clients) as outcomes, client_of(balancer) as client:
            for name, old in replicas.items():
                old.terminate()
                said(old, "stopping")
                time.sleep(0.3)  # an idle one could be gone by now, and the balancer not know
                late = [outcome_of_call(client, stream) for stream in (False, False, True, True)]
                assert late == ["whole"] * 4 and old.wait(20) == 0
                replica(name)
                said(balancer, f"gateways/{name} is UP")
    assert set(outcomes) <= {"whole"} and outcomes["whole"] >= clients
    assert len(provider.requests) == outcomes["whole"] + 8


def test_it_serves_on_while_its_probe_fails_until_a_second_signal(tmp_path, provider):
    with process(tmp_path, "--stop-delay", "500", "--grace", "600") as server, ExitStack() as stack:
        kept = stack.enter_context(connect(server))
        assert ask(kept, READY).read() == b'{"status":"ok"}'
        server.terminate()
        said(server, "stopping")
        new, probe, hung = (stack.enter_context(connect(server)) for _ in range(3))
        assert ask(probe, READY).status == 503
        for client in kept, new:
            response = ask(client, HEAD + SIZED)
            assert response.status == 200 and response.headers["connection"] == "close"
        provider.script.append(Hang())
        hung.sendall(HEAD + SIZED)
        while provider.script:
            time.sleep(0.01)
        server.terminate()
        assert ask(hung).status == 503 and server.wait(20) == 0


def test_a_connection_outlasts_the_port_while_it_may_carry_a_request(tmp_path, provider):
    provider.script.append(Answer(["the ", "end"], chunk_delay=0.5))
    command = altered("server._QUIET_SECONDS = 600")
    with process(tmp_path, command=command) as server, ExitStack() as stack:
        streaming, silent = (stack.enter_context(connect(server)) for _ in range(2))
        stream = ask(streaming, HEAD + sized(BODIES[CHAT] | {"stream": True}))
        server.terminate()
        until_refused(server)
        assert b"[DONE]" in stream.read()  # it had promised to keep the connection
        for client in streaming, silent:
            assert b"the end" in ask(client, HEAD + SIZED).read() and client.recv(99) == b""
        assert server.wait(20) == 0


def test_only_a_connection_with_no_part_of_a_request_is_closed(tmp_path, provider):
    with process(tmp_path) as server, ExitStack() as stack:
        whole = HEAD + SIZED
        in_head, in_body, silent, idle = (stack.enter_context(connect(server)) for _ in range(4))
        in_head.sendall(whole[:9])
        in_body.sendall(whole[:-9])
        assert ask(idle, HEALTH).read()
        server.terminate()
        assert silent.recv(99) == idle.recv(99) == b""
        assert ask(in_head, whole[9:]).status == ask(in_body, whole[-9:]).status == 200
        assert server.wait(20) == 0


@pytest.mark.parametrize(
    ("is_probed", "number", "options", "delay"),
    [
        (False, signal.SIGTERM, (), None),
        (True, signal.SIGTERM, (), 8),
        (True, signal.SIGTERM, ("--grace", "6"), 3),
        (True, signal.SIGINT, ("--stop-delay", "20"), None),
    ],
)
def test_it_waits_only_for_a_balancer(tmp_path, provider, is_probed, number, options, delay):
    with process(tmp_path, *options) as server:
        with connect(server) as client:
            assert ask(client, READY if is_probed else HEALTH).status == 200
        server.send_signal(number)
        line = said(server, "stopping")
        assert f"taken for {delay} s" in line if delay else "taken" not in line
        assert delay or server.wait(20) == 0


@pytest.mark.parametrize("delay", ["-1", "26", "nan"])
def test_a_delay_outside_the_grace_is_refused(tmp_path, delay):
    status, _, err = seawall(tmp_path, "serve", f"--stop-delay={delay}")
    assert status == 1 and "must be from 0 to 25" in err


def test_a_read_only_config_folder_needs_a_store_elsewhere_and_reloads(tmp_path, provider):
    """The folder is laid out as Kubernetes mounts a ConfigMap."""
    mount, command = tmp_path / "mount", (*UNPRIVILEGED, *SEAWALL)
    for version, name in ("old", "b"), ("new", "a"):
        (mount / version).mkdir(parents=True)
        write_config(mount / version, {name: provider.url})
    (mount / "..data").symlink_to("old")
    (mount / "seawall.toml").symlink_to("..data/seawall.toml")
    mount.chmod(0o555)
    status, _, err = finish(mount, *command, "serve", "--port", "0")
    assert status == 1 and "is read-only; give --store or SEAWALL_STORE" in err

    with process(mount, "--store", tmp_path / "s.db", command=command) as server:
        mount.chmod(0o755)
        (mount / "..next").symlink_to("new")
        (mount / "..next").replace(mount / "..data")
        mount.chmod(0o555)
        server.send_signal(signal.SIGHUP)
        said(server, "reloaded")
        with connect(server) as client:
            assert ask(client, HEAD + SIZED).status == 200
    mount.chmod(0o755)
