"""A retry loop survives a cancellation that was meant for another task, and ends when it is cancelled itself."""

import asyncio
from functools import partial

import pytest
from pydantic import SecretStr

from activities.sync.emit import Emitting
from activities.worker.repeating import repeat
from hawser.clock import Clock
from hawser.settings import ShipSettings, ShoreSettings
from hawser.store.db.database import Database
from ship_agent.client import ShipClient
from ship_agent.storage.state import ShipState


@pytest.fixture(params=["ship", "emit", "worker"])
def keep_going(request, tmp_path):
    if request.param == "ship":
        settings = ShipSettings.model_construct(mysql_dsn=SecretStr("mysql://unused@ship"), backoff_max_seconds=0.01)
        state = ShipState(tmp_path, create=True)
        yield partial(ShipClient(settings, state, None, Clock())._keep_going, "intake")
        state.close()
    elif request.param == "emit":
        settings = ShoreSettings.model_construct(backoff_max_seconds=0.01)
        yield partial(Emitting(Database("", None, None), None, settings)._keep_going, "intake")
    else:
        yield partial(repeat, "take a turn", every_seconds=0)


async def test_a_loop_logs_a_stray_cancellation_and_goes_on_until_it_is_cancelled_itself(keep_going, caplog):
    other, second_step = asyncio.Future(), asyncio.Future()
    other.cancel()
    awaited = [asyncio.Future(), other]

    async def step():
        if len(awaited) == 1:
            second_step.set_result(None)
        await awaited.pop()

    loop = asyncio.create_task(keep_going(step))
    await asyncio.wait([loop, second_step], return_when=asyncio.FIRST_COMPLETED)
    assert not loop.done()
    assert "(1 in a row): StrayCancellationError" in caplog.text
    loop.cancel()
    await asyncio.wait([loop], timeout=60)
    assert loop.cancelled()
