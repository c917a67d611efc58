"""Seeded workloads for tables of three shapes. Each transaction changes one row."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from typing import NamedTuple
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
_CHINESE_WORDS = """
    主机 辅机 锅炉 舵机 锚机 绞车 吊机 压载泵 燃油 滑油 液压 滤器 轴承 叶轮 喷油器 冷却器 分油机 空压机 发电机 阀门
    管路 垫片 密封 传感器 舱盖 甲板 左舷 右舷 船首 船尾 温度 压力 振动 噪音 泄漏 松动 磨损 腐蚀 裂纹 检查
    清洗 更换 紧固 加油 测试 订购 备件 正常 偏高 偏低 已 需要 发现 之后 之前 附近 完成 等待 靠港 航行中
""".split()  # noqa: SIM905
_CHINESE_LABELS = {
    "planned": "已计划",
    "open": "进行中",
    "waiting": "等待备件",
    "done": "已完成",
    "cancelled": "已取消",
    "repair": "修理",
    "inspection": "检查",
    "service": "保养",
    "survey": "检验",
    "engine": "轮机部",
    "deck": "甲板部",
    "bridge": "驾驶台",
    "galley": "厨房",
}

Row = dict[str, object]


class WrittenRow(NamedTuple):
    """One change: the row before it and after it. An insert has no `before`, and a delete no `after`."""

    before: Row | None
    after: Row | None


class Workload:
    """Generates SQL for a table of maintenance jobs, and remembers the changes for the peers' formats."""

    definition = TABLE
    shares = 0.5, 0.4
    """The shares of inserts and of updates among the changes. The rest are deletes."""

    def __init__(self, table: str = "job", direction: str = "up") -> None:
        self.table, self.direction = table, direction
        self._random = Random(1)
        self._now = datetime(2026, 1, 1)
        self._equipment = [self._uuid() for _ in range(500)]
        self._rows: dict[object, Row] = {}
        self.keys: list[object] = []
        self.written: list[WrittenRow] = []

    @property
    def ddl(self) -> str:
        return self.definition.replace("TABLE job", f"TABLE {self.table}")

    def rules(self, columns: list[str]) -> str:
        rule = f"name: {self.table}s, table: fleet.{self.table}, direction: {self.direction}, priority: normal"
        return f"rules: [{{{rule}, columns: {columns}}}]"

    def _uuid(self) -> str:
        return str(UUID(int=self._random.getrandbits(128), version=4))

    def _label(self, *choices: str) -> str:
        return self._random.choice(choices)

    def _texts(self) -> Row:
        random = self._random
        return {
            "owner": f"crew-{random.randrange(30)}",
            "note": " ".join(random.choices(_WORDS, k=random.randint(3, 20))),
        }

    def _changeable(self) -> Row:
        random = self._random
        self._now += timedelta(milliseconds=random.randrange(10_000))
        return self._texts() | {
            "status": self._label("planned", "open", "waiting", "done", "cancelled"),
            "hours": f"{random.uniform(0, 80):.2f}",
            "cost": f"{random.uniform(0, 20_000):.2f}",
            "revision": random.randrange(1, 20),
        }

    def _new_row(self) -> Row:
        return {
            "id": self._uuid(),
            "equipment_id": self._random.choice(self._equipment),
            "kind": self._label("repair", "inspection", "service", "survey"),
            "department": self._label("engine", "deck", "bridge", "galley"),
            **self._changeable(),
            "created_at": self._now,
            "updated_at": self._now,
        }

    def insert(self) -> str:
        row = self._new_row()
        self.keys.append(row["id"])
        self._rows[row["id"]] = row
        self.written.append(WrittenRow(None, row))
        return f"INSERT INTO {self.table} SET {_assignments(row)}"

    def _update(self, key: object) -> str:
        """Returns an update of two to four columns."""
        values = dict(self._random.sample(list(self._changeable().items()), self._random.randint(1, 3)))
        before = self._rows[key]
        values["updated_at"] = self._now
        self._rows[key] = before | values
        self.written.append(WrittenRow(before, self._rows[key]))
        return f"UPDATE {self.table} SET {_assignments(values)} WHERE {_assignments({'id': key})}"

    def _delete(self, index: int) -> str:
        self.keys[index], self.keys[-1] = self.keys[-1], self.keys[index]
        key = self.keys.pop()
        self.written.append(WrittenRow(self._rows.pop(key), None))
        return f"DELETE FROM {self.table} WHERE {_assignments({'id': key})}"

    def changes(self, count: int) -> Iterator[str]:
        """Yields `count` statements, of which the last is an insert. Their changes replace those in `written`."""
        self.written = []
        for _ in range(count - 1):
            draw = self._random.random()
            index = self._random.randrange(len(self.keys))
            if draw < self.shares[0]:
                yield self.insert()
            elif draw < sum(self.shares):
                yield self._update(self.keys[index])
            else:
                yield self._delete(index)
        yield self.insert()


class ChineseWorkload(Workload):
    """Maintenance jobs whose labels and texts are in Chinese."""

    def _label(self, *choices: str) -> str:
        return _CHINESE_LABELS[super()._label(*choices)]

    def _texts(self) -> Row:
        random = self._random
        note = "".join(random.choices(_CHINESE_WORDS, k=random.randint(3, 20)))
        return {"owner": f"船员{random.randrange(30)}", "note": f"{note}。"}


class SensorWorkload(Workload):
    """Readings of 40 sensors, which are only inserted."""

    definition = """
    CREATE TABLE job (
      id BIGINT PRIMARY KEY, sensor INT NOT NULL, taken_at DATETIME(3) NOT NULL, value DOUBLE,
      temperature DECIMAL(6, 2), pressure DECIMAL(7, 3), rpm INT, quality TINYINT NOT NULL)
    """
    shares = 1, 0

    def _new_row(self) -> Row:
        random = self._random
        sensor = len(self.keys) % 40
        self._now += timedelta(milliseconds=random.randrange(200, 300))
        return {
            "id": len(self.keys) + 1,
            "sensor": sensor,
            "taken_at": self._now,
            "value": round(random.gauss(10 * sensor, 2), 3),
            "temperature": f"{random.gauss(60 + sensor, 1.5):.2f}",
            "pressure": f"{random.gauss(4, 0.1):.3f}",
            "rpm": round(random.gauss(720, 6)),
            "quality": int(random.random() < 0.99),
        }


def log_text(random: Random, size_bytes: int) -> str:
    """Returns random entries of an engine room's log, at most `size_bytes` long."""
    entries = (
        f"{random.randrange(86400):05} {' '.join(random.choices(_WORDS, k=6))} {random.uniform(0, 500):.1f}."
        for _ in range(size_bytes // 35)
    )
    return " ".join(entries)[:size_bytes]


def _assignments(values: Row) -> str:
    return ", ".join(f"{name} = {escape_item(value, 'utf8mb4')}" for name, value in values.items())
