"""Evaluates the SQL expressions that reach the simulated MySQL, by translating them to Python."""

import re
from functools import lru_cache

_SQL_TO_PYTHON = {
    "=": "==",
    "AND": " and ",
    "OR": " or ",
    "IS": " is ",
    "NOT": " not ",
    "TRUE": "True",
    "NULL": "None",
    "`": "",
    "LAST_INSERT_ID": "",
}
_EXISTS = re.compile(r"EXISTS \(SELECT 1 FROM (\S+) AS \w+ WHERE \w+\.`(\w+)` = (`\w+`)\)")
_IN_SELECT = re.compile(r" IN \(SELECT `(\w+)` FROM (\S+) WHERE ")


def evaluate(sql, row, rows_of=None):
    """Returns an expression's value for a row. `rows_of` returns the rows of a table that a subquery can see."""

    def subquery(table, column, where):
        return {other[column] for other in rows_of(table) if evaluate(where, other, rows_of)} - {None}

    code, subqueries = _compile(sql)
    return eval(code, {"subquery": lambda number: subquery(*subqueries[number])}, row)


@lru_cache(maxsize=10_000)
def _compile(sql):
    """Returns the compiled expression, and the table, column and condition of each of its subqueries."""
    subqueries = []

    def call(table, column, where="TRUE"):
        subqueries.append((table.replace("`", ""), column, where))
        return f" in subquery({len(subqueries) - 1})"

    def translate(match):
        return f"bytes.fromhex({match[1]})" if match[1] else _SQL_TO_PYTHON.get(match[0], match[0])

    # A column's name needs no table here, because only an EXISTS refers to an outer row.
    sql = re.sub(r"`\w+`\.`\w+`\.", "", sql)
    while match := _IN_SELECT.search(sql):
        end = _closing_parenthesis(sql, match.end())
        sql = sql[: match.start()] + call(match[2], match[1], sql[match.end() : end]) + sql[end + 1 :]
    sql = _EXISTS.sub(lambda match: match[3] + call(match[1], match[2]), sql)
    sql = re.sub(r" IN \((.*?)\)", r" in (\1,)", sql)
    python = re.sub(r"x('\w*')|'[^']*'|[<>]?=|`|[A-Z_]+", translate, sql).strip()
    return compile(python, "sql", "eval"), subqueries


def _closing_parenthesis(sql, start):
    """Returns the index of the parenthesis that closes the one which is open at `start`."""
    depth = 1
    for index in range(start, len(sql)):
        if not (depth := depth + (sql[index] == "(") - (sql[index] == ")")):
            return index
    raise SyntaxError(sql)
