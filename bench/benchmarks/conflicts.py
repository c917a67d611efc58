"""A ship returns with thousands of conflicts. The peer is the same number of updates on rows that do not clash."""

import time
from typing import NamedTuple

from bench.benchmarks.latency import LINK_RATE, RTT_SECONDS, LatencyProbe
from bench.harness.testbed import SHIP, Figure, Testbed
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


class _Reconnection(NamedTuple):
    """What was measured from the link's return until both ends' updates were synced."""

    seconds: float
    other_rules_p95: float


def _update_offline(testbed: Testbed, first_on_shore: int, shore_value: str) -> _Reconnection:
    """Updates rows from 0 on the ship, and as many from `first_on_shore` on the shore, and then restores the link."""
    on_shore = f"id BETWEEN {first_on_shore} AND {first_on_shore + _CONFLICTS - 1}"
    testbed.sandbox.link(SHIP, up=False)
    testbed.write(f"UPDATE part SET location = 'deck {first_on_shore}' WHERE id = {n}" for n in range(_CONFLICTS))
    testbed.sql(SHORE, f"UPDATE part SET location = '{shore_value}' WHERE {on_shore}")
    bytes_before = testbed.link_bytes()
    testbed.sandbox.link(SHIP, up=True)
    # The clock starts at the ship's first call. Its back-off would lengthen both times alike, and flatter the ratio.
    while testbed.link_bytes() == bytes_before:
        time.sleep(0.02)
    started = time.monotonic()
    left = f"SELECT 1 FROM part WHERE {on_shore} AND location <> '{shore_value}' LIMIT 1"
    probe = LatencyProbe(testbed, testbed.workload)
    p95 = probe.p95(lambda written: written < 2 or probe.finds_on_source(left))
    testbed.hawser("wait", "--timeout", "1200")
    seconds = time.monotonic() - started
    testbed.require_equal(SHORE, "part")
    if testbed.sql(SHORE, left):
        raise HawserError("The shore's rows did not win everywhere.")
    return _Reconnection(seconds, p95)


def conflicts(testbed: Testbed) -> list[Figure]:
    testbed.sandbox.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
    for site in (SHIP, SHORE):
        testbed.sql(site, _TABLE)
    testbed.publish(_RULES)
    rows = ",".join(f"({n}, MD5({n}), 'store')" for n in range(2 * _CONFLICTS))
    testbed.sql(SHORE, f"INSERT INTO part VALUES {rows}")
    testbed.hawser("wait")
    apart = _update_offline(testbed, _CONFLICTS, "ashore")
    storm = _update_offline(testbed, 0, "in port")

    found = testbed.hawser("conflicts", "list", "--rule", "parts")
    settled = sum((each["state"], each["decided_by"]) == ("CONFIRMED", "hawser") for each in found)
    testbed.hawser("rules", "retire", "parts", "--wait")
    ratio = storm.seconds / apart.seconds
    return [
        Figure(
            f"Another rule's P95 while {_CONFLICTS:,} conflicts are settled",
            f"{storm.other_rules_p95:.2f} s, {storm.other_rules_p95 / apart.other_rules_p95:.1f} times as long",
            f"while the same updates sync with no clash: {apart.other_rules_p95:.2f} s",
            "under 10 s",
            storm.other_rules_p95 < 10,
        ),
        Figure(
            "Conflicts settled with no person, from the link's return",
            f"{settled:,} of {len(found):,} in {storm.seconds:.1f} s, {ratio:.1f} times as long",
            f"the same updates with no clash: {apart.seconds:.1f} s",
            "all, each once, in at most 8 times as long",
            settled == len(found) == _CONFLICTS and ratio <= 8,
        ),
    ]
