"""A long storm with no kills, which shows what keeps growing."""

import time

from tests.chaos.storm import Storm

RECORDS = ("results", "exceptions", "conflicts", "audit", "alerts", "samples", "usage")
"""These are history, and are meant to grow."""
_SAMPLE_SECONDS = 10
_ROLLOVER_EVENTS = 4096


def _sizes(world):
    """Each with the growth that means nothing."""
    found = {}
    for name in ("ship-1/client", "shore/gateway", "shore/worker", "shore/api"):
        process = world.fleet.process(name).find()
        found[f"{name}: KiB of memory"] = process.memory_info().rss >> 10, 2048
        found[f"{name}: open files"] = process.num_fds(), 12
    files = (world.layout.folder / "ship-1/client").glob("state.sqlite*")
    found["ship-1: KiB of state"] = sum(file.stat().st_size for file in files) >> 10, 512
    for site in ("ship-1", "shore"):
        first, end = world.inside.queue_bounds(site)
        found[f"{site}: records in Kafka"] = end - first, 1000
        found[f"{site}: ledger rows"] = world.sql(site, "SELECT COUNT(*) FROM hawser.ledger", user="root")[0][0], 5
    tables = world.inside.postgres(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename <> ALL($1)", RECORDS
    )
    counts = " + ".join(f"(SELECT count(*) FROM {name})" for (name,) in tables)
    found["shore: rows in PostgreSQL's working tables"] = world.inside.postgres(f"SELECT {counts}")[0][0], 200

    async def longest(client):
        running = [each async for each in client.list_workflows("ExecutionStatus = 'Running'")]
        return max([(await client.get_workflow_handle(each.id).describe()).history_length for each in running])

    found["shore: events in the longest workflow history"] = world.inside.temporal(longest), _ROLLOVER_EVENTS
    return found


def soak(world, minutes):
    """Gives the history, and for each size its peak in each third of the time, and whether the last has grown."""
    storm, samples, end = Storm(world, seed=0), [], time.monotonic() + 60 * minutes
    with storm.raging(soaking=True):
        while time.monotonic() < end:
            time.sleep(_SAMPLE_SECONDS)
            samples.append(_sizes(world))
    third, sizes = len(samples) // 3, {}
    for name, (_, noise) in samples[0].items():
        peaks = [max(sample[name][0] for sample in samples[at * third : (at + 1) * third]) for at in range(3)]
        sizes[name] = peaks, peaks[2] > max(peaks[:2]) + noise
    return storm.settle(), sizes
