"""A store that loses the gateways' secret costs no tenant its stored state."""

import signal

import pytest

from seawall.lab import Provider
from tests.cli.commands import serving, write_config
from tests.gateway.gateways import KEYED, RESPONSES, process, said
from tests.gateway.test_command import post
from tests.stores.support import empty


@pytest.mark.parametrize("store", ["file", "redis", "postgres"])
@pytest.mark.slow
def test_running_gateways_put_it_back_and_newer_ones_accept_it(tmp_path, request, store):
    shared = None if store == "file" else request.getfixturevalue(f"{store}_server")
    options = ("--store", shared.url) if shared else ()

    def status(server, id):
        return post(server, RESPONSES, previous_response_id=id).status_code

    with serving(Provider()) as [url]:
        write_config(tmp_path, {"a": url}, **KEYED)
        with process(tmp_path, *options) as old:
            first = post(old, RESPONSES).json()["id"]
            old.send_signal(signal.SIGSTOP)  # so that the next starts before it can notice
            if shared:
                shared.restart()
                empty(shared)
            else:
                (tmp_path / "seawall.db.secret").unlink()
            with process(tmp_path, *options) as new:
                second = post(new, RESPONSES).json()["id"]
                assert status(new, first) == 403
                old.send_signal(signal.SIGCONT)
                assert "ERROR" in said(old, "had lost the gateway's secret")
                said(new, "another gateway's secret")
                assert {status(each, id) for each in (old, new) for id in (first, second)} == {200}
        with process(tmp_path, *options) as later:
            assert {status(later, id) for id in (first, second)} == {200}
    assert shared or (tmp_path / "seawall.db.secret").stat().st_mode & 0o777 == 0o600
