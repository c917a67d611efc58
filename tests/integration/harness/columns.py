"""Every MySQL 8.0 column type, under each of its names, with its extreme values as SQL."""


def _integers(names, bits):
    """Returns the signed, unsigned and zero-filled forms of an integer type, each with its values."""
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    kinds = dict.fromkeys(names, (low, high, 0, -1, 5))
    unsigned = (0, 2**bits - 1, high + 1, 5)
    return kinds | {f"{name} UNSIGNED": unsigned for name in names} | {f"{names[0]}(3) ZEROFILL": unsigned}


def _fractions(name, values):
    """Returns a time type at each precision from 0 to 6 digits, each with the same values."""
    return {f"{name}({digits})": values for digits in range(7)}


_TEXTS = (
    "''",
    "'a '",
    "' '",
    r"'''; -- %s \\'",
    r"'\0\n\r\Z'",
    "'🚢𠮷é船'",
    "x'01'",
    "x'016278'",
    "x'EFBFBD'",
    "'NULL'",
)
_BYTES = ("''", "x'00'", "x'A1B20000'", "x'FFFE27'", "'a '", "x'0178'", "'船'")
_DOUBLES = ("0", "-0e0", "0.1", "1e-300", "4.9e-324", "1.7976931348623157e308", "-31.230416", "9007199254740993")
_FLOATS = ("0", "-0e0", "121.473701", "0.7", "16777216", "3.402823466e38", "1.175494351e-38", "-1.4e-45")
_SIXTY_FOUR = ",".join(f"'m{bit}'" for bit in range(64))
_SHAPES = {
    "POINT": "POINT(1.5 -2)",
    "LINESTRING": "LINESTRING(0 0, 1 1)",
    "POLYGON": "POLYGON((0 0, 1 0, 1 1, 0 0))",
    "MULTIPOINT": "MULTIPOINT(0 0, 1 1)",
    "MULTILINESTRING": "MULTILINESTRING((0 0, 1 1))",
    "MULTIPOLYGON": "MULTIPOLYGON(((0 0, 1 0, 1 1, 0 0)))",
    "GEOMETRYCOLLECTION": "GEOMETRYCOLLECTION EMPTY",
    "GEOMETRY": "POINT(31.230416 21.473701)",
}

# For each family of types: each column type, with the values to try in it.
FAMILIES = {
    "integers": {
        **_integers(["TINYINT", "INT1"], 8),
        **_integers(["SMALLINT", "INT2"], 16),
        **_integers(["MEDIUMINT", "INT3", "MIDDLEINT"], 24),
        **_integers(["INT", "INTEGER", "INT4"], 32),
        **_integers(["BIGINT", "INT8"], 64),
        **dict.fromkeys(("BOOL", "BOOLEAN", "TINYINT(1)"), (0, 1, 5, -128)),
        **{f"BIT({bits})": (0, 1, 2**bits - 1, 2 ** (bits - 1)) for bits in (1, 7, 8, 12, 33, 64)},
        "YEAR": (0, 1901, 2000, 2155),
    },
    "fractions": {
        "DECIMAL(65,30)": ("9" * 35 + "." + "9" * 30, "-0." + "0" * 29 + "1", 0, 100, "1.10"),
        "DECIMAL(65,0)": ("9" * 65, "-" + "9" * 65, 0, 1000),
        "DECIMAL(6,2) ZEROFILL": (0, "1.50", "9999.99"),
        **dict.fromkeys(("DECIMAL", "NUMERIC(5)", "DEC(4,1)", "FIXED(9,3)"), (0, -10, 999)),
        **dict.fromkeys(("FLOAT", "FLOAT(24)", "FLOAT4"), _FLOATS),
        **dict.fromkeys(("DOUBLE", "DOUBLE PRECISION", "REAL", "FLOAT(25)", "FLOAT8"), _DOUBLES),
        **dict.fromkeys(("FLOAT(7,2)", "DOUBLE(10,4)"), (0, "99999.99", "-0.01", "12.34")),
    },
    "times": {
        "DATE": (
            "'0001-01-01'",
            "'9999-12-31'",
            "'0000-00-00'",
            "'2020-00-15'",
            "'2020-02-30'",
            "'1582-10-10'",
            "'0000-01-01'",
        ),
        **_fractions(
            "DATETIME",
            (
                "'0001-01-01 00:00:00'",
                "'9999-12-31 23:59:59.499999'",
                "'0000-00-00 00:00:00'",
                "'2020-02-30 01:02:03.000001'",
                "'2024-03-31 02:30:00.5'",
                "'1969-12-31 23:59:59.123456'",
                "'1970-01-01 00:00:00'",
            ),
        ),
        **_fractions(
            "TIMESTAMP", ("FROM_UNIXTIME(1)", "FROM_UNIXTIME(2147483647.499999)", "0", "'2024-10-27 02:30:00.000001'")
        ),
        **_fractions(
            "TIME",
            (
                "'-838:59:59'",
                "'838:59:59'",
                "0",
                "'-00:00:00.375'",
                "'-01:00:00.000001'",
                "'300:15:00.290029'",
                "'1:2:3.999'",
            ),
        ),
    },
    "strings": {
        **dict.fromkeys(("CHAR(20)", "CHAR(255)", "VARCHAR(20)", "VARCHAR(300)", "VARCHAR(20) BINARY"), _TEXTS),
        **dict.fromkeys(("TINYTEXT", "TEXT", "MEDIUMTEXT", "LONGTEXT", "LONG VARCHAR", "TEXT(10)"), _TEXTS),
        **dict.fromkeys(("NCHAR(4)", "NATIONAL VARCHAR(4)", "CHAR(4) UNICODE"), ("''", "'船é'")),
        **dict.fromkeys(
            ("BINARY(4)", "BINARY(255)", "VARBINARY(4)", "CHAR(4) CHARSET binary", "TEXT CHARSET binary"), _BYTES
        ),
        **dict.fromkeys(("TINYBLOB", "BLOB", "MEDIUMBLOB", "LONGBLOB", "LONG VARBINARY"), _BYTES),
        "CHAR(4) ASCII": ("'é€'", "x'818D8F90'"),
        "VARCHAR(4) CHARSET utf8mb3": ("'船'", "x'EDA080'"),
        "VARCHAR(9) DEFAULT 'open'": ("DEFAULT", "'done'"),
    },
    "labels": {
        r"""ENUM('a,b', 'c\\d', 'it''s', '', '船', 'q"', 'n\nl', '2', '1', 'why?', '🚢', '⚓🚢')""": range(1, 13),
        r"SET('z', 'x\\y', 'it''s', '船', '🚢', '1')": (0, 1, 3, 12, 16, 32, 63),
        f"SET({_SIXTY_FOUR})": (0, 2**63, 2**64 - 1),
        "ENUM('船', '港') CHARSET gbk": (1, 2),
    },
    "documents": {
        "JSON": (
            "'null'",
            "'\"\"'",
            "'[]'",
            """'{"b": 1, "aa": [true, null, 1.0, -0.0], "": {"船": "🚢"}}'""",
            "JSON_ARRAY(1e15, 1e300, 1e-7, 18446744073709551615, -9223372036854775808, 9007199254740993)",
            "JSON_OBJECT('a.\"b', JSON_ARRAY(0.30000000000000004e0, 121.47370100000001e0, 2.2250738585072014e-308))",
            "CAST(0.9868011474609375e-3 AS JSON)",
            r"JSON_ARRAY('\0\n\\\"''', TIMESTAMP'2024-01-02 03:04:05.010', DATE'2024-01-02', TIME'10:00:00', x'FF00')",
            "CONCAT(REPEAT('[', 99), REPEAT(']', 99))",
            "JSON_ARRAY(REPEAT('x', 70000), 1)",
        ),
        **{
            name: (f"ST_GeomFromText('{shape}')", f"ST_GeomFromText('{shape}', 4326)")
            for name, shape in _SHAPES.items()
        },
    },
}

# Each column type that is tried as a primary key, with three distinct values.
KEYS = {
    "BIGINT UNSIGNED": (18446744073709551615, 18446744073709551614, 0),
    "DECIMAL(30,10)": ("12345678901234567890.0000000001", "12345678901234567890.0000000002", "-1.5"),
    "FLOAT": ("0.1", "121.473701", "0.7"),
    "DOUBLE": ("0.1", "1e-300", "0.30000000000000004"),
    "BIT(64)": (18446744073709551615, 18446744073709551614, 0),
    "YEAR": (0, 2000, 1901),
    "DATE": ("'0000-00-00'", "'2020-02-30'", "'2020-00-00'"),
    "DATETIME(6)": ("'0000-00-00'", "'2020-02-30 00:00:00.000001'", "'2020-01-01'"),
    "TIMESTAMP(3)": ("0", "'2024-10-27 00:30:00.001'", "'2024-10-27 01:30:00'"),
    "TIME(3)": ("'-00:00:00.375'", "'838:59:59'", "0"),
    "BINARY(4)": ("x'A1B20000'", "x'A1B200FF'", "''"),
    "VARBINARY(4)": ("x'A1'", "x'A100'", "''"),
    "CHAR(4)": ("'é'", "''", "'0'"),
    "VARCHAR(4) COLLATE utf8mb4_0900_bin": ("'a'", "'a '", "'A'"),
    "VARCHAR(4) CHARSET gbk": ("'船'", "x'A140'", "'a'"),
    "VARCHAR(4) CHARSET utf16": ("'🚢'", "'a'", "''"),
    "VARCHAR(4) CHARSET latin1": ("'é'", "x'81'", "'€'"),
    "ENUM('2', '1', '🚢')": (1, 2, 3),
    "SET('b', 'a', '3')": (3, 4, 0),
}
