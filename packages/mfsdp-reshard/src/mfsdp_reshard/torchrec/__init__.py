"""Changes the sharding plan of a live TorchRec model. Needs the `torchrec` extra."""

import importlib.util

if importlib.util.find_spec("torchrec") is None:
    raise ModuleNotFoundError(
        "mfsdp_reshard.torchrec needs TorchRec 1.9. Install torchrec and fbgemm-gpu, or "
        "fbgemm-gpu-cpu on a machine without a GPU.",
        name="torchrec",
    )

from ._reshard import reshard

__all__ = ["reshard"]
