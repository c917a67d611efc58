"""The ship's SQLite file, which is the only authority on what has been read, sent and answered."""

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
from hawser.core.rules.renames import ColumnRenames
from ship_agent.storage import queries

_HOW_TO_RECOVER = "Run `hawser nodes recover` on the shore, and then `hawser-ship recover CODE` here."


class StateRecord(Protocol):
    """A pydantic model that is stored as JSON under a fixed key."""

    KEY: ClassVar[str]

    @classmethod
    def model_validate_json(cls, json_data: str) -> Self: ...

    def model_dump_json(self, *, exclude_defaults: bool) -> str: ...


_Record = TypeVar("_Record", bound=StateRecord)


class CorruptStateError(HawserError):
    """SQLite has found the state's file damaged."""


class Format(BaseModel):
    """Says which earlier releases may open the state, so that a ship can go back to one. A migration only adds."""

    KEY: ClassVar[str] = "Format"

    version: int = 0
    """The number of the last migration that has run."""
    oldest_reader: int = 0
    """The lowest client level that may open the state. A client's level is also its number of migrations."""

    def admits(self, version: int, reader: int) -> bool:
        """Returns whether a client of level `reader` may open a file whose `user_version` is `version`."""
        return self.version == version and self.oldest_reader <= reader


def explain_sqlite_error(error: Exception) -> Exception:
    """Turns a failure of SQLite's file or disk into an error for the user, and returns any other error as it is.

    SQLite's own message can be included, since it never quotes a row's value.
    """
    if not isinstance(error, sqlite3.Error) or isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
        return error
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return CorruptStateError(f"The ship's state is corrupt ({error}). {_HOW_TO_RECOVER}")
    return HawserError(f"The ship's state cannot be written ({error}). Is its disk full?")


class ShipState:
    """The open SQLite file, with its transactions, state records and assignments. See queries.py for the rest."""

    def __init__(self, folder: Path, create: bool = False, migrate: bool = True) -> None:
        path = folder / "state.sqlite"
        if sqlite3.sqlite_version_info < (3, 35):
            raise HawserError(f"This Python has SQLite {sqlite3.sqlite_version}. The ship client needs 3.35 or later.")
        if not create and not path.exists():
            raise HawserError(
                f"{folder} holds no state. Enrol this ship first: hawser-ship enroll CODE\n"
                f"If it was lost: {_HOW_TO_RECOVER}"
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if create:
                path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
            if not path.stat().st_size:
                # Only for a new file: this takes the write lock, which a client with a backlog seldom releases.
                self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            self._migrate(path, migrate)
            # A first read makes an unreadable file fail here.
            queries.get_record(self, "")
        except (OSError, sqlite3.Error) as error:
            if isinstance(corrupt := explain_sqlite_error(error), CorruptStateError):
                raise corrupt from None
            raise HawserError(f"Cannot open the ship's state in {path}: {error}") from None

    def _migrate(self, path: Path, allowed: bool) -> None:
        """Runs the missing migrations. Raises if that is not `allowed`, or if the format is too new to read."""
        scripts = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(scripts) and not self.get(Format).admits(version, reader=len(scripts)):
            raise HawserError(f"{path} has format {version}, from a later release. Run that release.")
        if version < len(scripts) and not allowed:
            raise HawserError(f"{path} has format {version}, from an earlier release. `hawser-ship run` updates it.")
        for number, script in enumerate(scripts[version:], version + 1):
            self._db.executescript(f"BEGIN; {script.read_text('utf-8')} PRAGMA user_version = {number}; COMMIT")

    def check_integrity(self) -> None:
        """Reads the whole file, and raises CorruptStateError if it is damaged."""
        try:
            (result,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            raise explain_sqlite_error(error) from None
        if result != "ok":
            raise CorruptStateError(f"The ship's state is corrupt. {_HOW_TO_RECOVER}")

    def delete_everything(self) -> None:
        """Deletes everything but the Format record, which a trigger keeps. The caller holds a transaction."""
        for table in queries.table_names(self):
            self._db.execute(f"DELETE FROM {table}")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Runs the block as one write transaction. Never await inside it: all tasks share the connection."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def read_fragment(self, number: int, offset: int, size_bytes: int) -> bytes:
        """Returns a byte range of the encoded batch with this number, without reading the whole batch."""
        with self._db.blobopen("parcels", "body", number, readonly=True) as blob:
            return bytes(blob[offset : offset + size_bytes])

    def get(self, record_type: type[_Record]) -> _Record:
        """Returns a fresh copy of the stored record, which the caller may change. A missing record has its defaults."""
        body = queries.get_record(self, record_type.KEY)
        return record_type() if body is None else record_type.model_validate_json(body)

    def put(self, record: StateRecord) -> None:
        """Stores the record without its defaults, so that an earlier release meets a new key only if it is in use."""
        queries.put_record(self, record.KEY, record.model_dump_json(exclude_defaults=True))

    def put_assignment(self, assignment: Assignment) -> None:
        """Stores an assignment. A release too old to read its rule will then refuse the state with a clear error."""
        queries.insert_assignment(self, assignment.id, assignment.model_dump_json(exclude_defaults=True))
        level, stored_format = required_level(assignment.rule), self.get(Format)
        if level > stored_format.oldest_reader:
            self.put(stored_format.model_copy(update={"oldest_reader": level}))

    def assignment(self, identifier: int) -> Assignment:
        """Returns a stored assignment. Its table's name is in lower case if the ship's MySQL keeps names that way."""
        stored = Assignment.model_validate_json(queries.get_assignment(self, identifier))
        if self.get(Cursor).folds_names:
            folded = {"rule": stored.rule.folded_on("ship"), "parents": stored.parents.folded_on_ship()}
            return stored.model_copy(update=folded)
        return stored

    async def renames(self) -> ColumnRenames:
        """Returns the Renames record. It is async because code that is shared with the shore awaits it."""
        return self.get(ColumnRenames)

    def release_free_pages(self) -> None:
        """Returns up to 4,096 unused pages of the file to the file system."""
        self._db.executescript("PRAGMA incremental_vacuum(4096)")
