"""The entry point of the `hawser` command."""

import atexit
import gc
import sys
from importlib.util import find_spec


def run() -> None:
    """Runs the command, or exits with advice if only the ship client's libraries are installed."""
    if not find_spec("temporalio"):
        sys.exit('This installation has only hawser-ship. For hawser, run in a clone: pip install ".[shore]"')
    # Imports make many objects and little garbage, so collecting during them, or at the exit, only costs time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from hawser.cli.main import main

    main(prog_name="hawser")


if __name__ == "__main__":
    run()
