"""What a transfer moved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Bytes over the whole group, the same on every rank. Tuples are indexed by group rank.

    Kept bytes are counted in the destination's dtype, moved bytes in the dtype that travelled.
    """

    bytes_kept: int
    bytes_within_nodes: int
    bytes_across_nodes: int
    bytes_sent: tuple[int, ...]
    bytes_received: tuple[int, ...]
    staging_bytes: int
    """The most staging memory that any one rank takes."""

    @property
    def bytes_moved(self) -> int:
        return self.bytes_within_nodes + self.bytes_across_nodes

    def __str__(self) -> str:
        return (
            f"kept {readable(self.bytes_kept)}, moved {readable(self.bytes_within_nodes)} within "
            f"nodes and {readable(self.bytes_across_nodes)} across them"
        )


def readable(nbytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:,.1f} {unit}"
    return f"{nbytes:.0f} B"
