"""Moves the tensors of a running PyTorch job from any layout to any other."""

from ._errors import LayoutError, ReshardError
from ._live import reshard
from ._report import Report
from ._snapshots import SnapshotError, Snapshots
from ._transfer import TransferPlan, plan_transfer, transfer
from ._weight_sync.options import TensorParallel
from ._weight_sync.sync import WeightSync

__all__ = [
    "LayoutError",
    "Report",
    "ReshardError",
    "SnapshotError",
    "Snapshots",
    "TensorParallel",
    "TransferPlan",
    "WeightSync",
    "plan_transfer",
    "reshard",
    "transfer",
]
