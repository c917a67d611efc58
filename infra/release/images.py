"""Builds the three images: ship, shore and cdc."""

import platform
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hawser.sandbox.toolchain import fetch_toolchain, print_progress
from infra.release.archives import Image
from infra.release.engines import Engine, run

INFRA = Path(__file__).parents[1]
_RECIPE = INFRA / "images/Containerfile"
BASE = re.findall(r"^ARG BASE=(.*)", _RECIPE.read_text(), re.MULTILINE)[0]
_GLIBC_MINOR = 36


def _gather_wheels(folder: Path) -> None:
    """Downloads and builds the wheels here, since the image build lacks the machine's mirror and certificates."""
    pip = (sys.executable, "-m", "pip")
    machine = platform.machine()
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 16, -1))]
    options = ["--no-deps", "--require-hashes", "--only-binary=:all:", "--python-version=3.11"]
    options += [f"--platform={tag}_{machine}" for tag in platforms]
    run(*pip, "download", *options, "--dest", folder, "--requirement", INFRA.parent / "requirements.lock")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, INFRA.parent)


def build_images(engine: Engine, base: str) -> dict[str, Image]:
    base = engine.obtain_base(base)
    images = {}
    with TemporaryDirectory(prefix="hawser-images-") as folder:
        context = Path(folder, "context")
        for name in ("cdc", "images"):
            shutil.copytree(INFRA / name, context / name)
        shutil.copytree(fetch_toolchain().jars, context / "jars", ignore=shutil.ignore_patterns("*.p12", "*.xml"))
        _gather_wheels(context / "wheels")
        for target in ("ship", "shore", "cdc"):
            print_progress(f"Building hawser-{target} with {engine.name} ...")
            saved = Path(folder, f"{target}.tar")
            engine.build(_RECIPE, context, base, target, saved)
            images[target] = Image.read(saved)
    return images
