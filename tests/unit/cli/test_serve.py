import asyncio
import gc
import weakref

from hawser.cli.verbs.serve import collect_every


async def test_a_role_frees_its_cycles_though_the_collectors_threshold_is_never_reached():
    gc.disable()
    try:
        collect_every(0.01)
        for _ in range(2):
            cycle, freed = asyncio.Event(), asyncio.Event()
            cycle.itself = cycle
            weakref.finalize(cycle, freed.set)
            del cycle
            await asyncio.wait_for(freed.wait(), 60)
    finally:
        gc.enable()
