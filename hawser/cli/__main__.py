"""Starts the command, if its libraries are installed: a ship's environment has only the ship client's."""

import atexit
import gc
import sys
from importlib.util import find_spec


def run() -> None:
    if not find_spec("temporalio"):
        sys.exit('This installation has only hawser-ship. For hawser, run in a clone: pip install ".[shore]"')
    # Imports make many objects and little garbage, so collecting during them, or at the exit, only costs time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from hawser.cli.main import main

    main(prog_name="hawser")


if __name__ == "__main__":
    run()
