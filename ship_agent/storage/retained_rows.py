"""The ship's record of the rows that it retains outside its scope. See hawser/site/apply/retention.py."""

from collections.abc import Collection

import msgpack

from hawser.core.rows.values import Row
from hawser.site.apply.retention import ColumnDigests
from ship_agent.storage import queries
from ship_agent.storage.state import ShipState


class StoredRetainedRows:
    """The ship's `RetainedRows`, in SQLite. Each is stored as its digests, and whether it is known to have left."""

    def __init__(self, state: ShipState) -> None:
        self._state = state
        self._last_keys: dict[str, bytes] = {}
        """The packed key at which `next_keys` has stopped, by rule."""

    def rules(self) -> Collection[str]:
        return queries.rules_with_retained_rows(self._state)

    def keys(self, rule: str) -> list[Row]:
        return [msgpack.unpackb(key, use_list=False) for key in queries.retained_keys(self._state, rule)]

    def next_keys(self, rule: str, count: int) -> list[Row]:
        packed = queries.retained_keys_after(self._state, rule, self._last_keys.get(rule, b""), count + 1)
        self._last_keys[rule] = packed[count - 1] if len(packed) > count else b""
        return [msgpack.unpackb(key, use_list=False) for key in packed[:count]]

    def digests(self, rule: str, key: Row) -> ColumnDigests | None:
        packed = queries.retained_digests(self._state, rule, msgpack.packb(key))
        return dict(msgpack.unpackb(packed)[0]) if packed else None

    def has_left(self, rule: str, key: Row) -> bool:
        packed = queries.retained_digests(self._state, rule, msgpack.packb(key))
        return bool(packed and msgpack.unpackb(packed)[1])

    def put(self, rule: str, key: Row, digests: ColumnDigests) -> None:
        queries.put_retained_row(self._state, rule, msgpack.packb(key), msgpack.packb((digests, True)))

    def doubt(self, rule: str, keys: Collection[Row]) -> None:
        if left := [key for key in keys if self.has_left(rule, key)]:
            with self._state.transaction():
                for key in left:
                    record = msgpack.packb((self.digests(rule, key), False))
                    queries.put_retained_row(self._state, rule, msgpack.packb(key), record)

    def forget(self, rule: str, keys: Collection[Row]) -> None:
        if keys:
            with self._state.transaction():
                for key in keys:
                    queries.delete_retained_row(self._state, rule, msgpack.packb(key))
