"""How long forty rules take to publish, beside one."""

import time

import yaml

from bench.harness.testbed import SHIP, Figure, Testbed
from bench.harness.workload import RULES
from hawser.sandbox.layout import SHORE


def _publish_seconds(testbed: Testbed, count: int) -> float:
    """Creates `count` tables, and returns how long their rules take to publish."""
    tables = [f"of_{count}_{number}" for number in range(count)]
    for site in (SHIP, SHORE):
        testbed.sql(site, ";".join(f"CREATE TABLE {table} LIKE job" for table in tables))
    (template,) = yaml.safe_load(RULES)["rules"]
    file = testbed.layout.folder / "many.yaml"
    file.write_text(yaml.safe_dump({"rules": [template | {"name": name, "table": f"fleet.{name}"} for name in tables]}))
    testbed.hawser("wait")
    started = time.monotonic()
    testbed.hawser("rules", "apply", str(file), "--publish", "--wait")
    return time.monotonic() - started


def publish(testbed: Testbed) -> list[Figure]:
    testbed.sandbox.link(SHIP, rate=None, rtt=0)
    one, forty = _publish_seconds(testbed, 1), _publish_seconds(testbed, 40)
    measured = f"{forty:.1f} s, {forty / one:.1f} times as long"
    return [Figure("Publishing forty rules", measured, f"one rule: {one:.1f} s", "under 10 s", forty < 10)]
