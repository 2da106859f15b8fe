"""How long work takes: round numbers for an H100, eight to a node, each with a NIC of its own."""

import collections
import math
import types

# Bytes, operations and seconds.
cost = types.SimpleNamespace(
    flops=650e12,
    memory=2.6e12,
    pcie=50e9,
    nvlink=350e9,
    nic=45e9,
    latency=20e-6,
    kernel=2e-6,
    launch=8e-6,
    clock=1.7e9,
)
NODE_SIZE = 8
launches = collections.Counter()


def kernel_seconds(name, args, touched):
    if name in ("mm", "bmm", "addmm"):
        left, right = args[1:3] if name == "addmm" else args[:2]
        return 2 * left.numel() * right.shape[-1] / cost.flops
    if "flash_attention" in name:
        query, products = (args[1], 5) if "backward" in name else (args[0], 2)
        return products * query.numel() * query.shape[-2] / (0.8 * cost.flops)
    return sum(each.nbytes for each in touched) / cost.memory


def collective_seconds(name, nbytes, global_ranks):
    """From bus bandwidth, as nccl-tests defines it. A ring leaves a node through all its NICs."""
    size, bandwidth = len(global_ranks), cost.nvlink
    nodes = collections.Counter(rank // NODE_SIZE for rank in global_ranks)
    if len(nodes) > 1:
        nics = 1 if "alltoall" in name or name == "send/recv" else min(nodes.values())
        bandwidth = min(bandwidth, cost.nic * nics)
    share = 1 if name == "send/recv" else (2 if "allreduce" in name else 1) * (size - 1) / size
    return cost.latency * math.log2(size) + share * nbytes / bandwidth
