"""Reads a YAML rule file, and finds the line in the file that a problem refers to."""

from contextlib import suppress
from dataclasses import dataclass, field

import yaml

from hawser.core.base.errors import InvalidInputError, Problem, RulePath, RulesRefusedError
from hawser.core.base.units import format_size
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.rules import Rule

MAX_FILE_BYTES = 2 << 20
MAX_DEPTH = 64
MAX_ITEMS = 500_000
_NULL = ("", "~", "null", "Null", "NULL")


@dataclass
class RuleSource:
    """A rule file that has been read: its name, its rules, and the line of each key and list item."""

    name: str
    rules: list[Rule] = field(default_factory=list)
    _lines: dict[RulePath, int] = field(default_factory=dict)
    _item_count: int = 0

    @classmethod
    def read(cls, name: str, content: bytes) -> "RuleSource":
        """Parses and validates a rule file. An InvalidInputError gives each mistake with its line."""
        source = cls(name)
        document = source._convert(source._compose(content), (), 0)
        try:
            source.rules = parse_rules(document)
        except RulesRefusedError as error:
            raise InvalidInputError(
                "\n".join(source._with_line(item.path, str(item)) for item in error.problems)
            ) from None
        return source

    def locate(self, problem: Problem) -> str:
        """Returns a problem's text with the file's name and line in front. Its path starts inside its rule."""
        index = next((index for index, rule in enumerate(self.rules) if rule.name == problem.rule), None)
        return str(problem) if index is None else self._with_line(("rules", index, *problem.path), str(problem))

    def _with_line(self, path: RulePath, message: str) -> str:
        """Returns the message with the line of `path` in front, or of its nearest parent that is in the file."""
        path = tuple(part.lower() if isinstance(part, str) else part for part in path)
        line = next((self._lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self._lines), 1)
        return f"{self.name}:{line}: {message}"

    def _error_at(self, line: int, message: str) -> InvalidInputError:
        """Returns the error for a line that is counted from 0, as PyYAML counts it."""
        return InvalidInputError(f"{self.name}:{line + 1}: {message}")

    def _compose(self, content: bytes) -> yaml.Node:
        """Parses the file into YAML nodes, which know their lines."""
        if len(content) > MAX_FILE_BYTES:
            raise self._error_at(0, f"the file is larger than {format_size(MAX_FILE_BYTES)}. Split it.")
        self._check_limits(content)
        try:
            # BaseLoader leaves every scalar as text: 007, no and 22:00 then mean what the column's type says.
            node: yaml.Node | None = yaml.compose(content, yaml.BaseLoader)
        except yaml.reader.ReaderError as error:
            if error.encoding == "unicode":
                line = content.partition(chr(error.character).encode())[0].count(b"\n")
                raise self._error_at(line, f"delete the control character U+{error.character:04X}.") from None
            line = content.count(b"\n", 0, error.position)
            raise self._error_at(line, "the file is not UTF-8 text. Save it as UTF-8.") from None
        except yaml.MarkedYAMLError as error:
            cause = " ".join(filter(None, (error.context, error.problem)))
            advice = "Indent with spaces, not tabs." if "\\t" in cause else "Check indentation, colons and brackets."
            line = error.problem_mark.line if error.problem_mark else 0
            if "\N{NO-BREAK SPACE}".encode() in content:
                advice += " The file has no-break spaces, which YAML does not take for spaces."
            raise self._error_at(line, f"this is not valid YAML: {cause}. {advice}") from None
        except RecursionError:
            raise self._error_at(0, f"the file nests deeper than {MAX_DEPTH} levels.") from None
        if node is None:
            raise self._error_at(0, 'the file is empty. It must start with "rules:".')
        return node

    def _check_limits(self, content: bytes) -> None:
        """Checks the limits on depth and items with libyaml, before anything is built.

        Syntax errors are left to the slower reader that follows, which explains them better.
        """
        depth = 0
        with suppress(yaml.YAMLError):
            for count, event in enumerate(yaml.parse(content, yaml.CBaseLoader)):
                if isinstance(event, yaml.CollectionStartEvent):
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    depth -= 1
                if depth > MAX_DEPTH or count > MAX_ITEMS:
                    message = f"the file nests deeper than {MAX_DEPTH} levels, or has over {MAX_ITEMS:,} items."
                    raise self._error_at(event.start_mark.line if event.start_mark else 0, message)

    def _convert(self, node: yaml.Node, path: RulePath, depth: int) -> object:
        """Converts a YAML node to dicts, lists and text, with aliases written out, and records the lines."""
        self._item_count += 1
        if depth > MAX_DEPTH or self._item_count > MAX_ITEMS:
            limits = f"{MAX_DEPTH} levels or {MAX_ITEMS:,} items"
            raise self._error_at(node.start_mark.line, f"with its aliases written out, the file exceeds {limits}.")
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULL else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        return self._convert_mapping(node, path, depth)

    def _convert_mapping(self, node: yaml.Node, path: RulePath, depth: int) -> dict[str, object]:
        """Converts a YAML mapping. Its own keys take precedence over those that it merges in with `<<`."""
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error_at(key.start_mark.line, "a key must be a plain name.")
            if key.value in own:
                raise self._error_at(key.start_mark.line, f'the key "{key.value}" appears twice. Keep one.')
            self._lines[*path, key.value.lower()] = key.start_mark.line + 1
            value = self._convert(item, (*path, key.value.lower()), depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own
