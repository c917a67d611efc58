"""How long forty rules take to publish, beside one."""

import time

import yaml

from bench.harness.workload import RULES
from bench.stage import SHIP, Figure, Stage
from hawser.sandbox.layout import SHORE


def _seconds(stage: Stage, count: int) -> float:
    tables = [f"of_{count}_{number}" for number in range(count)]
    for site in (SHIP, SHORE):
        stage.sql(site, ";".join(f"CREATE TABLE {table} LIKE job" for table in tables))
    (template,) = yaml.safe_load(RULES)["rules"]
    file = stage.layout.folder / "many.yaml"
    file.write_text(yaml.safe_dump({"rules": [template | {"name": name, "table": f"fleet.{name}"} for name in tables]}))
    stage.hawser("wait")
    started = time.monotonic()
    stage.hawser("rules", "apply", str(file), "--publish", "--wait")
    return time.monotonic() - started


def publish(stage: Stage) -> list[Figure]:
    stage.fleet.link(SHIP, rate=None, rtt=0)
    one, forty = _seconds(stage, 1), _seconds(stage, 40)
    measured = f"{forty:.1f} s, {forty / one:.1f} times as long"
    return [Figure("Publishing forty rules", measured, f"one rule: {one:.1f} s", "under 10 s", forty < 10)]
