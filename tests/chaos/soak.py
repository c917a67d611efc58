"""The soak test: a long chaos run that kills nothing, and looks for resources that keep growing."""

import time

from tests.chaos.chaos_run import ChaosRun

_PERMANENT_TABLES = ("results", "exceptions", "conflicts", "audit", "alerts", "samples", "usage")
"""The PostgreSQL tables that keep a permanent record, and so are meant to grow."""
_SAMPLE_SECONDS = 10
_ROLLOVER_EVENTS = 4096
"""The length of history at which a workflow continues as new."""


def _measure_sizes(world):
    """Returns, by name, each resource's current size and the rise that does not count as growth."""
    sizes = {}
    for name in ("ship-1/client", "shore/gateway", "shore/worker", "shore/api"):
        process = world.fleet.process(name).find()
        sizes[f"{name}: KiB of memory"] = process.memory_info().rss >> 10, 2048
        sizes[f"{name}: open files"] = process.num_fds(), 12
    files = (world.layout.folder / "ship-1/client").glob("state.sqlite*")
    sizes["ship-1: KiB of state"] = sum(file.stat().st_size for file in files) >> 10, 512
    for site in ("ship-1", "shore"):
        first, end = world.inside.queue_bounds(site)
        sizes[f"{site}: records in Kafka"] = end - first, 1000
        sizes[f"{site}: ledger rows"] = world.sql(site, "SELECT COUNT(*) FROM hawser.ledger", user="root")[0][0], 5
    tables = world.inside.postgres(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename <> ALL($1)", _PERMANENT_TABLES
    )
    counts = " + ".join(f"(SELECT count(*) FROM {name})" for (name,) in tables)
    sizes["shore: rows in PostgreSQL's working tables"] = world.inside.postgres(f"SELECT {counts}")[0][0], 200

    async def longest_history(client):
        running = [workflow async for workflow in client.list_workflows("ExecutionStatus = 'Running'")]
        return max([(await client.get_workflow_handle(workflow.id).describe()).history_length for workflow in running])

    sizes["shore: events in the longest workflow history"] = world.inside.temporal(longest_history), _ROLLOVER_EVENTS
    return sizes


def soak(world, minutes):
    """Runs the soak test, and returns its history and its sizes.

    For each resource, the sizes have its peak in each third of the time, and whether it still grew in the last third.
    """
    run, samples, end = ChaosRun(world, seed=0), [], time.monotonic() + 60 * minutes
    with run.writes_and_faults(soaking=True):
        while time.monotonic() < end:
            time.sleep(_SAMPLE_SECONDS)
            samples.append(_measure_sizes(world))
    third, sizes = len(samples) // 3, {}
    for name, (_, allowed_rise) in samples[0].items():
        peaks = [max(sample[name][0] for sample in samples[part * third : (part + 1) * third]) for part in range(3)]
        sizes[name] = peaks, peaks[2] > max(peaks[:2]) + allowed_rise
    return run.settle(), sizes
