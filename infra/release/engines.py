"""Builds images with Docker or buildah, and obtains their base image."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from hawser.core.base.errors import HawserError
from hawser.sandbox.toolchain import print_progress

_BOOTSTRAPPED = "localhost/hawser-base:bookworm"


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HawserError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout.strip()


def _succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True, check=False).returncode


def install_missing(*programs: str) -> None:
    """Installs the programs that are missing. Each must be in the Debian package of the same name."""
    if missing := [program for program in programs if not shutil.which(program)]:
        if os.geteuid() or not shutil.which("apt-get"):
            raise HawserError(f"This needs {' and '.join(missing)}. Install that, or run this as root on Debian.")
        print_progress(f"Installing {', '.join(missing)} ...")
        # A second apt-get would fail instead of waiting for the first.
        with FileLock("/run/lock/hawser-apt"):
            subprocess.run(["apt-get", "update", "-qq"], capture_output=True, check=False)
            run("apt-get", "install", "-qqy", "--no-install-recommends", *missing)


@dataclass(frozen=True)
class Engine:
    """The program that builds images: `docker` or `buildah`."""

    name: str

    @classmethod
    def find(cls) -> "Engine":
        if _succeeds("docker", "info"):
            return cls("docker")
        install_missing("buildah")
        return cls("buildah")

    def obtain_base(self, base: str) -> str:
        """Returns `base` if it is present or can be pulled, and otherwise an image that debootstrap makes."""
        if self._has(base) or _succeeds(self.name, "pull", base):
            return base
        print_progress(f"{base} is out of reach, so debootstrap makes the base.")
        if not self._has(_BOOTSTRAPPED):
            self._bootstrap()
        return _BOOTSTRAPPED

    def _has(self, image: str) -> bool:
        return _succeeds(self.name, "inspect", "--type=image", image)

    def _bootstrap(self) -> None:
        install_missing("debootstrap")
        with TemporaryDirectory(prefix="hawser-base-") as folder:
            run("debootstrap", "--variant=minbase", "bookworm", f"{folder}/root")
            shutil.rmtree(f"{folder}/root/var/cache/apt")
            sources = Path(folder, "root/etc/apt/sources.list")
            mirror = sources.read_text().split()[1]
            sources.write_text(f"deb {mirror} bookworm main\ndeb {mirror}-security bookworm-security main\n")
            Path(folder, "Containerfile").write_text("FROM scratch\nCOPY root /\n")
            self._build(Path(folder, "Containerfile"), Path(folder), _BOOTSTRAPPED)

    def _build(self, recipe: Path, context: Path, tag: str, *options: str) -> None:
        # OCI's own format has no place for a health check. A chroot needs no container runtime.
        buildah_options = ("--format=docker", "--layers", "--isolation=chroot") if self.name == "buildah" else ()
        run(self.name, "build", *buildah_options, *options, "--file", recipe, "--tag", tag, context)

    def build(self, recipe: Path, context: Path, base: str, target: str, saved: Path) -> None:
        """Builds one target of the recipe, and saves it in the format of `docker save`."""
        tag = f"localhost/hawser-build:{target}"
        self._build(recipe, context, tag, f"--build-arg=BASE={base}", f"--target={target}")
        if self.name == "docker":
            run("docker", "save", "--output", saved, tag)
        else:
            run("buildah", "push", tag, f"docker-archive:{saved}")
