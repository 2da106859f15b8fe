"""Weights in a trainer's layout and in a server's. The server's are cut by hand, as the oracle."""

import functools
import socket

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import ranks
from mfsdp_reshard import LayoutError, TensorParallel, WeightSync
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
DIMS = {"qkv_proj": 0, "gate_up_proj": 0, "o_proj": 1, "down_proj": 1, "embed_tokens": 0}


def on_ranks(size):
    """Runs the test's body on a pool of that many ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            ranks(size).run(_run_body, test, arguments, timeout=150)

        return test

    return decorate


def _run_body(test, arguments):
    test.__wrapped__(**arguments)


def random(shapes, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {n: torch.randn(shape, generator=generator).to(dtype) for n, shape in shapes.items()}


@functools.cache
def mesh_of(*ranks):
    return DeviceMesh("cpu", list(ranks) or list(range(dist.get_world_size())))


def sharded(tensors, mesh=None, placements=(Shard(0),)):  # noqa: B008
    mesh = mesh or mesh_of()
    if mesh.get_coordinate() is None:
        return {}
    return {
        name: distribute_tensor(each.clone(), mesh, placements, src_data_rank=None)
        for name, each in tensors.items()
    }


def blank(tensors):
    """Like `tensors`, but full of sevens, which no run may leave."""
    return {n: torch.full_like(t, 7, dtype=torch.float32).to(t.dtype) for n, t in tensors.items()}


def bits(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.detach().cpu().contiguous().flatten().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def assert_fills(source, expected, **options):
    """With and without deltas. Returns the dense run's report."""
    for deltas in (True, False):
        destination = blank(expected)
        sync = WeightSync(source, destination, deltas=deltas, **options)
        for _ in range(2):
            report = sync.run(source, destination)
            assert_same_bits(destination, expected)
    return report


def assert_refused(words, source, destination, **options):
    before = {name: each.clone() for name, each in destination.items()}
    with pytest.raises(LayoutError, match=words):
        WeightSync(source, destination, **options)
    assert_same_bits(destination, before)


def fused(weights, rank=0, size=1, kv_heads=1, vocabulary=None):
    """Llama's `weights` as rank `rank` of `size` holds them in vLLM. One rank holds Phi-3's."""
    kv_slices = min(size, kv_heads)
    result = {}
    for name, tensor in weights.items():
        module, kind = name.split(".")[-2:]
        if module in ("q_proj", "gate_proj"):
            joined = "qkv_proj" if module == "q_proj" else "gate_up_proj"
            parts = [
                weights[name.replace(module, part)].chunk(kv_slices)[rank * kv_slices // size]
                if part in ("k_proj", "v_proj")
                else weights[name.replace(module, part)].chunk(size)[rank]
                for part in FUSED[joined]
            ]
            result[name.replace(module, joined)] = torch.cat(parts)
        elif module in ("o_proj", "down_proj") and kind == "weight":
            result[name] = tensor.chunk(size, 1)[rank].clone()
        elif module in ("embed_tokens", "lm_head"):
            padding = tensor.new_zeros((vocabulary or len(tensor)) - len(tensor), tensor.shape[1])
            result[name] = torch.cat([tensor, padding]).chunk(size)[rank].clone()
        elif module not in ("k_proj", "v_proj", "up_proj"):
            result[name] = tensor.clone()
    return result


def layer_shapes(hidden=12, head=2, heads=8, kv_heads=2, inner=20, vocabulary=37):
    rows = {"q_proj": heads * head, "k_proj": kv_heads * head, "v_proj": kv_heads * head}
    rows |= {"gate_proj": inner, "up_proj": inner}
    shapes = {name: (count, hidden) for name, count in rows.items()}
    shapes |= {"o_proj": (hidden, heads * head), "down_proj": (hidden, inner)}
    named = {f"layers.0.{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"layers.0.{name}.bias": shape[:1] for name, shape in shapes.items()}
    return named | {"embed_tokens.weight": (vocabulary, hidden), "norm.weight": (hidden,)}


def vllm_options(rank, size, kv_heads=2, **dims):
    heads = {"k_proj": kv_heads, "v_proj": kv_heads}
    return {
        "fused": FUSED,
        "padded": ["embed_tokens", *dims],
        "tensor_parallel": TensorParallel(rank, size, DIMS | dims, heads),
    }


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
