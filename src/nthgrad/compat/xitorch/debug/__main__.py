"""Run a script in debug mode."""

import argparse
import runpy
import sys

from nthgrad.compat.xitorch.debug.modes import enable_debug

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    sys.argv[:] = [given.script, *given.arguments]
    with enable_debug():
        runpy.run_path(given.script, run_name="__main__")
