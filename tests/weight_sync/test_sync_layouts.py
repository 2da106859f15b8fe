"""The server's names and layout, against tensors that are cut and joined by hand."""

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import MXFP8, BlockFP8
from mfsdp_fsdp2 import fully_shard
from mfsdp_layout import BlockAtomic, EvenChunks
from mfsdp_reshard import TensorParallel, WeightSync
from sync_harness import (
    FUSED,
    assert_fills,
    assert_same_bits,
    blank,
    fused,
    layer_shapes,
    mesh_of,
    on_ranks,
    random,
    sharded,
    vllm_options,
)
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

EXPERTS = 4
STACKED = {
    "experts.gate_up_proj": "experts.*.gate_up_proj.weight",
    "experts.down_proj": "experts.*.down_proj.weight",
}
GATE_UP = {"gate_up_proj": FUSED["gate_up_proj"]}


@on_ranks(4)
def test_fused_projections_with_their_biases_in_both_directions():
    weights = random(layer_shapes())
    assert_fills(sharded(weights), fused(weights), fused=FUSED)
    assert_fills(sharded(fused(weights)), weights, fused=FUSED)


@on_ranks(4)
def test_a_fused_dtensor_is_a_slice_of_the_joined_rows():
    weights = random(layer_shapes())
    assert_fills(sharded(weights), sharded(fused(weights)), fused=FUSED)


@pytest.mark.parametrize("size, kv_heads", [(2, 2), (4, 4), (4, 2), (4, 1), (2, 8), (1, 2)])
@on_ranks(4)
def test_tensor_parallel_slices_with_replicated_heads_and_padding(size, kv_heads):
    weights, rank = random(layer_shapes(kv_heads=kv_heads)), dist.get_rank() % size
    expected = fused(weights, rank, size, kv_heads, vocabulary=64)
    assert_fills(sharded(weights), expected, **vllm_options(rank, size, kv_heads))


@on_ranks(4)
def test_a_fused_trainer_feeds_slices_of_each_part():
    weights, rank = random(layer_shapes()), dist.get_rank()
    sizes = {"qkv_proj": {"q_proj": 8, "k_proj": 2, "v_proj": 2}}
    sizes["gate_up_proj"] = {"gate_proj": 1, "up_proj": 1}
    options = vllm_options(rank, 4) | {"fused": sizes}
    assert_fills(sharded(fused(weights)), fused(weights, rank, 4, 2, 40), **options)


@on_ranks(4)
def test_only_the_server_needs_to_know_the_map():
    weights, rank = random(layer_shapes()), dist.get_rank()
    source = sharded(weights, mesh_of(0, 1))
    if rank < 2:
        assert_fills(source, {})
    else:
        assert_fills({}, fused(weights, rank - 2, 2, 2, 38), **vllm_options(rank - 2, 2))


@on_ranks(4)
def test_renames_match_whole_parts_of_names():
    old = random({"_orig_mod.layers.1.wo.weight": (5, 3), "_orig_mod.layers.11.wo.weight": (5, 3)})
    first, second = old.values()
    expected = {"blocks.1.attention.out.weight": first, "blocks.11.attention.out.weight": second}
    expected["blocks.11.attention.outer"] = first
    old["_orig_mod.layers.11.attention.outer"] = first
    renamed = {"": "_orig_mod", "blocks": "layers", "attention.out": "wo"}
    assert_fills(sharded(old), expected, renamed=renamed)


@on_ranks(4)
def test_a_subset_of_names_and_a_cast():
    weights = random({"a": (64, 8), "b": (64, 8), "value_head": (64, 8)})
    source, rank = sharded(weights, mesh_of(0, 1)), dist.get_rank()
    # Two pipeline stages, each with names of its own.
    expected = {2: {"a": weights["a"].bfloat16()}, 3: {"b": weights["b"].half()}}.get(rank, {})
    assert assert_fills(source, expected).bytes_moved == 2 * 64 * 8 * 2
    assert WeightSync(source, blank(expected)).unused == ("value_head",)


def experts():
    shapes = {"gate_proj": (8, 6), "up_proj": (8, 6), "down_proj": (6, 8)}
    separate = random(
        {f"experts.{e}.{name}.weight": shapes[name] for e in range(EXPERTS) for name in shapes}
    )
    gate, up, down = (
        torch.stack([separate[f"experts.{e}.{name}.weight"] for e in range(EXPERTS)])
        for name in shapes
    )
    return separate, gate, up, down


@pytest.mark.parametrize("dim", [0, 1, 2])
@on_ranks(4)
def test_experts_stacked_on_either_side(dim):
    separate, gate, up, down = experts()
    stacked = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    options = {"stacked": STACKED, "fused": GATE_UP}
    assert_fills(sharded(separate), sharded(stacked, placements=[Shard(dim)]), **options)
    assert_fills(sharded(stacked, placements=[Shard(dim)]), separate, **options)


@on_ranks(4)
def test_stacked_experts_under_tensor_and_expert_parallelism():
    (separate, gate, up, down), rank = experts(), dist.get_rank()
    renamed = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}
    options = {"renamed": renamed, "stacked": STACKED}
    options["fused"] = {"gate_up_proj": {"gate_proj": 1, "up_proj": 1}}
    stacked = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    for source in (sharded(separate), sharded(stacked)):
        expected = {
            "experts.w13_weight": torch.cat([gate.chunk(4, 1)[rank], up.chunk(4, 1)[rank]], 1),
            "experts.w2_weight": down.chunk(4, 2)[rank].clone(),
        }
        slices = TensorParallel(rank, 4, {"w13_weight": 1, "w2_weight": 2})
        assert_fills(source, expected, tensor_parallel=slices, **options)
        expected = {
            name: each.chunk(2)[rank % 2]
            for name, each in zip(expected, stacked.values(), strict=True)
        }
        slices = TensorParallel(rank % 2, 2, {"experts": 0})
        assert_fills(source, expected, tensor_parallel=slices, **options)


@on_ranks(4)
def test_a_sharded_destination_is_padded_with_zeros():
    weights = random({"embed.weight": (9, 4)})
    padded = {"embed.weight": torch.cat([weights["embed.weight"], torch.zeros(7, 4)])}
    assert_fills(sharded(weights), sharded(padded), padded=["embed"])


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
@on_ranks(4)
def test_a_tied_destination_is_sent_once(names, atomic):
    (weight,) = random({"embed": (16, 4)}).values()
    source = sharded({"embed": weight}, mesh_of(0, 1))
    source = dict.fromkeys(names, source["embed"]) if source else {}
    tied = torch.zeros(16, 4)
    destination = {"embed": tied, "head": tied.detach()} if dist.get_rank() == 3 else {}
    sync = WeightSync(source, destination, atomic=atomic)
    assert sync.run(source, destination).bytes_moved == weight.nbytes
    assert_same_bits(destination, dict.fromkeys(destination, weight))
    assert sync.unused == ()


@on_ranks(4)
def test_a_tied_source_fills_separate_tensors():
    weights = random({"embed.weight": (16, 4)})
    source, expected = sharded(weights), weights | {"head.weight": weights["embed.weight"]}
    assert_fills(source, expected, renamed={"head": "embed"})
    assert_fills(source | {"head.weight": source["embed.weight"]}, expected)


def module_of(weights):
    root = torch.nn.Module()
    for name, tensor in weights.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(tensor.clone()))
    return root


@pytest.mark.parametrize(
    "kind", ["mfsdp", "blocks", "even", "hsdp", "fsdp2", "fsdp2 hsdp", "plain"]
)
@on_ranks(4)
def test_sources(kind):
    weights, rank = random(layer_shapes()), dist.get_rank()
    model = module_of(weights)
    mesh = mesh_of()
    if "hsdp" in kind:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    if "fsdp2" in kind:
        fsdp.fully_shard(model, mesh=mesh)
    elif kind != "plain":
        placements = {"blocks": BlockAtomic(4), "even": EvenChunks()}
        fully_shard(
            model, mesh=mesh, **({"placement": placements[kind]} if kind in placements else {})
        )
    expected = {name: each.bfloat16() for name, each in fused(weights, rank, 4, 2, 40).items()}
    for source in (model.state_dict(), dict(model.named_parameters())):
        assert_fills(source, expected, **vllm_options(rank, 4))


@on_ranks(4)
def test_a_server_under_torchs_tensor_parallelism():
    """`k` has fewer rows than there are ranks, and `v` is left whole."""
    shapes = {"q": (6, 8), "k": (6, 2), "v": (6, 2), "o": (8, 6)}
    server = torch.nn.ModuleDict({name: torch.nn.Linear(*each) for name, each in shapes.items()})
    shapes = {name: each.shape for name, each in server.state_dict().items()}
    styles = {"q": ColwiseParallel(), "k": ColwiseParallel(), "o": RowwiseParallel()}
    parallelize_module(server, mesh_of(), styles)
    weights = random(shapes)
    sync = WeightSync(sharded(weights), server.state_dict(), deltas=True, atomic=True)
    for _ in range(3):
        for each in weights.values():
            each[-1] += 1
        sync.run(sharded(weights), server.state_dict())
        whole = {n: t if n[0] == "v" else t.full_tensor() for n, t in server.state_dict().items()}
        assert_same_bits(whole, weights)


def quantized(weights, format):
    result = {}
    for name, tensor in weights.items():
        if "proj.weight" in name or "experts" in name:
            result[name], result[f"{name}_scale_inv"] = format.quantize(tensor)
        else:
            result[name] = tensor
    return result


@pytest.mark.parametrize("format", [BlockFP8(), MXFP8(), MXFP8("columns")], ids=repr)
@pytest.mark.parametrize("ranks, dim", [((0, 1), 0), ((0, 1, 2), 0), ((0, 1, 2), 1)])
@on_ranks(4)
def test_block_fp8_whether_or_not_the_shards_cut_blocks(format, ranks, dim):
    shapes = layer_shapes(hidden=200, head=128, heads=4, kv_heads=1, inner=256)
    weights, rank = random({n: s for n, s in shapes.items() if len(s) == 2}), dist.get_rank() % 2
    expected = quantized(fused(weights, rank, 2, 1, 40), format)
    source = sharded(weights, mesh_of(*ranks), [Shard(dim)])
    assert_fills(source, expected, quantize=format, **vllm_options(rank, 2, 1))


@on_ranks(4)
def test_only_fp8_travels_where_blocks_are_whole():
    weights = random({"o_proj.weight": (512, 130), "experts.w": (2, 130, 128)})
    expected = quantized(weights, BlockFP8())
    source = sharded(weights, mesh_of(0, 1))
    report = assert_fills(source, expected if dist.get_rank() == 3 else {}, quantize=BlockFP8())
    assert report.bytes_moved == sum(each.nbytes for each in expected.values())


@on_ranks(4)
def test_fp8_with_stacked_experts_and_padding():
    weights = random({"experts.0.w": (130, 140), "experts.1.w": (130, 140), "head": (130, 8)})
    stack = torch.stack([weights["experts.0.w"], weights["experts.1.w"]])
    expected = quantized({"experts.w": stack}, BlockFP8())
    values, scales = BlockFP8().quantize(torch.cat([weights["head"], torch.zeros(254, 8)]))
    scales[2] = 0
    expected |= {"head": values, "head_scale": scales}
    options = {"stacked": {"experts.w": "experts.*.w"}, "padded": ["head"]}
    assert_fills(sharded(weights), expected, quantize=BlockFP8(), **options)


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("options", [{}, {"deltas": True, "atomic": True}])
@on_ranks(4)
def test_no_rank_makes_a_whole_tensor(options):
    weights, rank = random({"o_proj.weight": (512, 512)}), dist.get_rank()
    source, expected = sharded(weights), fused(weights, rank, 4)
    destination, slices = blank(expected), TensorParallel(rank, 4, {"o_proj": 1})
    with Largest() as largest:
        sync = WeightSync(
            source, destination, tensor_parallel=slices, staging_bytes=2**18, **options
        )
        for _ in range(2):
            sync.run(source, destination)
    assert 0 < largest.nbytes <= weights["o_proj.weight"].nbytes // 4
    assert_same_bits(destination, expected)
