"""A ship returns with thousands of conflicts. Beside them, another rule's latency before and meanwhile."""

import time

from bench.benchmarks.latency import LINK_RATE, RTT_SECONDS, Probe
from bench.harness.testbed import SHIP, Figure, Stage
from hawser.core.base.errors import HawserError
from hawser.sandbox.layout import SHORE

_CONFLICTS = 2000
_TABLE = "CREATE TABLE part (id INT PRIMARY KEY, name VARCHAR(80) NOT NULL, location VARCHAR(20) NOT NULL)"
_RULES = """\
rules:
  - name: parts
    table: fleet.part
    direction: both
    priority: normal
    columns: [id, name, location]
    conflict: shore_wins
    initial_load: none
"""


def _clash(stage: Stage) -> None:
    for site in (SHIP, SHORE):
        stage.sql(site, _TABLE)
    stage.publish(_RULES)
    stage.sql(SHORE, "INSERT INTO part VALUES " + ",".join(f"({n}, MD5({n}), 'store')" for n in range(_CONFLICTS)))
    stage.hawser("wait")
    stage.fleet.link(SHIP, up=False)
    stage.write(f"UPDATE part SET location = 'deck' WHERE id = {n}" for n in range(_CONFLICTS))
    stage.sql(SHORE, "UPDATE part SET location = 'ashore'")


def conflicts(stage: Stage) -> list[Figure]:
    stage.fleet.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
    calm = Probe(stage, stage.workload).p95(lambda written: written < 200)
    _clash(stage)
    stage.fleet.link(SHIP, up=True)
    started = time.monotonic()
    left = "SELECT 1 FROM part WHERE location <> 'ashore' LIMIT 1"
    probe = Probe(stage, stage.workload)
    storm = probe.p95(lambda _written: probe.on_source(left))
    stage.hawser("wait", "--timeout", "1200")
    seconds = time.monotonic() - started

    found = stage.hawser("conflicts", "list", "--rule", "parts")
    settled = sum((each["state"], each["decided_by"]) == ("CONFIRMED", "hawser") for each in found)
    if stage.sql(SHIP, left) or stage.sql(SHORE, left):
        raise HawserError("The shore's rows did not win everywhere.")
    stage.hawser("rules", "retire", "parts", "--wait")
    return [
        Figure(
            f"Another rule's P95 while {_CONFLICTS:,} conflicts are settled",
            f"{storm:.2f} s, {storm / calm:.1f} times as long",
            f"without conflicts: {calm:.2f} s",
            "under 10 s",
            storm < 10,
        ),
        Figure(
            "Conflicts settled with no person, from the link's return",
            f"{settled:,} of {len(found):,} in {seconds:.0f} s",
            "",
            "all, each once",
            settled == len(found) == _CONFLICTS,
        ),
    ]
