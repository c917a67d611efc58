"""Installs other copies of Hawser than the one under test: a wheel, the last release, and a made-up next release."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

from hawser.core.rules.capabilities import CLIENT_LEVEL
from tests import ROOT

RELEASED_COMMIT, RELEASED_VERSION = "16c2ec5", "0.1.0"
# The rule key that only the made-up next release knows.
NEXT_KEY = "remarks"
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, status=0, **options):
    """Runs a command, asserts its exit status, and returns its standard output, or its standard error if it failed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


class Wheel:
    """A wheel that is built from a source tree, with an empty virtual environment to install it in."""

    def __init__(self, tree, folder):
        self.bin = folder / "env/bin"
        run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, tree)
        run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
        (self._file,) = folder.glob("*.whl")
        pins = [line.rstrip(" \\") for line in (tree / "requirements.lock").read_text().splitlines() if "==" in line]
        self._pins = folder / "pins.txt"
        self._pins.write_text("\n".join(pins))

    def install(self, extras=""):
        """Installs the wheel, with the dependencies at the versions that its tree has locked.

        Nothing is compiled in advance: Python compiles the few modules that get used.
        """
        options = ["--no-compile", "--constraint", self._pins]
        run(*PIP, "--python", self.bin / "python", "install", *options, f"{self._file}{extras}")


@dataclass
class Release:
    """The `hawser` and `hawser-ship` commands of one installation, pointed at one sandbox."""

    bin: Path
    sandbox: Path
    variables: dict = field(default_factory=dict)

    def run(self, program, *arguments, status=0):
        variables = os.environ | {"HAWSER_SANDBOX": str(self.sandbox)} | self.variables
        return run(self.bin / program, *arguments, status=status, env=variables, cwd=self.sandbox.parent)

    def hawser(self, *arguments, status=0):
        return self.run("hawser", *arguments, status=status)

    def json(self, *arguments):
        return json.loads(self.hawser(*arguments, "--json"))

    def ship(self, ship, *arguments, status=0):
        return self.run("hawser-ship", *arguments, "--config", self.sandbox / ship / "hawser.toml", status=status)


def this_release(sandbox):
    return Release(Path(sys.executable).parent, sandbox)


def last_release(folder, sandbox):
    """Installs the released commit from the git history, which a shallow clone does not have."""
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source")
    wheel = Wheel(folder / "source", folder)
    wheel.install("[all]")
    return Release(wheel.bin, sandbox)


def next_release(folder, sandbox):
    """Copies this source, and adds one rule key to it by the steps that docs/contributing.md gives."""
    for package in ("activities", "api", "hawser", "ship_agent", "workflows"):
        shutil.copytree(ROOT / package, folder / package)
    level = CLIENT_LEVEL + 1

    def edit(file, old, new):
        text = (folder / file).read_text("utf-8")
        assert text.count(old) == 1
        (folder / file).write_text(text.replace(old, new), "utf-8")

    edit("hawser/core/rules/rules.py", "\n    name: Name\n", f"\n    name: Name\n    {NEXT_KEY}: str = ''\n")
    edit("hawser/core/rules/capabilities.py", f"\nCLIENT_LEVEL = {CLIENT_LEVEL}\n", f"\nCLIENT_LEVEL = {level}\n")
    edit("hawser/core/rules/capabilities.py", "dict[str, int] = {", f"dict[str, int] = {{'{NEXT_KEY}': {level},")
    edit("workflows/signatures.py", "\nWORKFLOW_REVISION = ", "\nWORKFLOW_REVISION = 1 + ")
    migration = f"UPDATE facts SET body = json_set(body, '$.version', {level}) WHERE name = 'Format';\n"
    (folder / f"ship_agent/storage/migrations/{level:04}_next.sql").write_text(migration)
    return Release(Path(sys.executable).parent, sandbox, {"PYTHONPATH": str(folder)})
