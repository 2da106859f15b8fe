"""The peak memory of a set of processes, with pages that they share counted once.

Linux keeps no peak of the proportional set size (PSS), and sampling it slows the ranks and misses
short peaks. It does keep a peak of the resident size. So a process's peak PSS is taken as its PSS
now, plus what it has given back since its resident peak. That counts shared memory once as long
as it stays mapped, and once per process if it came and went.
"""

from collections.abc import Iterable
from pathlib import Path

IS_MEASURABLE = all(Path("/proc/self", name).exists() for name in ("smaps_rollup", "clear_refs"))


def take_peak_bytes(pids: Iterable[int]) -> int:
    """Return the sum of the processes' peaks since the last call. They should be asleep."""
    total = 0
    for pid in pids:
        folder = Path(f"/proc/{pid}")
        status = read_sizes(folder / "status")
        total += read_sizes(folder / "smaps_rollup")["Pss"] + status["VmHWM"] - status["VmRSS"]
        (folder / "clear_refs").write_text("5")  # Resets the resident peak.
    return total


def read_sizes(path: Path) -> dict[str, int]:
    """Read the lines of the form `Name: 12 kB`, in bytes."""
    lines = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): int(size) * 1024 for name, size, _ in lines}
