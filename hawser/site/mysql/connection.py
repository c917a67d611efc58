"""A connection to a business server. Its errors never repeat a message of MySQL's that could quote a value."""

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

_LENIENT_MODE = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES"
# Zero and impossible dates pass, as they did on the source; everything else that would be altered is an error.
# A worker that freezes with locks held is cut off after wait_timeout.
_SESSION = f"""
SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,{_LENIENT_MODE}',
    foreign_key_checks = 1, unique_checks = 1, sql_safe_updates = 0, sql_select_limit = DEFAULT,
    innodb_lock_wait_timeout = 3, lock_wait_timeout = 3, wait_timeout = 60,
    transaction_isolation = 'READ-COMMITTED', @hawser_applying = 1
"""
_CONNECT_SECONDS = 20
_QUERY_TIMEOUT_SECONDS = 300
_PACKET_BYTES = 1 << 20
_PASSING = frozenset({0, 1040, 1053, 1213, 1290, 1317, 1836, 4031})
_LOCK_WAIT_ERROR = 1205
DUPLICATE_ERRORS = frozenset({1022, 1062, 1586, 1859})
NO_PARENT_ERRORS = frozenset({1216, 1452})
FOREIGN_KEY_ERRORS = frozenset({1216, 1217, 1451, 1452, 1761, 1762})
# Errors whose text names only accounts, tables and columns.
_QUOTABLE = frozenset(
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
# Anchored at the end: a value may hold the same words.
_SUBJECT = re.compile(r"for (?:column|key) '([^']+)'(?: at row \d+)?\Z|\A(?:Column|Check constraint) '([^']+)'")


class MySQLError(HawserError):
    def __init__(self, where: str, code: int, text: str, sqlstate: str = "") -> None:
        self.code = code
        # A trigger's SIGNAL chooses its own number and text.
        signalled = code in (1643, 1644) or sqlstate.startswith("45")
        self.passing = not signalled and (code in _PASSING or 2000 <= code < 3000)
        """About the server or the connection, not about one table."""
        self.is_lock_wait = code == _LOCK_WAIT_ERROR and not signalled
        self.row_fault: str | None = None
        if signalled:
            self.row_fault = f"the target refused the row: a trigger raised an error, MySQL error {code}"
        elif code in _ROW_FAULTS:
            subject = _SUBJECT.search(text)
            named = f' ("{subject[subject.lastindex or 0]}")' if subject else ""
            self.row_fault = f"the target refused the row: {_ROW_FAULTS[code]}{named}, MySQL error {code}"
        quotable = not signalled and (code in _QUOTABLE or 2000 <= code < 3000)
        super().__init__(f"MySQL at {where} gave error {code}{f': {text}' if quotable else ''}")


class WithEmptyLabels(str):
    """An INSERT or UPDATE of one row that stores the empty value of those ENUM columns, which strict mode refuses."""

    __slots__ = ("columns",)
    columns: Sequence[str]

    def __new__(cls, sql: str, columns: Sequence[str]) -> Self:
        self = super().__new__(cls, sql)
        self.columns = columns
        return self


class MySQL:
    def __init__(self, connection: Any, where: str) -> None:
        self._connection = connection
        self._where = where
        self.max_packet_bytes = 0
        self.folds_names = False
        """The server has lower_case_table_names set, as on Windows."""

    @classmethod
    async def connect(cls, dsn: str) -> Self:
        """`mysql://user:password@host:port`, over TLS. `?ssl_ca=FILE` verifies the server, and `?ssl=off` is plain."""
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
        where, tls = f"{host}:{port}", None if options.get("ssl") == "off" else _tls(options)
        try:
            # The driver's own limit covers neither the greeting nor the login.
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await asyncmy.connect(
                    host=host,
                    port=port,
                    user=unquote(parts.username or ""),
                    password=unquote(parts.password or ""),
                    ssl=tls,
                    # Without TLS, the first login after each start of MySQL encrypts the password with that key.
                    allow_public_key_retrieval=tls is None,
                    charset="utf8mb4",
                    use_unicode=False,
                    conv={},
                    autocommit=True,
                    init_command=_SESSION,
                    max_allowed_packet=1 << 30,
                )
        except TimeoutError:
            raise MySQLError(where, 2003, f"it did not finish the login within {_CONNECT_SECONDS} s") from None
        except (DriverError, OSError, EOFError) as error:
            raise _translated(where, error) from None
        self = cls(connection, where)
        ((packet_bytes, lower_case),) = await self.texts("SELECT @@max_allowed_packet, @@lower_case_table_names")
        self.max_packet_bytes, self.folds_names = int(packet_bytes), lower_case != "0"
        return self

    def close(self) -> None:
        self._connection.close()

    async def rows(self, sql: str) -> Sequence[RawRow]:
        """Runs one statement or several, and gives the first one's rows as MySQL sent them."""
        if len(sql) * 4 > self.max_packet_bytes > 0 and len(sql.encode()) + 1024 > self.max_packet_bytes:
            raise HawserError(f"A row needs a larger max_allowed_packet in MySQL at {self._where}. Set it to 64M")
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                await self._connection.query(sql)
                rows: Sequence[RawRow] = self._connection._result.rows or ()
                while self._connection._result.has_next:
                    await self._connection.next_result()
                return rows
        except (DriverError, OSError, EOFError) as error:
            raise _translated(self._where, error) from None

    @asynccontextmanager
    async def foreign_keys(self, checked: bool) -> AsyncIterator[None]:
        if checked:
            yield
            return
        await self.rows("SET foreign_key_checks = 0")
        try:
            yield
        finally:
            await self.rows("SET foreign_key_checks = 1")

    async def texts(self, sql: str) -> list[tuple[str, ...]]:
        """Rows as text, with "" for NULL."""
        return [tuple((cell or b"").decode(errors="replace") for cell in row) for row in await self.rows(sql)]

    async def run(self, statements: Iterable[str]) -> None:
        """Many statements a round trip. Stops at the first that fails."""
        for is_lenient, run in groupby(statements, lambda statement: isinstance(statement, WithEmptyLabels)):
            for packet in () if is_lenient else bundles(run):
                await self.rows(";".join(packet))
            for statement in run:
                await self._run_leniently(cast("WithEmptyLabels", statement))

    async def _run_leniently(self, statement: "WithEmptyLabels") -> None:
        """Refuses it, as strict mode would, if it warns of more than its empty labels."""
        verb, _, rest = statement.partition(" ")
        await self.rows(f"SAVEPOINT hawser_lenient; {verb} /*+ SET_VAR(sql_mode = '{_LENIENT_MODE}') */ {rest}")
        warnings = [(int(code), text) for _, code, text in await self.texts("SHOW WARNINGS")]
        if len(warnings) > len(statement.columns):
            await self.rows("ROLLBACK TO hawser_lenient")
            others = (it for it in warnings if not any(f"'{name}'" in it[1] for name in statement.columns))
            raise MySQLError(self._where, *next(others, warnings[0]))


def _tls(options: Mapping[str, str]) -> ssl.SSLContext:
    """The certificate that MySQL makes for itself names no host, hence `ssl_check_host=off`."""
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


def bundles(pieces: Iterable[str]) -> Iterable[list[str]]:
    """Groups pieces of SQL into packets of a modest size."""
    bundle: list[str] = []
    size = 0
    for piece in pieces:
        if bundle and size + len(piece) > _PACKET_BYTES:
            yield bundle
            bundle, size = [], 0
        bundle.append(piece)
        size += len(piece)
    if bundle:
        yield bundle


def _translated(where: str, error: Exception) -> MySQLError:
    if isinstance(error, DriverError) and len(error.args) > 1 and isinstance(error.args[0], int):
        return MySQLError(where, error.args[0], str(error.args[1]), str(error.sqlstate or ""))
    return MySQLError(where, 2013, "the connection was lost")


class MySQLPool:
    """Reuses connections. One that saw any failure is closed, which rolls its transaction back."""

    _TRUSTED_SECONDS = 1

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._idle: list[tuple[float, MySQL]] = []

    async def _take(self, now: float) -> MySQL:
        while self._idle:
            used_at, mysql = self._idle.pop()
            try:
                if now - used_at > self._TRUSTED_SECONDS:
                    await mysql.rows("DO 1")
                return mysql
            except MySQLError:
                mysql.close()
        return await MySQL.connect(self._dsn)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[MySQL]:
        now = asyncio.get_running_loop().time
        mysql = await self._take(now())
        try:
            yield mysql
        except BaseException:
            mysql.close()
            raise
        self._idle.append((now(), mysql))

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
