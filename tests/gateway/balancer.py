"""Replicas behind a real HAProxy, with the config that the manual gives, and clients for them."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

from tests.gateway.gateways import BODIES, CHAT, NORTH, bearer

PROGRAM = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
GUIDE = Path(__file__).parents[2] / "docs/guides/deployment.md"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@contextmanager
def haproxy(folder, ports, interval):
    """It never retries. The process also has its `url`, and the `tls` context that trusts it."""
    if PROGRAM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("haproxy is not installed")
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    authority.configure_trust(tls)
    [config] = re.findall("```haproxy\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as front:
        changes = {
            ":443": f"fd@{front.fileno()}",
            "/etc/haproxy/llm.pem": "pem",
            "10.0.0.1:4141": f"127.0.0.1:{ports[0]}",
            "10.0.0.2:4141": f"127.0.0.1:{ports[1]}",
            "inter 2s": f"inter {interval}",
            "retries 2": "retries 0",
            "option redispatch 1": "",
        }
        for old, new in changes.items():
            assert old in config
            config = config.replace(old, new)
        (folder / "haproxy.cfg").write_text(config)
        command = PROGRAM, "-db", "-n", "200", "-f", "haproxy.cfg"
        options = {"cwd": folder, "env": {}, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, pass_fds=[front.fileno()], **options) as process:
            process.url, process.tls = f"https://127.0.0.1:{front.getsockname()[1]}", tls
            try:
                yield process
            finally:
                process.kill()


def client_of(balancer):
    return httpx.Client(
        base_url=balancer.url,
        verify=balancer.tls,
        headers=bearer(NORTH),
        trust_env=False,
        timeout=30,
    )


def outcome_of_call(client, stream):
    """It is "whole" if the answer has the word "end", and a stream has its last event."""
    try:
        response = client.post(CHAT, json=BODIES[CHAT] | {"stream": stream})
    except httpx.HTTPError as error:
        return repr(error)
    is_whole = "end" in response.text and (not stream or "[DONE]" in response.text)
    return "whole" if response.is_success and is_whole else f"{response} {response.text[-80:]}"


@contextmanager
def load(balancer, clients):
    """Clients that keep their connections, and never retry. It gives a count of their outcomes."""
    outcomes, counting, is_over = Counter(), threading.Lock(), threading.Event()

    def keep_calling(stream):
        with client_of(balancer) as client:
            while not is_over.is_set():
                outcome = outcome_of_call(client, stream)
                with counting:
                    outcomes[outcome] += 1

    threads = [threading.Thread(target=keep_calling, args=(n % 2 == 0,)) for n in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
