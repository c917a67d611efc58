"""A loop outlives its failures, even a cancellation that was meant for another task, until it is cancelled itself."""

import asyncio
from functools import partial

import pytest
from pydantic import SecretStr

from activities.sync.emit import ShoreCapture
from activities.worker.repeating import repeat
from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.retry import Loop, LoopFailure, RetryPolicy, running
from hawser.settings import ShipSettings, ShoreSettings
from hawser.store.db.database import Database
from ship_agent.client import ShipClient
from ship_agent.storage.state import ShipState


def run_with_step(loop, step):
    loop._step = step
    return loop.run()


@pytest.fixture(params=["ship", "emit", "worker"])
def keep_going(request, tmp_path):
    if request.param == "ship":
        settings = ShipSettings.model_construct(mysql_dsn=SecretStr("mysql://unused@ship"), backoff_max_seconds=0.01)
        state = ShipState(tmp_path, create=True)
        yield partial(run_with_step, ShipClient(settings, state, None, Clock()).intake)
        state.close()
    elif request.param == "emit":
        settings = ShoreSettings.model_construct(backoff_max_seconds=0.01)
        yield partial(run_with_step, ShoreCapture(Database("", None, None), None, settings).intake)
    else:
        yield partial(repeat, "take a step", every_seconds=0)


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


async def test_a_loop_backs_off_while_it_fails_and_a_success_clears_the_failure():
    results, sleeps, done = [HawserError("a"), HawserError("b"), None, 7, HawserError("c")], [], asyncio.Event()

    class RecordingClock(Clock):
        async def sleep(self, seconds, unless=None):
            sleeps.append((seconds, "pause" if unless is loop.wake else "back-off", loop.failure))
            if not results:
                done.set()
                await asyncio.Future()

    async def step():
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    loop = Loop("test", step, RetryPolicy(lambda failures: 10 * failures, clock=RecordingClock()), pause_seconds=3)
    async with running([loop]):
        await done.wait()
    assert sleeps == [
        (10, "back-off", LoopFailure(HawserError, "a", 1)),
        (20, "back-off", LoopFailure(HawserError, "b", 2)),
        (3, "pause", None),
        (7, "pause", None),
        (10, "back-off", LoopFailure(HawserError, "c", 1)),
    ]
