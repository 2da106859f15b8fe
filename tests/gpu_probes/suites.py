"""The test suites that run on any GPU."""

import os
import sys

from . import ROOT
from .rank import output_of

# Verbose, so that the log names the test that hangs.
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "-p", "pytest_timeout"]


def device_tests(rank):
    ranks = {} if rank.gpu.device_count() >= 4 else {"MFSDP_TEST_RANKS": "1"}
    return run_pytest("tests/device", "-m", "not simulated", **ranks)


def vendor_tests(rank):
    return run_pytest("tests/test_vendor_devices.py", "-m", "nvidia")


def run_pytest(*arguments, **environment):
    os.chdir(ROOT)
    # The machine's own plugins are slow to load, and may not suit our pytest.
    output = output_of([*PYTEST, *arguments], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)
    tally = output.splitlines()[-1].strip("= ")
    assert "passed" in tally, f"No test ran: {tally}"
    return {"pytest": tally}
