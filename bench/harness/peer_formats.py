"""What the same changes take in the peers' formats, compressed as they send them, and before any HTTP or TLS."""

import csv
import gzip
import io
from collections.abc import Iterator, Sequence
from datetime import datetime

from bench.harness.workload import Row, Workload, WrittenRow

_GZIP_LEVEL = 6
BATCH_CHANGES = 1000


def _cells(row: Row) -> list[object]:
    return [it.isoformat(" ", "milliseconds") if isinstance(it, datetime) else it for it in row.values()]


def _lines(written: WrittenRow) -> Iterator[tuple[str, list[object]]]:
    before, after = written
    if before:
        yield "old", _cells(before)
    if before and after:
        yield "update", [*_cells(after), before["id"]]
    else:
        yield ("insert", _cells(after)) if after else ("delete", [(before or {})["id"]])


def _gzipped(items: Sequence[bytes], head: bytes = b"") -> int:
    batches = (b"".join(items[start : start + BATCH_CHANGES]) for start in range(0, len(items), BATCH_CHANGES))
    return sum(len(gzip.compress(head + batch, _GZIP_LEVEL)) for batch in batches)


def csv_bytes(workload: Workload) -> int:
    """SymmetricDS's format: quoted CSV of old and new rows, after lines that name the table and its columns."""
    changes = []
    for written in workload.written:
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
        for verb, cells in _lines(written):
            text.write(f"{verb},")
            writer.writerow(cells)
        changes.append(text.getvalue().encode())
    columns = ",".join(workload.written[-1].after or ())
    return _gzipped(changes, f"table,{workload.table}\nkeys,id\ncolumns,{columns}\n".encode())


def json_bytes(records: Sequence[bytes]) -> int:
    """Of Debezium's own records, which have no schemas."""
    return _gzipped(records)
