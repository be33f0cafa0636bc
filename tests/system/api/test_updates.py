import asyncio

import pytest

from akv.system.api import updates
from akv.system.api.updates import Updates
from akv.system.contract import Update


async def ready_after(carrier, *sent):
    for update in sent:
        carrier.put(update)
    await asyncio.sleep(0)
    return carrier.ready.qsize()


@pytest.mark.parametrize("last", [Update(9, None, "stop"), RuntimeError()])
def test_only_tokens_from_the_middle_of_a_reply_wait(monkeypatch, last):
    monkeypatch.setattr(updates, "BEAT_S", 1e9)

    async def counts():
        carrier = Updates(asyncio.get_running_loop())
        return [await ready_after(carrier, each) for each in (Update(1, None), Update(2, None), Update(3, None), last)]

    assert asyncio.run(counts()) == [1, 1, 1, 4]


def test_tokens_come_in_order_though_none_follows_them(monkeypatch):
    monkeypatch.setattr(updates, "BEAT_S", 0.001)

    async def tokens():
        carrier, heard = Updates(asyncio.get_running_loop()), []
        for start in range(0, 300, 10):
            await asyncio.to_thread(list, (carrier.put(Update(token, None)) for token in range(start, start + 10)))
            heard += [(await asyncio.wait_for(carrier.ready.get(), 60)).token for _ in range(10)]
        return heard

    assert asyncio.run(tokens()) == list(range(300))
