"""Lets accelerate's FSDP plug-in act on CPUs, where accelerate ignores it.

Only the choice of the distributed type changes: accelerate's own FSDP2 code then runs.
`python accelerate_on_cpu.py SCRIPT ARGUMENTS` runs a script that way.
"""

import functools
import os
import runpy
import sys

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


@functools.cache
def allow_fsdp():
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


if __name__ == "__main__":
    os.environ["ACCELERATE_USE_CPU"] = "true"
    allow_fsdp()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
