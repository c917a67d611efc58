"""Finds the programs that only the tests need, and fetches them from the distribution if they are missing."""

import shutil
import subprocess
import sys
from contextlib import suppress

from hawser.core.base.errors import HawserError
from hawser.sandbox.location import cache_folder
from infra.release.engines import install_missing


def chromium():
    """Returns the path of Chromium, or None for Playwright's own, which it fetches if no package can be installed."""
    # The headless shell does not draw the browser's own window, which takes more time than the console does.
    with suppress(HawserError):
        install_missing("chromium-headless-shell")
    if not (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        subprocess.run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"], check=True)
    return path


def promtool():
    """Returns the path of promtool. A fetched package is only unpacked, which needs no root and starts no server."""
    folder = cache_folder() / "promtool"
    path = shutil.which("promtool") or folder / "usr/bin/promtool"
    if not shutil.which(path):
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=False)
        # promtool has had a package of its own since Debian 13.
        if subprocess.call([*apt, "download", "promtool"], cwd=folder):
            subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", max(folder.glob("*.deb")), folder], check=True)
    return path
