"""Garbage collection in the roles that `hawser serve` runs."""

import asyncio
import gc
import weakref

from hawser.cli.verbs.serve import collect_every


async def test_a_role_frees_reference_cycles_without_reaching_the_collectors_threshold():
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
