"""The size of the same changes in the peers' formats, compressed as the peers send them, and without HTTP or TLS."""

import csv
import gzip
import io
from collections.abc import Iterator, Sequence
from datetime import datetime

from bench.harness.workload import Row, Workload, WrittenRow

_GZIP_LEVEL = 6
BATCH_CHANGES = 1000


def _cells(row: Row) -> list[object]:
    return [value.isoformat(" ", "milliseconds") if isinstance(value, datetime) else value for value in row.values()]


def _lines(written: WrittenRow) -> Iterator[tuple[str, list[object]]]:
    """Yields the verb and the cells of each CSV line for one change."""
    before, after = written
    if before:
        yield "old", _cells(before)
    if before and after:
        yield "update", [*_cells(after), before["id"]]
    elif after:
        yield "insert", _cells(after)
    elif before:
        yield "delete", [before["id"]]


def _gzipped_bytes(items: Sequence[bytes], head: bytes = b"") -> int:
    """Returns the size of the items when they are compressed in batches, each of which starts with `head`."""
    batches = (b"".join(items[start : start + BATCH_CHANGES]) for start in range(0, len(items), BATCH_CHANGES))
    return sum(len(gzip.compress(head + batch, _GZIP_LEVEL)) for batch in batches)


def csv_bytes(workload: Workload) -> int:
    """Returns the size of the workload's last changes in SymmetricDS's format.

    That is quoted CSV of the old and new rows, after lines that name the table and its columns.
    """
    changes = []
    for written in workload.written:
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for verb, cells in _lines(written):
            text.write(f"{verb},")
            writer.writerow(cells)
        changes.append(text.getvalue().encode())
    columns = ",".join(workload.written[-1].after or ())
    return _gzipped_bytes(changes, f"table,{workload.table}\nkeys,id\ncolumns,{columns}\n".encode())


def json_bytes(records: Sequence[bytes]) -> int:
    """Returns the compressed size of Debezium's own records, which have no schemas."""
    return _gzipped_bytes(records)
