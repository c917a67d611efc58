"""Bombs: small inputs that would take much memory or time to read.

Each entry has a function that builds the input, and words that the refusal of it must contain.
"""

import msgpack
import zstandard

# The MessagePack header of a list of 20,000 items.
_LIST_OF_20_000 = b"\xdc\x4e\x20"


def _batch(body):
    """Returns the body as an encoded batch of format 1, compressed with zstd."""
    return b"HW\x01\x02" + zstandard.compress(body)


BATCHES = {
    "zeros": (lambda: _batch(bytes(1 << 28)), "more than 32 MiB"),
    "lists": (lambda: _batch(b"\xdc\x03\x00" + (_LIST_OF_20_000 + b"\x91\x00" * 20_000) * 768), "values"),
    "values": (lambda: _batch(b"\xdc\x06\x00" + (_LIST_OF_20_000 + b"\x00" * 20_000) * 1536), "values"),
    "texts": (lambda: _batch(b"\xdc\x02\x00" + (_LIST_OF_20_000 + b"\xa2ab" * 20_000) * 512), "values"),
    "times": (lambda: _batch(msgpack.packb([[0] * 7, *[[5, b"", 20_000, 1, 1]] * 19_000])), "damaged"),
    "count": (lambda: _batch(msgpack.packb([[0] * 7, [1, b"", 2**40, 1, 1]])), "damaged"),
    "depth": (lambda: _batch(_LIST_OF_20_000 * 100_000), "damaged"),
    "rows": (lambda: _batch(b"\xdd\x7f\xff\xff\xff"), "damaged"),
}
RULE_FILES = {
    "size": (lambda: b"#" * (3 << 20), "larger than 2 MiB"),
    "depth": (lambda: b"rules: " + b"[" * 1_000_000, "deeper than"),
    "aliases": (
        lambda: b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [%s]\n" % (n + 1, n + 1, b"*a%d," % n * 9) for n in range(12)),
        "aliases written out",
    ),
    "items": (lambda: b"rules: [" + b"x," * 1_000_000 + b"]", "items"),
}
