"""Runs each case under each engine in a process of its own, and prints the figures."""

import argparse
import json
import os
import subprocess
import sys

from . import report
from .cases import CASES, ENGINES


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m cluster_bench", description="One training step on simulated clusters."
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(CASES)}")
    add("--engine", action="append", choices=ENGINES, help="may be repeated; all by default")
    add("--options", type=json_object, default={}, help="JSON, for each call of both engines")
    add("--root-options", type=json_object, default={}, help="JSON, for mfsdp's root alone")
    add("--layers", type=positive, help="replaces the model's number of blocks")
    add("--profile", action="store_true", help="show where each step's time and memory go")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--time-limit", type=positive, default=600, help="seconds for each process; 600 by default")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.cases if each not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    arguments.engine = [each for each in ENGINES if each in (arguments.engine or ENGINES)]
    if arguments.root_options and "mfsdp" not in arguments.engine:
        parser.error("--root-options is for mfsdp; add --engine mfsdp")
    if arguments.options and arguments.engine == ["floor"]:
        parser.error("the floor takes no --options; add another --engine")
    return arguments


def json_object(text):
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("give a JSON object, such as '{\"name\": 8}'")
    return value


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def run(case, engine, arguments):
    row = {"case": case, "engine": engine}
    shared = ("layers", "options", "root_options", "profile")
    job = row | {name: getattr(arguments, name) for name in shared}
    try:
        done = subprocess.run(
            [sys.executable, "-m", "cluster_bench.rank", json.dumps(job)],
            env=os.environ | {"SIMULATED_GPU_DRY": "1"},
            capture_output=True,
            text=True,
            timeout=arguments.time_limit,
        )
    except subprocess.TimeoutExpired:
        return row | {"error": f"not done in {arguments.time_limit} s; raise --time-limit"}
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        last_lines = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
        return row | {"error": last_lines[0].removeprefix("[rank0]: ")}
    return row | json.loads(done.stdout.splitlines()[-1])


def rows_of(case, arguments):
    rows = {engine: run(case, engine, arguments) for engine in arguments.engine}
    ours, theirs = rows.get("mfsdp", {}), rows.get("fsdp2", {})
    if "seconds" in ours and "seconds" in theirs:
        ours["speed_up"] = theirs["seconds"] / ours["seconds"]
        ours["peak_ratio"] = ours["peak_bytes"] / theirs["peak_bytes"]
    return list(rows.values())


def main():
    arguments, rows = parse_arguments(), []
    if not arguments.json:
        print(report.HEADER)
    for case in arguments.cases or CASES:
        new = rows_of(case, arguments)
        rows += new
        if not arguments.json:
            print(*map(report.line, new), sep="\n", flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        for row in rows:
            if "profile" in row:
                print(*report.profile_lines(row), sep="\n")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
