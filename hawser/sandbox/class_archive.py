"""Java class data archives for Kafka and the capture, which about halve the time that they take to start."""

import subprocess
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from hawser.sandbox.toolchain import CDC, Toolchain, print_progress

_LISTING = "classes.txt"


@dataclass(frozen=True)
class ClassArchive:
    """The class archive of one kind of Java server.

    Java ignores an archive that does not match its version or its jars, so only speed depends on the archive.
    """

    tools: Toolchain
    kind: str
    folder: Path
    """The working folder of one server of that kind."""

    @property
    def _file(self) -> Path:
        java = f"{self.tools.java} {self.tools.java.stat().st_mtime}"
        return self.tools.jars.with_name(
            f"{self.tools.jars.name}-{self.kind}-{sha256(java.encode()).hexdigest()[:10]}.jsa"
        )

    @property
    def java_option(self) -> str:
        """The option that makes Java use the archive or, until there is one, list the classes that it loads."""
        return f"-XX:SharedArchiveFile={self._file}" if self._file.exists() else f"-XX:DumpLoadedClassList={_LISTING}"

    def make(self) -> None:
        """Makes the archive once for all sandboxes, from the classes that the server has listed so far."""
        listing, draft = self.folder / _LISTING, self._file.with_suffix(".new")
        with FileLock(self._file.with_suffix(".lock")):
            if self._file.exists() or not listing.exists():
                return
            print_progress(f"  archiving the classes of {self.kind}, so that it starts sooner from now on")
            # The server is still writing, so the last line may be incomplete.
            classes = listing.read_bytes().rpartition(b"\n")[0] + b"\n"
            options = ["-Xshare:dump", "-XX:SharedClassListFile=/dev/stdin", f"-XX:SharedArchiveFile={draft}"]
            command = [str(self.tools.java), f"@{CDC / 'jvm.options'}", *options, "-cp", f"{self.tools.jars}/*"]
            if not subprocess.run(command, input=classes, capture_output=True, check=False).returncode:
                draft.rename(self._file)
