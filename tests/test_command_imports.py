"""Benchmarks load only when they are run, and need no pytest."""

import subprocess
import sys

PROGRAM = """
import importlib, sys
from click.testing import CliRunner

def benchmarks():
    return [name for name in sys.modules if name.startswith("mfsdp") and "bench" in name]

packages = ("mfsdp_comm", "mfsdp_fsdp2", "mfsdp_reshard")
mains = [importlib.import_module(f"{package}._cli").main for package in packages]
for main in mains:
    assert "bench" in CliRunner().invoke(main, ["--help"]).output
assert CliRunner().invoke(mains[1], ["run", "--help"]).exit_code == 0
assert not benchmarks(), benchmarks()

for main in mains:
    for name in main.commands:
        if name.startswith("bench"):
            assert "--json" in CliRunner().invoke(main, [name, "--help"]).output, name
assert benchmarks() and "pytest" not in sys.modules
"""


def test_benchmarks_load_only_when_run():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
