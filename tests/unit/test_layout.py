"""The source keeps the conventions of docs/contributing.md that ruff and import-linter cannot check."""

import ast
import re
import tomllib
from collections import Counter

from tests import ROOT

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"][
    "packages"
]


def modules(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py") if path.name != "__init__.py"]


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(path.parent for path in modules(*PACKAGES, "bench", "tests"))
    assert len(sizes) > 40
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_each_class_name_is_defined_once():
    trees = (ast.parse(path.read_text("utf-8")) for path in modules(*PACKAGES, "bench"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []


def test_each_source_file_that_the_manual_or_a_docstring_names_exists():
    # The released migrations cannot be edited, so their comments are not read.
    texts = (path.read_text("utf-8") for path in (*modules(*PACKAGES), *(ROOT / "docs").rglob("*.md")))
    pattern = rf"(?<![\w/.])(?:{'|'.join((*PACKAGES, 'tests', 'bench', 'infra'))})/[\w/]+\.(?:py|sql|java)\b"
    named = {path for text in texts for path in re.findall(pattern, text)}
    assert len(named) > 40
    assert sorted(path for path in named if not (ROOT / path).exists() and "/test_" not in path) == []
