"""The report: a JSON file that is always whole and current, and a line on screen for each probe."""

import json
import time
from collections import Counter
from datetime import datetime, timezone

FAILURES = ("failed", "timed out")
SIMULATED = "SIMULATED: a rehearsal on the CPU. No figure here was measured on a GPU."


class Report:
    def __init__(self, path, probes, simulated):
        self._path, self._started = path, time.monotonic()
        self._uncounted = {probe.name for probe in probes if not probe.counts}
        self._results = {probe.name: {"verdict": "not run"} for probe in probes}
        self._head = {
            "device": SIMULATED if simulated else "cuda",
            "simulated": simulated,
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        }
        self._note = f" {SIMULATED}" if simulated else ""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write("unfinished")
        except OSError as error:
            raise SystemExit(f"Cannot write {path}: {error}. Give --report another file.") from None
        print(f"Running {len(probes)} probes.{self._note}", flush=True)

    def has_failed(self, name):
        return self._results.get(name, {}).get("verdict") in FAILURES

    def add(self, probe, result):
        self._results[probe.name] = result | {"counts": probe.counts}
        self._write("unfinished")
        detail = result.get("reason") or json.dumps(result["figures"] or "").strip('"')
        line = f"{probe.name:<20}{self._label(probe.name):<10}{result['seconds']:>6.1f} s  {detail}"
        print(line.rstrip(), flush=True)

    def conclude(self):
        """Returns the exit status."""
        failed = [name for name in self._results if self._label(name) in FAILURES]
        self._write("failed" if failed else "passed")
        tally = Counter(map(self._label, self._results))
        print(", ".join(f"{count} {label}" for label, count in tally.items()), end=". ")
        print(f"The report is {self._path}.{self._note}")
        if failed:
            print(f"FAILED: {', '.join(failed)}")
        return int(bool(failed))

    def _label(self, name):
        is_theirs = name in self._uncounted and self.has_failed(name)
        return "recorded" if is_theirs else self._results[name]["verdict"]

    def _write(self, verdict):
        seconds = round(time.monotonic() - self._started)
        content = self._head | {"verdict": verdict, "seconds": seconds, "probes": self._results}
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(self._path)
