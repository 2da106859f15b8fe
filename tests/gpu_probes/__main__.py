"""Check mfsdp on this machine's GPUs, with this Python's own torch, and write one report.

Other arguments go to pytest, which then runs only the tests of the vendor backends.
"""

import argparse
import fnmatch
import os
import subprocess
import sys
from pathlib import Path

sys.path.pop(0)  # Python put this folder there, and it is a package.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_probes import ROOT, installing
from gpu_probes.catalog import STAGES, Stage
from gpu_probes.runner import run

HELPERS = ["tests", "tests/stand_ins", "examples", "packages/mfsdp-fsdp2/tests"]


def main():
    parser = make_parser()
    options, for_pytest = parser.parse_known_args()
    only_vendor_tests = for_pytest or options.vendor == "amd"
    if only_vendor_tests and (options.only or options.report or options.patience):
        parser.error("--only, --report and --patience are for the probes, and not for pytest")
    if options.patience is not None and not options.patience > 0:
        parser.error("--patience must be a positive number")
    stages = choose(options.only, parser)
    if only_vendor_tests and not options.simulated:
        require_gpu(options.vendor)

    folders = [ROOT / name for name in HELPERS + ["tests/simulator"] * options.simulated]
    installing.prepend("PYTHONPATH", *folders)
    installing.prepend("PATH", Path(sys.executable).parent)
    if not options.installed:
        installing.install()
    sys.path[1:1] = os.environ["PYTHONPATH"].split(os.pathsep)  # Ranks inherit sys.path.
    os.environ["MFSDP_TEST_GPU"] = "simulated" if options.simulated else options.vendor
    if only_vendor_tests:
        tests = ["tests/test_vendor_devices.py", "-m", options.vendor, "-rs", *for_pytest]
        return subprocess.run([sys.executable, "-m", "pytest", *tests], cwd=ROOT).returncode
    report = options.report or Path("gpu-report.json")
    return run(stages, report, options.simulated, options.patience or 1)


def make_parser():
    parser = argparse.ArgumentParser("gpu_probes", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", action="append", metavar="NAME", help="a probe, or a pattern; may be repeated")
    add("--report", type=Path, metavar="FILE", help="(default: gpu-report.json)")
    add("--patience", type=float, metavar="FACTOR", help="multiplies every time limit")
    add("--simulated", action="store_true", help="rehearse on the simulated GPU")
    add("--installed", action="store_true", help="install nothing: this Python has mfsdp")
    add("--vendor", choices=["nvidia", "amd"], default="nvidia", help="amd runs only pytest")
    return parser


def choose(patterns, parser):
    """The stages, cut down to the probes that match and those that others depend on."""
    names = [probe.name for stage in STAGES for probe in stage.probes]
    wanted = {"machine"}
    for pattern in patterns or ["*"]:
        if not (found := fnmatch.filter(names, pattern)):
            parser.error(f"no probe matches {pattern!r}. Choose from {', '.join(names)}")
        wanted.update(found)
    if any(each.ranks > 1 and each.name in wanted for stage in STAGES for each in stage.probes):
        wanted.add("transport")
    return [
        Stage(stage.seconds, [probe for probe in stage.probes if probe.name in wanted])
        for stage in STAGES
    ]


def require_gpu(vendor):
    build = "hip" if vendor == "amd" else "cuda"
    check = f"import torch; assert torch.version.{build} and torch.cuda.is_available()"
    if subprocess.run([sys.executable, "-c", check], capture_output=True).returncode:
        raise SystemExit(
            f"{sys.executable} has no torch that finds an {vendor.upper()} GPU. Run this on a "
            "machine with one, and set PYTHON to the interpreter that you train with."
        )


if __name__ == "__main__":
    sys.exit(main())
