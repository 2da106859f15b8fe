"""Keeps a job's latest state in node-local folders, and restores it in any layout.

Note [Snapshot terms]
- A *run* is one set of ranks, from its `restore` or first `save` on. Its *generation* is higher
  than that of any run it saw. It takes over the *job*, a random name, from the run before it.
- A *serial* numbers a run's saves. Steps cannot, because they go back after a rollback.
- A *part* is a file with some of one rank's state. It is named by its checksum, so ranks with the
  same content, such as HSDP's replicas, hold copies of one part.
- A *record* lists every rank's parts. It is written once all their copies are whole, so a step
  exists from the moment that any folder has its record.

docs/snapshots.md describes the files.
"""

from .api import Snapshots
from .votes import SnapshotError

__all__ = ["SnapshotError", "Snapshots"]
