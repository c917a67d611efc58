"""Fetches the servers once for all sandboxes: programs from conda-forge, Kafka and Debezium through Maven."""

import asyncio
import os
import re
import shutil
import ssl
import subprocess
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import click
import yaml
from filelock import FileLock

from hawser.core.base.errors import HawserError
from hawser.sandbox.location import cache_folder

CDC = Path(str(files("hawser"))) / "cdc"
# MySQL gets a conda prefix of its own, because its old libraries would force old versions of the other programs.
_MYSQL_RELEASES = {"8.0": "8.0.33", "8.4": "8.4.2"}
_SHORE = ("postgresql=17.10", "temporalio-cli=1.7.0")
_JDK = ("openjdk=21.0.10",)
_MAVEN = ("maven=3.9.16", *_JDK)
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


@dataclass(frozen=True)
class Toolchain:
    """The paths of the fetched programs and jars."""

    shore_bin: Path
    """The folder with the programs of PostgreSQL and Temporal."""
    java: Path
    plugin: Path
    """The folder with the capture's compiled plug-in and its settings."""
    jars: Path
    """The folder with the jars of Kafka and Debezium."""

    @property
    def classpath(self) -> str:
        """Java's class path. The jars come first, as a class archive works only if the path begins as its own did."""
        return f"{self.jars}/*:{self.plugin}"


def print_progress(text: str) -> None:
    click.echo(text, err=True)


def fetch_toolchain() -> Toolchain:
    """Fetches and compiles whatever the cache lacks, except MySQL, and returns the paths."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / "lock"):
        shore = fetch_programs("shore", _SHORE)
        java_home = _java_home()
        jars = fetch_jars((CDC / "pom.xml").read_bytes())
        sources = b"".join(path.read_bytes() for path in sorted(CDC.rglob("*")) if path.is_file())

        def compile_plugin(folder: Path) -> None:
            command: list[str | Path] = ["sh", CDC / "compile.sh", jars, folder]
            _run("compile the capture's plug-in", command, variables={"JAVA_HOME": str(java_home)})

        plugin = _cached_folder("plugin", sources, compile_plugin)
    return Toolchain(shore / "bin", java_home / "bin/java", plugin, jars)


def fetch_mysql(series: str) -> Path:
    """Fetches a release series of MySQL if the cache lacks it, and returns the folder of its programs."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / "lock"):
        specs = [f"mysql-{part}={_MYSQL_RELEASES[series]}" for part in ("server", "client")]
        return fetch_programs("mysql", specs) / "bin"


def _cached_folder(name: str, inputs: bytes, make: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for these inputs. Unless the folder is complete, `make` fills it afresh."""
    folder = cache_folder() / f"{name}-{sha256(inputs).hexdigest()[:10]}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / "complete").touch()
    return folder


def _installed_program(program: str, at_least: tuple[int, ...]) -> Path | None:
    """Returns the path of a program on this machine, if it is installed and new enough."""
    path = shutil.which(program)
    if not path:
        return None
    output = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"(?:javac|Maven) (\d+(?:\.\d+)*)", output.stdout)
    return Path(path) if version and tuple(map(int, version[1].split("."))) >= at_least else None


def _conda_channel() -> str:
    """Returns conda-forge, or the mirror of it that the machine's conda settings name."""
    condarc = Path(os.environ.get("CONDARC") or Path.home() / ".condarc")
    settings = (yaml.safe_load(condarc.read_bytes()) if condarc.is_file() else None) or {}
    mirror = (
        os.environ.get("CONDA_CHANNEL_ALIAS")
        or settings.get("custom_channels", {}).get("conda-forge")
        or settings.get("channel_alias")
    )
    return f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"


def fetch_programs(name: str, specs: Sequence[str]) -> Path:
    """Installs packages from conda-forge into the cache, once, and returns their prefix."""

    async def install(prefix: Path) -> None:
        import rattler

        print_progress(f"Fetching {', '.join(specs)} from conda-forge ...")
        try:
            records = await rattler.solve([_conda_channel()], specs, virtual_packages=rattler.VirtualPackage.detect())
            await rattler.install(records, target_prefix=prefix)
        except Exception as error:
            raise HawserError(f"Cannot fetch {specs[0]} from {_conda_channel()}: {error}") from None

    return _cached_folder(name, " ".join(specs).encode(), lambda prefix: asyncio.run(install(prefix)))


def _java_home() -> Path:
    javac = _installed_program("javac", (17,))
    return javac.resolve().parents[1] if javac else fetch_programs("jdk", _JDK) / "lib/jvm"


def fetch_jars(pom: bytes) -> Path:
    return _cached_folder("jars", pom, lambda folder: _run_maven(folder, pom, _java_home()))


def _run_maven(folder: Path, pom: bytes, java_home: Path) -> None:
    maven = _installed_program("mvn", (3, 6, 3)) or fetch_programs("maven", _MAVEN) / "bin/mvn"
    print_progress("Fetching Kafka and Debezium through Maven ...")
    options = os.environ.get("MAVEN_OPTS", "")
    if java_home.is_relative_to(cache_folder()):
        options = f"{_trust_options(folder)} {options}"
    (folder / "pom.xml").write_bytes(pom)
    command = [str(maven), "--batch-mode", "--quiet", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=."]
    # Java ignores HOME, and an account's own home may not exist.
    home = f'-Duser.home="{Path.home()}" {os.environ.get("JAVA_TOOL_OPTIONS", "")}'
    variables = {"JAVA_HOME": str(java_home), "MAVEN_OPTS": options, "JAVA_TOOL_OPTIONS": home}
    _run("fetch Kafka and Debezium", command, folder, variables)


def _trust_options(folder: Path) -> str:
    """Returns the options that make a fetched JDK trust the machine's certificates, which it does not know."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    entries = []
    for number, der in enumerate(ssl.create_default_context().get_ca_certs(binary_form=True)):
        # A few old roots break today's rules for certificates.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            entries.append(pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(der), b"%d" % number))
    if not entries:
        return ""
    (folder / "trust.p12").write_bytes(pkcs12.serialize_java_truststore(entries, NoEncryption()))
    return "-Djavax.net.ssl.trustStore=trust.p12 -Djavax.net.ssl.trustStoreType=PKCS12"


def _run(
    purpose: str, command: Sequence[str | Path], folder: Path | None = None, variables: dict[str, str] | None = None
) -> None:
    environment = os.environ | (variables or {})
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HawserError(f"Cannot {purpose}:\n{(done.stdout + done.stderr)[-3000:]}")
