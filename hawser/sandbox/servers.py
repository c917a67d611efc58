"""Sets up each kind of process in the sandbox, and builds its command line."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hawser.sandbox.class_archive import ClassArchive
from hawser.sandbox.layout import DATABASE, Layout, write_private
from hawser.sandbox.process import LaunchSpec, Process
from hawser.sandbox.toolchain import CDC, Toolchain, fetch_mysql

HAWSER = (sys.executable, "-P", "-m", "hawser.cli")
HAWSER_SHIP = (sys.executable, "-P", "-m", "ship_agent")
_NOBODY = 65534
# PostgreSQL refuses to run as root. As nobody, it still has to reach folders that only root may enter.
_AS_NOBODY = (
    f"setpriv --reuid={_NOBODY} --regid={_NOBODY} --clear-groups --securebits=+no_setuid_fixup"
    " --inh-caps=+dac_override --ambient-caps=+dac_override"
).split()


@dataclass(frozen=True)
class ServerRecipe:
    """The recipe for one process of the sandbox, which the process's name selects."""

    layout: Layout
    tools: Toolchain
    process: Process

    def prepare_launch(self) -> LaunchSpec:
        """Does the set-up that the process still needs, and returns how to start it."""
        self.process.folder.mkdir(parents=True, exist_ok=True)
        kinds: dict[str, Callable[[], LaunchSpec]] = {
            "mysql": self._mysql,
            "kafka": self._kafka,
            "capture": self._capture,
            "postgres": self._postgres,
            "temporal": self._temporal,
            "link": self._link,
            "client": lambda: LaunchSpec(
                [*HAWSER_SHIP, "run", "--config", self.layout.config(self._site)], "has started"
            ),
        }
        return kinds.get(self._kind, self._role)()

    @property
    def _site(self) -> str:
        return self.process.name.partition("/")[0]

    @property
    def _kind(self) -> str:
        return self.process.name.partition("/")[2]

    def _port(self, suffix: str = "") -> int:
        return self.layout.port(self.process.name + suffix)

    def _data_folder(self, make: Callable[[Path], None]) -> Path:
        """Returns the server's data folder, which `make` fills the first time. An interrupted set-up starts afresh."""
        data, draft = self.process.folder / "data", self.process.folder / "data.new"
        if not data.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(0o700)
            make(draft)
            draft.rename(data)
        return data

    def _mysql(self) -> LaunchSpec:
        series = self.layout.mysql_series(self._site)
        mysqld = [str(fetch_mysql(series) / "mysqld"), "--no-defaults"]
        if os.geteuid() == 0:
            mysqld.append("--user=root")
        mysqld += ["--character-set-server=utf8mb4", "--collation-server=utf8mb4_0900_ai_ci"]
        mysqld.append("--binlog-row-metadata=FULL")
        if series != "8.0":
            mysqld.append("--mysql-native-password=ON")
        mysqld += [f"--{option}" for option in self.layout.mysql_options]

        def initialise(data: Path) -> None:
            root, app = (self.layout.secret(f"{self._site}/{user}") for user in ("root", "app"))
            script = self.process.folder / "first.sql"
            write_private(
                script,
                f"ALTER USER root@localhost IDENTIFIED BY '{root}';\n"
                f"CREATE DATABASE {DATABASE} CHARACTER SET utf8mb4;\n"
                # With this plug-in, a person's MySQL client needs neither TLS nor RSA to sign in.
                f"CREATE USER app IDENTIFIED WITH mysql_native_password BY '{app}';\n"
                f"GRANT ALL ON {DATABASE}.* TO app;\n",
            )
            self.process.run_setup([*mysqld, "--initialize-insecure", f"--datadir={data}", f"--init-file={script}"])
            script.unlink()

        data = self._data_folder(initialise)
        (data / "mysql.sock.lock").unlink(missing_ok=True)
        options = "--bind-address=127.0.0.1 --socket=mysql.sock --mysqlx=OFF --performance-schema=OFF"
        options += " --log-bin-trust-function-creators=1 --secure-file-priv=NULL"
        return LaunchSpec(
            [*mysqld, f"--datadir={data}", f"--port={self._port()}", *options.split()], "ready for connections"
        )

    def _java(self, heap: str, ready: str, **variables: object) -> LaunchSpec:
        variables["kafka_port"] = self.layout.port(f"{self._site}/kafka")
        archive = ClassArchive(self.tools, self._kind, self.process.folder)
        options = [f"@{CDC / 'jvm.options'}", f"-Xmx{heap}", archive.java_option, "-cp", self.tools.classpath]
        return LaunchSpec(
            [self.tools.java, *options, "hawser.capture.Launch", self._kind],
            ready,
            {f"HAWSER_{name.upper()}": str(value) for name, value in variables.items()},
        )

    def _kafka(self) -> LaunchSpec:
        return self._java("512m", "Kafka Server started", controller_port=self._port("/controller"))

    def _capture(self) -> LaunchSpec:
        return self._java(
            "1g",
            "Connected to 127.0.0.1",
            connect_port=self._port(),
            mysql_port=self.layout.port(f"{self._site}/mysql"),
            server_id=self._port(),
            databases=DATABASE,
            capture_password=self.layout.secret(f"{self._site}/hawser_capture"),
        )

    def _postgres(self) -> LaunchSpec:
        as_user = _AS_NOBODY if os.geteuid() == 0 else []

        def initialise(data: Path) -> None:
            password = self.process.folder / "password"
            write_private(password, self.layout.secret("postgres/postgres"))
            if as_user:
                os.chown(data, _NOBODY, _NOBODY)
            options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
            self.process.run_setup([*as_user, self.tools.shore_bin / "initdb", *options, f"--pwfile={password}", data])
            password.unlink()

        data = self._data_folder(initialise)
        (data / "postmaster.pid").unlink(missing_ok=True)
        options = ["-D", str(data), "-h", "127.0.0.1", "-p", str(self._port()), "-k", ""]
        return LaunchSpec([*as_user, self.tools.shore_bin / "postgres", *options], "ready to accept connections")

    def _temporal(self) -> LaunchSpec:
        ports = {"port": "", "ui-port": "/ui", "http-port": "/http", "metrics-port": "/metrics"}
        options = [f"--{option}={self._port(suffix)}" for option, suffix in ports.items()]
        options += ["--ip=127.0.0.1", "--db-filename=temporal.sqlite", "--sqlite-pragma=journal_mode=WAL"]
        # Temporal's single SQLite connection limits its speed, so more threads would only wake each other.
        runtime = {"GOMAXPROCS": "1", "GOGC": "400"}
        return LaunchSpec([self.tools.shore_bin / "temporal", "server", "start-dev", *options], "Metrics:", runtime)

    def _link(self) -> LaunchSpec:
        ports = (self._port(), self.layout.port("shore/gateway"), self._port("/control"))
        return LaunchSpec([sys.executable, "-P", "-m", "hawser.sandbox.link", *map(str, ports)], "has started")

    def _role(self) -> LaunchSpec:
        ready = "has started" if self._kind == "worker" else "Uvicorn running"
        return LaunchSpec([*HAWSER, "serve", self._kind, "--config", self.layout.config(self._site)], ready)
