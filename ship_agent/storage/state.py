"""The ship's SQLite file: the only authority on what has been read, sent and answered."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import ClassVar, Protocol, Self, TypeVar

from pydantic import BaseModel

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.rules.capabilities import required_level
from hawser.core.rules.plan import Assignment
from hawser.core.rules.renames import Renames
from ship_agent.storage import queries

_WAY_BACK = "Run `hawser nodes recover` on the shore, and then `hawser-ship recover CODE` here."


class StateRecord(Protocol):
    """A pydantic model that is stored under a fixed key."""

    KEY: ClassVar[str]

    @classmethod
    def model_validate_json(cls, json_data: str) -> Self: ...

    def model_dump_json(self, *, exclude_defaults: bool) -> str: ...


_Fact = TypeVar("_Fact", bound=StateRecord)


class CorruptStateError(HawserError):
    pass


class Format(BaseModel):
    """Says which earlier releases may open the state, so that a ship can go back to one. A migration only adds."""

    KEY: ClassVar[str] = "Format"

    version: int = 0
    oldest_reader: int = 0

    def admits(self, version: int, reader: int) -> bool:
        return self.version == version and self.oldest_reader <= reader


def explained(error: Exception) -> Exception:
    """SQLite's messages quote no value."""
    if not isinstance(error, sqlite3.Error) or isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
        return error
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return CorruptStateError(f"The ship's state is corrupt ({error}). {_WAY_BACK}")
    return HawserError(f"The ship's state cannot be written ({error}). Is its disk full?")


class ShipState:
    def __init__(self, folder: Path, create: bool = False, migrate: bool = True) -> None:
        path = folder / "state.sqlite"
        if sqlite3.sqlite_version_info < (3, 35):
            raise HawserError(f"This Python has SQLite {sqlite3.sqlite_version}. The ship client needs 3.35 or later.")
        if not create and not path.exists():
            raise HawserError(
                f"{folder} holds no state. Enrol this ship first: hawser-ship enroll CODE\nIf it was lost: {_WAY_BACK}"
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if create:
                path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
            if not path.stat().st_size:
                # It takes the write lock, which a client with a backlog seldom lets go of.
                self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            self._migrate(path, migrate)
            queries.get_record(self, "")
        except (OSError, sqlite3.Error) as error:
            if isinstance(corrupt := explained(error), CorruptStateError):
                raise corrupt from None
            raise HawserError(f"Cannot open the ship's state in {path}: {error}") from None

    def _migrate(self, path: Path, allowed: bool) -> None:
        scripts = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(scripts) and not self.get(Format).admits(version, reader=len(scripts)):
            raise HawserError(f"{path} has format {version}, from a later release. Run that release.")
        if version < len(scripts) and not allowed:
            raise HawserError(f"{path} has format {version}, from an earlier release. `hawser-ship run` updates it.")
        for number, script in enumerate(scripts[version:], version + 1):
            self._db.executescript(f"BEGIN; {script.read_text('utf-8')} PRAGMA user_version = {number}; COMMIT")

    def check(self) -> None:
        """Reads all of it."""
        try:
            (found,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            raise explained(error) from None
        if found != "ok":
            raise CorruptStateError(f"The ship's state is corrupt. {_WAY_BACK}")

    def empty(self) -> None:
        """Inside a transaction."""
        for table in queries.table_names(self):
            self._db.execute(f"DELETE FROM {table}")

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

    def read_fragment(self, number: int, offset: int, size_bytes: int) -> bytes:
        with self._db.blobopen("parcels", "body", number, readonly=True) as blob:
            return bytes(blob[offset : offset + size_bytes])

    def get(self, fact: type[_Fact]) -> _Fact:
        """A fresh copy, which the caller may change freely."""
        body = queries.get_record(self, fact.KEY)
        return fact() if body is None else fact.model_validate_json(body)

    def put(self, fact: StateRecord) -> None:
        """Leaves out the defaults, so that an earlier release meets a new key only where it is in use."""
        queries.put_record(self, fact.KEY, fact.model_dump_json(exclude_defaults=True))

    def put_assignment(self, assignment: Assignment) -> None:
        """A release that cannot read the rule must refuse the state from now on, so that it fails in words."""
        queries.insert_assignment(self, assignment.id, assignment.model_dump_json(exclude_defaults=True))
        if (level := required_level(assignment.rule)) > (found := self.get(Format)).oldest_reader:
            self.put(found.model_copy(update={"oldest_reader": level}))

    def assignment(self, identifier: int) -> Assignment:
        """Its table has the name that the ship's MySQL gives it."""
        stored = Assignment.model_validate_json(queries.get_assignment(self, identifier))
        return (
            stored.model_copy(update={"rule": stored.rule.folded_on("ship")})
            if self.get(Cursor).folds_names
            else stored
        )

    async def renames(self) -> Renames:
        return self.get(Renames)

    def give_back_space(self) -> None:
        self._db.executescript("PRAGMA incremental_vacuum(4096)")
