"""The ship's SQLite file: the only authority on what has been read, sent and answered."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from hawser.core.errors import HawserError
from hawser.core.named_sql import parse_queries
from hawser.core.plan import Assignment

_QUERIES = parse_queries(files(__package__).joinpath("sql/state.sql").read_text("utf-8"))
_Fact = TypeVar("_Fact", bound=BaseModel)


class State:
    def __init__(self, folder: Path, create: bool = False) -> None:
        path = folder / "state.sqlite"
        if not create and not path.exists():
            raise HawserError(f"{folder} holds no state. Enrol this ship first: hawser-ship enroll CODE")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if create:
                path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
            self._db.executescript(
                "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
            )
            self._migrate(path)
        except (OSError, sqlite3.Error) as error:
            raise HawserError(f"Cannot open the ship's state in {path}: {error}") from None

    def _migrate(self, path: Path) -> None:
        scripts = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(scripts):
            raise HawserError(f"{path} has format {version}, from a later release. Run that release.")
        for number, script in enumerate(scripts[version:], version + 1):
            self._db.executescript(f"BEGIN; {script.read_text('utf-8')} PRAGMA user_version = {number}; COMMIT")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Never await inside: all tasks share the connection."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def run(self, query: str, *arguments: object) -> sqlite3.Cursor:
        return self._db.execute(_QUERIES[query], arguments)

    def parcel_slice(self, number: int, offset: int, size_bytes: int) -> bytes:
        with self._db.blobopen("parcels", "body", number, readonly=True) as blob:
            return bytes(blob[offset : offset + size_bytes])

    def get(self, fact: type[_Fact]) -> _Fact:
        """A fresh copy, which the caller may change freely."""
        row = self.run("get_fact", fact.__name__).fetchone()
        return fact.model_validate_json(row[0]) if row else fact()

    def put(self, fact: BaseModel) -> None:
        self.run("put_fact", type(fact).__name__, fact.model_dump_json())

    def assignment(self, identifier: int) -> Assignment:
        return Assignment.model_validate_json(self.run("get_assignment", identifier).fetchone()[0])

    def give_back_space(self) -> None:
        self._db.executescript("PRAGMA incremental_vacuum(4096)")
