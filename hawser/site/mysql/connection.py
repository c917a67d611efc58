"""Connections to a business MySQL server. Their errors never repeat a MySQL message that could quote a value."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import groupby
from typing import Any, Self, cast
from urllib.parse import parse_qs, unquote, urlsplit

import asyncmy
from asyncmy.errors import MySQLError as DriverError

from hawser.core.base.errors import HawserError, InvalidInputError

RawRow = tuple[bytes | None, ...]
"""A row as MySQL sends it: each cell's bytes, or None for NULL."""

_LENIENT_MODE = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES"
# Zero and impossible dates are accepted, as they were on the source. Any other value that MySQL would alter is an
# error. A worker that freezes while it holds locks is disconnected after wait_timeout.
_SESSION_SQL = f"""
SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,{_LENIENT_MODE}',
    foreign_key_checks = 1, unique_checks = 1, sql_safe_updates = 0, sql_select_limit = DEFAULT,
    innodb_lock_wait_timeout = 3, lock_wait_timeout = 3, wait_timeout = 60,
    transaction_isolation = 'READ-COMMITTED', @hawser_applying = 1
"""
_CONNECT_SECONDS = 20
_QUERY_TIMEOUT_SECONDS = 300
_PACKET_BYTES = 1 << 20
_TRANSIENT_ERRORS = frozenset({0, 1040, 1053, 1213, 1290, 1317, 1836, 4031})
_CLIENT_ERRORS = range(2000, 3000)
_SIGNAL_ERRORS = (1643, 1644)
_LOCK_WAIT_ERROR = 1205
DUPLICATE_ERRORS = frozenset({1022, 1062, 1586, 1859})
NO_PARENT_ERRORS = frozenset({1216, 1452})
FOREIGN_KEY_ERRORS = frozenset({1216, 1217, 1451, 1452, 1761, 1762})
# These errors can be quoted, because their text names only accounts, tables and columns.
_QUOTABLE_ERRORS = frozenset(
    {1021, 1036, 1040, 1044, 1045, 1049, 1054, 1114, 1142, 1143, 1146, 1205, 1213, 1290, 1305, 1364, 1370}
)
_ROW_FAULTS = {
    **dict.fromkeys(FOREIGN_KEY_ERRORS, "it would break a foreign key"),
    **dict.fromkeys(DUPLICATE_ERRORS, "it would duplicate a unique key"),
    **dict.fromkeys((1048, 1263), "NULL is not allowed"),
    **dict.fromkeys((1264, 1690, 1365), "a value is out of range"),
    **dict.fromkeys((1265, 1406, 1118, 1246), "a value does not fit"),
    **dict.fromkeys((1267, 1270, 1271, 1292, 1300, 1366, 1367, 1411, 1416, 3854, 3988), "a value is not valid"),
    **dict.fromkeys((3037, 3548, 3616, 3617, 3643), "a geometry is not valid"),
    **dict.fromkeys((3140, 3141, 3144, 3156, 3157, 3751, 3752, 3903, 3904, 3905, 3906, 3907), "a value is not valid"),
    **dict.fromkeys((1526, 1591, 1748), "the table has no partition for it"),
    3819: "it fails a check constraint",
}
# The pattern is anchored, because a value that the message quotes may contain the same words.
_COLUMN_OR_KEY_NAME = re.compile(
    r"for (?:column|key) '([^']+)'(?: at row \d+)?\Z|\A(?:Column|Check constraint) '([^']+)'"
)
_CONSTRAINT_NAME = re.compile(r"CONSTRAINT `([^`]+)` FOREIGN KEY")


class MySQLError(HawserError):
    """An error of MySQL or of the connection, classified by what the caller can do about it."""

    def __init__(self, address: str, code: int, text: str, sqlstate: str = "") -> None:
        self.code = code
        # A trigger's SIGNAL chooses its own number and text.
        signalled = code in _SIGNAL_ERRORS or sqlstate.startswith("45")
        self.is_transient = not signalled and (code in _TRANSIENT_ERRORS or code in _CLIENT_ERRORS)
        """Whether the error is transient: it concerns the server or the connection, and not one table."""
        self.is_lock_wait = code == _LOCK_WAIT_ERROR and not signalled
        self.row_fault: str | None = None
        """If MySQL refused the values of one row, the reason with which that row's change is rejected."""
        if signalled:
            self.row_fault = f"the target refused the row: a trigger raised an error, MySQL error {code}"
        elif code in _ROW_FAULTS:
            subject = _COLUMN_OR_KEY_NAME.search(text)
            named = f' ("{subject[subject.lastindex or 0]}")' if subject else ""
            self.row_fault = f"the target refused the row: {_ROW_FAULTS[code]}{named}, MySQL error {code}"
        constraint = _CONSTRAINT_NAME.search(text) if code in (1451, 1452) and not signalled else None
        self.constraint = constraint and constraint[1]
        """The foreign key that the row breaks, if MySQL has named it."""
        quotable = not signalled and (code in _QUOTABLE_ERRORS or code in _CLIENT_ERRORS)
        super().__init__(f"MySQL at {address} gave error {code}{f': {text}' if quotable else ''}")


class WithEmptyLabels(str):
    """An INSERT or UPDATE of one row that stores the empty value in the ENUM `columns`, which strict mode refuses."""

    __slots__ = ("columns",)
    columns: Sequence[str]

    def __new__(cls, sql: str, columns: Sequence[str]) -> Self:
        self = super().__new__(cls, sql)
        self.columns = columns
        return self


class MySQL:
    """One connection, in autocommit mode and at READ COMMITTED. It returns values as MySQL sends them."""

    def __init__(self, connection: Any, address: str) -> None:
        self._connection = connection
        self._address = address
        self.max_packet_bytes = 0
        self.folds_names = False
        """Whether the server has lower_case_table_names set, as on Windows."""

    @classmethod
    async def connect(cls, dsn: str) -> Self:
        """Connects to `mysql://user:password@host:port` over TLS.

        `?ssl_ca=FILE` verifies the server's certificate, and `?ssl=off` turns TLS off.
        """
        try:
            parts = urlsplit(dsn)
            host, port = parts.hostname, parts.port or 3306
        except ValueError:
            host = None
        # A bare /, ? or # in a password ends the address early, and a part of the password would be taken for the host.
        if not host or parts.scheme != "mysql" or "@" in parts.path + parts.query.partition("=")[0] + parts.fragment:
            raise InvalidInputError(
                "Write a MySQL address as mysql://user:password@host:port, with the password percent-encoded: "
                "%40 for @, %2F for /, and so on."
            )
        options = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        address = f"{host}:{port}"
        tls = None if options.get("ssl") == "off" else _tls_context(options)
        try:
            # The driver's own timeout covers neither the greeting nor the login.
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await asyncmy.connect(
                    host=host,
                    port=port,
                    user=unquote(parts.username or ""),
                    password=unquote(parts.password or ""),
                    ssl=tls,
                    # Without TLS, the first login after each start of MySQL encrypts the password with its public key.
                    allow_public_key_retrieval=tls is None,
                    charset="utf8mb4",
                    use_unicode=False,
                    conv={},
                    autocommit=True,
                    init_command=_SESSION_SQL,
                    max_allowed_packet=1 << 30,
                )
        except TimeoutError:
            raise MySQLError(address, 2003, f"it did not finish the login within {_CONNECT_SECONDS} s") from None
        except (DriverError, OSError, EOFError) as error:
            raise _wrap_driver_error(address, error) from None
        self = cls(connection, address)
        ((packet_bytes, folding),) = await self.texts("SELECT @@max_allowed_packet, @@lower_case_table_names")
        self.max_packet_bytes, self.folds_names = int(packet_bytes), folding != "0"
        return self

    def close(self) -> None:
        self._connection.close()

    async def rows(self, sql: str) -> Sequence[RawRow]:
        """Runs one statement or several, and returns the first one's rows as MySQL sent them."""
        # A character takes at most four bytes, so only a long statement is encoded to be measured.
        if len(sql) * 4 > self.max_packet_bytes > 0 and len(sql.encode()) + 1024 > self.max_packet_bytes:
            raise HawserError(f"A row needs a larger max_allowed_packet in MySQL at {self._address}. Set it to 64M")
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                await self._connection.query(sql)
                rows: Sequence[RawRow] = self._connection._result.rows or ()
                while self._connection._result.has_next:
                    await self._connection.next_result()
                return rows
        except (DriverError, OSError, EOFError) as error:
            raise _wrap_driver_error(self._address, error) from None

    @asynccontextmanager
    async def foreign_keys(self, checked: bool) -> AsyncIterator[None]:
        """Turns foreign key checks off inside the block, unless `checked` is true."""
        if checked:
            yield
            return
        await self.rows("SET foreign_key_checks = 0")
        try:
            yield
        finally:
            await self.rows("SET foreign_key_checks = 1")

    async def texts(self, sql: str) -> list[tuple[str, ...]]:
        """Runs a query and returns its cells as text, with "" for NULL."""
        return [tuple((cell or b"").decode(errors="replace") for cell in row) for row in await self.rows(sql)]

    async def run(self, statements: Iterable[str]) -> None:
        """Runs statements in order, many in each round trip. Stops at the first that fails."""
        for is_lenient, group in groupby(statements, lambda statement: isinstance(statement, WithEmptyLabels)):
            if is_lenient:
                for statement in group:
                    await self._run_leniently(cast("WithEmptyLabels", statement))
            else:
                for packet in bundles(group):
                    await self.rows(";".join(packet))

    async def _run_leniently(self, statement: WithEmptyLabels) -> None:
        """Runs a statement without strict mode. Undoes it and raises if MySQL warns of more than the empty labels."""
        verb, _, clauses = statement.partition(" ")
        await self.rows(f"SAVEPOINT hawser_lenient; {verb} /*+ SET_VAR(sql_mode = '{_LENIENT_MODE}') */ {clauses}")
        warnings = [(int(code), text) for _, code, text in await self.texts("SHOW WARNINGS")]
        if len(warnings) > len(statement.columns):
            await self.rows("ROLLBACK TO hawser_lenient")
            others = (
                (code, text) for code, text in warnings if not any(f"'{name}'" in text for name in statement.columns)
            )
            raise MySQLError(self._address, *next(others, warnings[0]))


def _tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """Builds the TLS context. `ssl_check_host=off` exists because MySQL's self-made certificate names no host."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = "ssl_ca" in options and options.get("ssl_check_host") != "off"
    if "ssl_ca" not in options:
        tls.verify_mode = ssl.CERT_NONE
        return tls
    try:
        tls.load_verify_locations(options["ssl_ca"])
    except OSError as error:
        raise InvalidInputError(f"Cannot read the certificate in {options['ssl_ca']}: {error}") from None
    return tls


def bundles(parts: Iterable[str]) -> Iterable[list[str]]:
    """Groups statements, or parts of one, into lists of about 1 MiB of SQL, so that each list fits in a packet."""
    bundle: list[str] = []
    size = 0
    for part in parts:
        if bundle and size + len(part) > _PACKET_BYTES:
            yield bundle
            bundle, size = [], 0
        bundle.append(part)
        size += len(part)
    if bundle:
        yield bundle


def _wrap_driver_error(address: str, error: Exception) -> MySQLError:
    if isinstance(error, DriverError) and len(error.args) > 1 and isinstance(error.args[0], int):
        return MySQLError(address, error.args[0], str(error.args[1]), str(error.sqlstate or ""))
    return MySQLError(address, 2013, "the connection was lost")


class MySQLPool:
    """A pool of connections. A connection is closed after any failure, which rolls its transaction back."""

    _PING_AFTER_SECONDS = 1

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._idle: list[tuple[float, MySQL]] = []
        """The free connections, each after the time of its last use."""

    async def _acquire(self, now: float) -> MySQL:
        while self._idle:
            used_at, mysql = self._idle.pop()
            try:
                if now - used_at > self._PING_AFTER_SECONDS:
                    await mysql.rows("DO 1")
                return mysql
            except MySQLError:
                mysql.close()
        return await MySQL.connect(self._dsn)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[MySQL]:
        now = asyncio.get_running_loop().time
        mysql = await self._acquire(now())
        try:
            yield mysql
        except BaseException:
            mysql.close()
            raise
        self._idle.append((now(), mysql))

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
