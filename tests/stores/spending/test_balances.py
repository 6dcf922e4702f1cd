"""A tenant's balance, as any process on the store gives it."""

import time

import anyio
import pytest

import seawall
from tests.stores.spending.support import Host, ask, chat, config

DIME = chat({"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.1})


async def test_a_balance_counts_what_every_process_has_spent(tmp_path):
    def opened():
        return seawall.open_runtime(config(1), transport=Host(DIME, 0), store=tmp_path / "s.db")

    async with opened() as spender, opened() as reader:
        books = reader._bookkeeper
        assert await books.balance("nobody") is None
        assert (await books.balance("acme")).left == 1
        await ask(spender)
        await spender.spending()
        await anyio.sleep(1.1)
        balance = await books.balance("acme")
        assert (balance.usd, balance.per, balance.spent) == (1, "month", 0.1)
        assert balance.left == pytest.approx(0.9)
        assert time.gmtime(balance.resets_at)[2:6] == (1, 0, 0, 0)
        assert books.balances() == {"acme": balance} and books.is_well
        await reader.reload(config())
        assert await books.balance("acme") is None and not books.balances()
