"""The ship's record of the rows that it retains outside its scope. See hawser/site/apply/retention.py."""

from collections.abc import Collection, Mapping

import msgpack

from hawser.core.rows.values import Row
from hawser.site.apply.retention import ColumnDigests, Standing
from ship_agent.storage import queries
from ship_agent.storage.state import ShipState


class StoredRetainedRows:
    """The ship's `RetainedRows`, in SQLite. Each is stored as its digests and its standing."""

    def __init__(self, state: ShipState) -> None:
        self._state = state

    def rules(self) -> Collection[str]:
        return queries.rules_with_retained_rows(self._state)

    def keys(self, rule: str) -> list[Row]:
        return [msgpack.unpackb(key, use_list=False) for key in queries.retained_keys(self._state, rule)]

    def digests(self, rule: str, key: Row) -> ColumnDigests | None:
        packed = queries.retained_digests(self._state, rule, msgpack.packb(key))
        return dict(msgpack.unpackb(packed)[0]) if packed else None

    def standing(self, rule: str, key: Row) -> Standing | None:
        packed = queries.retained_digests(self._state, rule, msgpack.packb(key))
        return Standing(msgpack.unpackb(packed)[1]) if packed else None

    def put(self, rule: str, key: Row, digests: ColumnDigests) -> None:
        queries.put_retained_row(self._state, rule, msgpack.packb(key), msgpack.packb((digests, Standing.LEFT)))

    def advance(self, rule: str, standings: Mapping[Row, Standing]) -> None:
        if raised := {key: new for key, new in standings.items() if (self.standing(rule, key) or new) < new}:
            with self._state.transaction():
                for key, new in raised.items():
                    record = msgpack.packb((self.digests(rule, key), new))
                    queries.put_retained_row(self._state, rule, msgpack.packb(key), record)

    def forget(self, rule: str, keys: Collection[Row]) -> None:
        if keys:
            with self._state.transaction():
                for key in keys:
                    queries.delete_retained_row(self._state, rule, msgpack.packb(key))
