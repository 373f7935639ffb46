"""Run a module with the two devices: `python -m tests.gpu.standin MODULE [ARGUMENTS]`."""

import runpy
import sys

del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
