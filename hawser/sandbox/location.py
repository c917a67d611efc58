"""Finds the folder of the sandbox, and the folder of the downloads that all sandboxes share."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def sandbox_folder() -> Path:
    return Path(os.environ.get("HAWSER_SANDBOX") or user_data_path("hawser") / "sandbox").expanduser().resolve()


def cache_folder() -> Path:
    return Path(os.environ.get("HAWSER_CACHE") or user_cache_path("hawser")).expanduser().resolve()
