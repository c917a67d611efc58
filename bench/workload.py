"""The workload: a 12-column table, 30,000 rows, then 100,000 transactions of one row each."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from uuid import UUID

from pymysql.converters import escape_item

TABLE = """
CREATE TABLE job (
  id CHAR(36) PRIMARY KEY, equipment_id CHAR(36) NOT NULL, kind VARCHAR(20) NOT NULL, status VARCHAR(20) NOT NULL,
  department VARCHAR(20) NOT NULL, owner VARCHAR(40) NOT NULL, hours DECIMAL(8, 2), cost DECIMAL(12, 2),
  revision INT NOT NULL, created_at DATETIME(3) NOT NULL, updated_at DATETIME(3) NOT NULL, note VARCHAR(500))
"""
RULES = """\
rules:
  - name: jobs
    table: fleet.job
    direction: up
    priority: normal
    columns: [id, equipment_id, kind, status, department, owner, hours, cost, revision, created_at, updated_at, note]
"""
_WORDS = """
    aft anchor ballast bearing bilge boiler checked cleaned compressor cooler corroded cracked crane deck filter fitted
    forward fuel gasket generator greased hatch hose hydraulic impeller injector inspected leaking loose lubricated main
    mooring noisy oil ordered overhauled painted pipe port pressure pump purifier renewed replaced rudder seal sensor
    spare starboard tank temperature tested tightened valve vibration winch worn after before during near and with the
""".split()  # noqa: SIM905


class Workload:
    def __init__(self) -> None:
        self._random = Random(1)
        self._now = datetime(2026, 1, 1)
        self._equipment = [self._uuid() for _ in range(500)]
        self.keys: list[str] = []

    def _uuid(self) -> str:
        return str(UUID(int=self._random.getrandbits(128), version=4))

    def _changeable(self) -> dict[str, object]:
        random = self._random
        self._now += timedelta(milliseconds=random.randrange(10_000))
        return {
            "status": random.choice(["planned", "open", "waiting", "done", "cancelled"]),
            "owner": f"crew-{random.randrange(30)}",
            "hours": f"{random.uniform(0, 80):.2f}",
            "cost": f"{random.uniform(0, 20_000):.2f}",
            "revision": random.randrange(1, 20),
            "note": " ".join(random.choices(_WORDS, k=random.randint(3, 20))),
        }

    def insert(self) -> str:
        random = self._random
        self.keys.append(self._uuid())
        values = self._changeable() | {
            "id": self.keys[-1],
            "equipment_id": random.choice(self._equipment),
            "kind": random.choice(["repair", "inspection", "service", "survey"]),
            "department": random.choice(["engine", "deck", "bridge", "galley"]),
            "created_at": self._now,
            "updated_at": self._now,
        }
        return f"INSERT INTO job SET {_assignments(values)}"

    def changes(self, count: int) -> Iterator[str]:
        """Half inserts, 40% updates of two to four columns, 10% deletes. The last is an insert."""
        random = self._random
        for _ in range(count - 1):
            draw, at = random.random(), random.randrange(len(self.keys))
            if draw < 0.5:
                yield self.insert()
            elif draw < 0.9:
                values = dict(random.sample(list(self._changeable().items()), random.randint(1, 3)))
                yield f"UPDATE job SET {_assignments(values | {'updated_at': self._now})} WHERE id = '{self.keys[at]}'"
            else:
                self.keys[at], self.keys[-1] = self.keys[-1], self.keys[at]
                yield f"DELETE FROM job WHERE id = '{self.keys.pop()}'"
        yield self.insert()


def _assignments(values: dict[str, object]) -> str:
    return ", ".join(f"{name} = {escape_item(value, 'utf8mb4')}" for name, value in values.items())
