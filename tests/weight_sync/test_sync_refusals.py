"""A map that does not fit is refused on every rank, by name, before anything moves."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import BlockFP8
from mfsdp_reshard import LayoutError, ReshardError, TensorParallel, WeightSync
from sync_harness import (
    FUSED,
    assert_fills,
    assert_refused,
    assert_same_bits,
    blank,
    mesh_of,
    on_ranks,
    random,
    sharded,
)

QKV = {"qkv": ["q", "k", "v"]}
PARTS = {"q.w": (8, 4), "k.w": (2, 4), "v.w": (2, 4)}
A = {"a.w": (8, 4)}
STACK = {"stacked": {"e.w": "e.*.w"}}

# The source's shapes, the destination's, the server's options, and words of the error.
MISFITS = {
    "uncovered": (A, A | {"b.w": (2,)}, {}, "'b.w' in the destination is not covered"),
    "a part is missing": (
        {"q.w": (8, 4), "k.w": (2, 4)},
        {"qkv.w": (12, 4)},
        {"fused": QKV},
        "'qkv.w' in the destination is not covered.*'v.w'",
    ),
    "an expert is missing": ({"e.0.w": (4,)}, {"e.w": (2, 4)}, STACK, "not covered.*'e.1.w'"),
    "an expert too many": (
        {"e.0.w": (4,), "e.1.w": (4,), "e.2.w": (4,)},
        {"e.w": (2, 4)},
        STACK,
        "'e.w' in the destination stacks 2.*'e.2.w'",
    ),
    "fused and separate": (
        PARTS | {"qkv.w": (12, 4)},
        {"qkv.w": (12, 4)},
        {"fused": QKV},
        "'qkv.w' in the destination is covered twice, by 'q.w' and 'qkv.w'",
    ),
    "stacked and separate": (
        {"e.0.w": (4,), "e.w": (1, 4)},
        {"e.0.w": (4,)},
        STACK,
        "'e.0.w' in the destination is covered twice",
    ),
    "a part twice": (PARTS, {"qkv.w": (12, 4)}, {"fused": {"qkv": ["q", "k", "k"]}}, "'k' twice"),
    "two renames": (A, {"b.w": (8, 4)}, {"renamed": {"b": "a", "b.w": "a.w"}}, "'b.w' twice"),
    "two fusions": (
        PARTS,
        {"qkv.w": (12, 4)},
        {"fused": QKV | {"qkv.w": ["q.w", "v.w", "k.w"]}},
        "fused covers 'qkv.w' twice",
    ),
    "rows": (PARTS, {"qkv.w": (13, 4)}, {"fused": QKV}, r"'qkv.w'.*\(13, 4\).*'q.w' of shape"),
    "columns": (PARTS, {"qkv.w": (12, 5)}, {"fused": QKV}, r"'qkv.w'.*\(12, 5\).*does not fit"),
    "a fused source's rows": ({"qkv.w": (13, 4)}, PARTS, {"fused": QKV}, "'qkv.w' in the source"),
    "unknown sizes": ({"qkv.w": (12, 4)}, {"q.w": (8, 4)}, {"fused": QKV}, "'qkv.w'.*relative"),
    "wrong sizes": (
        PARTS,
        {"qkv.w": (12, 4)},
        {"fused": {"qkv": {"q": 1, "k": 1, "v": 1}}},
        "'qkv.w' have .8, 2, 2. rows",
    ),
    "padding that was not named": (A, {"a.w": (9, 4)}, {}, "'a.w'.*does not fit.*padded"),
    "fewer rows": (A, {"a.w": (7, 4)}, {"padded": ["a"]}, "'a.w'.*does not fit"),
    "idle rename": (A, A, {"renamed": {"b": "a"}}, "renamed has 'b', which matches no"),
    "idle fusion": (A, A, {"fused": FUSED}, "fused has 'gate_up_proj', 'qkv_proj', which"),
    "idle stack": (A, A, STACK, "stacked has 'e.w', which matches no"),
    "idle padding": (A, A, {"padded": ["embed"]}, "padded has 'embed', which matches no"),
    "idle quantize": (A, A, {"quantize": BlockFP8()}, "quantize matches nothing"),
    "half a name": ({"ab.w": (2,)}, {"ab.w": (2,)}, {"padded": ["a"]}, "padded has 'a'"),
    "a string for a list": (A, A, {"padded": "a"}, "padded must be a list"),
    "a string for parts": (A, A, {"fused": {"qkv": "qkv"}}, "Each entry of fused must be"),
    "no star": (A, A, {"stacked": {"a": "b"}}, "Each entry of stacked must be"),
    "a word for a format": (A, A, {"quantize": "fp8"}, "quantize must be mfsdp_comm.BlockFP8"),
    "a word for a flag": (A, A, {"deltas": "no"}, "deltas must be True or False"),
    "a tiny cap": (A, A, {"staging_bytes": 1}, "staging_bytes must be"),
    "a lone timeout": (A, A, {"timeout": timedelta(seconds=1)}, "needs an address"),
    "no port": (A, A, {"address": "127.0.0.1"}, 'address must be "HOST:PORT"'),
    "no host": (A, A, {"address": ":29600"}, 'address must be "HOST:PORT"'),
    "one rank's address": (A, A, {"address": "127.0.0.1:1"}, "disagree on address"),
}


@pytest.mark.parametrize("case", MISFITS)
@on_ranks(4)
def test_a_misfit_on_one_rank_is_refused_on_all(case):
    old, new, options, words = MISFITS[case]
    source = sharded(random(old), mesh_of(0, 1))
    if dist.get_rank() == 3:
        assert_refused(words, {}, blank(random(new)), **options)
    else:
        assert_refused(words, source, {})


@on_ranks(4)
def test_tensor_parallel_misfits():
    rank, source = dist.get_rank(), sharded(random(PARTS))

    def refused(words, shapes, slices, **options):
        assert_refused(words, source, blank(random(shapes)), tensor_parallel=slices, **options)

    quarter, own = {"q.w": (2, 4)}, TensorParallel(rank, 4, {"q": 0})
    refused("No rank has slice 1", quarter, TensorParallel(0, 4, {"q": 0}))
    refused("rank 3, which passed no tensor_parallel", quarter, None if rank == 3 else own)
    refused("0 <= rank < size", quarter, TensorParallel(rank + 1, 4, {"q": 0}))
    refused("'q.w'.*on each of 4.*does not fit", {"q.w": (8, 4)}, own)
    refused("'q.w'.*does not fit", {"q.w": (8, 4)}, own, padded=["q"])
    refused("dims has 'z'", quarter, TensorParallel(rank, 4, {"q": 0, "z": 0}))
    refused("heads has 'z'", quarter, TensorParallel(rank, 4, {"q": 0}, {"z": 2}))
    refused("dimension 2 of 'q.w'", quarter, TensorParallel(rank, 4, {"q": 2}))
    refused("3 heads of 'q.w'", quarter, TensorParallel(rank, 4, {"q": 0}, {"q": 3}))
    refused(
        "'qkv.w'.*does not fit", {"qkv.w": (4, 4)}, TensorParallel(rank, 4, {"qkv": 0}), fused=QKV
    )
    assert_refused("'q.w'.*cut it twice", source, sharded(random(quarter)), tensor_parallel=own)


@on_ranks(4)
def test_a_tensor_that_is_fused_on_both_sides_is_never_cut_by_guess():
    rank = dist.get_rank()
    weights = random({"qkv_proj.w": (8, 4), "e.gu": (2, 8, 4)})
    rows = {"qkv_proj.w": weights["qkv_proj.w"].chunk(4)[rank].clone()}
    slices = TensorParallel(rank, 4, {"qkv_proj": 0})
    assert_refused("'qkv_proj.w' seems to be fused", weights, rows, tensor_parallel=slices)
    assert_fills(weights, rows, tensor_parallel=slices, fused={"qkv_proj": {"whole": 1}})
    options = {"tensor_parallel": TensorParallel(rank, 4, {"gu": 1})}
    options["fused"] = {"gu": {"g": 1, "u": 1}}
    assert_refused("'e.gu'.*in stacked too", weights, random({"e.gu": (2, 2, 4)}), **options)


@on_ranks(4)
def test_each_pipeline_stage_needs_every_slice():
    rank, source = dist.get_rank(), sharded(random({"0.q.w": (8, 4), "1.q.w": (8, 4)}))
    destination = random({f"{rank // 2}.q.w": (4, 4)})
    slices = TensorParallel([0, 1, 1, 1][rank], 2, {"q": 0})
    assert_refused("slice 0 of the 2 of '1.q.w'", source, destination, tensor_parallel=slices)


@on_ranks(4)
def test_casts_that_would_give_other_weights():
    weights = random({"w": (4, 4)})
    fp8 = dict(zip(["w", "w_scale_inv"], BlockFP8().quantize(weights["w"]), strict=True))
    assert_refused("'w'.*drop its fractions", weights, {"w": torch.zeros(4, 4, dtype=torch.int8)})
    assert_refused("ignore 'w_scale_inv'. Dequantize", fp8, blank(weights))
    assert_refused("ignore 'w_scale_inv'. Pass quantize", weights, blank(fp8))
    assert_fills(fp8, fp8)


@on_ranks(4)
def test_ranks_that_disagree():
    rank, source = dist.get_rank(), sharded(random(A | {"b.w": (8, 4)}))
    renamed = {"c": "ab"[rank % 2]}
    assert_refused("disagree on renamed", source, random({"c.w": (8, 4)}), renamed=renamed)
    assert_refused("disagree on 'a.w' in the destination", source, random({"a.w": (8, rank + 1)}))
    part = sharded(random(A), mesh_of()) if rank else {}
    assert_refused("'a.w' in the destination is sharded, and only rank 1", source, part)
    assert_refused("The destination is empty on every rank", source, {})
    assert_refused("only a source", source, random(A), address="127.0.0.1:1")


@on_ranks(4)
def test_memory_that_two_names_share():
    weights = random({"a": (4, 4), "b": (4, 4)})
    tied, flat = torch.zeros(4, 4), torch.zeros(6, 4)
    assert_refused("'a' and 'b' are one tensor.*twice", sharded(weights), {"a": tied, "b": tied})
    assert_refused("twice where 'a' and 'b'", sharded(weights), {"a": flat[:4], "b": flat[2:]})
    assert_refused("twice where 'a' and 'b'", weights, {"a": tied, "b": tied.T})
    wide = torch.zeros(4, 8)
    assert_refused("twice where 'a' and 'b'", weights, {"a": wide[:, :4], "b": wide[:, 3:7]})
    halves = {"a": wide[:, :4], "b": wide[:, 4:]}
    WeightSync(weights, halves).run(weights, halves)
    assert_same_bits(halves, weights)
    fp8 = {name: each.to(torch.float8_e4m3fn) for name, each in weights.items()}
    fp8 |= dict.fromkeys(["a_scale", "b_scale"], torch.zeros(1, 1))
    assert_refused("twice where 'a_scale' and 'b_scale'", weights, fp8, quantize=BlockFP8())
    assert_refused("in common", weights, weights)
    assert_refused("shares memory with 'a' in the source", weights, {"b": weights["a"]})


@on_ranks(4)
def test_fp8_misfits():
    rank, format = dist.get_rank(), BlockFP8()
    source = sharded(random({"q.w": (256, 128), "k.w": (64, 128), "v.w": (64, 128)}))

    def refused(words, name, rows, scale_rows, **options):
        destination = {name: torch.zeros(rows, 128).to(torch.float8_e4m3fn)}
        if scale_rows:
            destination[f"{name}_scale_inv"] = torch.zeros(scale_rows, 1)
        assert_refused(words, source, destination, quantize=format, **options)

    refused("'q.w' in the destination is FP8, but has no scales", "q.w", 256, 0)
    refused(r"'q.w_scale_inv'.*must be torch.float32 of shape \(2, 1\)", "q.w", 256, 3)
    refused(r"'qkv.w \(v.w\)'.*inside a block.*16 bits", "qkv.w", 384, 3, fused=QKV)
    slices = TensorParallel(rank, 4, {"q": 0})
    refused("'q.w'.*inside a block.*fewer", "q.w", 64, 1, tensor_parallel=slices)


@on_ranks(4)
def test_a_run_is_refused_and_the_next_works():
    rank, weights = dist.get_rank(), random(A | {"b.w": (8, 4)})
    source, destination = sharded(weights), blank(weights)
    sync, other = WeightSync(source, destination), WeightSync(source, destination)
    with pytest.raises(LayoutError, match=r"differs from the first one in 'b\.w'"):
        sync.run(source, {"a.w": destination["a.w"]} if rank == 2 else destination)
    with pytest.raises(LayoutError, match=r"'b\.w' in the destination is not covered"):
        sync.run({"a.w": source["a.w"]}, destination)
    with pytest.raises(LayoutError, match="disagree on version"):
        sync.run(source, destination, version=rank)
    with pytest.raises(LayoutError, match="version must be an int"):
        sync.run(source, destination, version="latest")
    with pytest.raises(LayoutError, match="different WeightSync objects"):
        (sync if rank else other).run(source, destination)
    assert_same_bits(destination, blank(weights))
    assert (sync.version, sync.incomplete) == (None, False)
    sync.run(source, destination)
    assert_same_bits(destination, weights)
    sync.close()
    with pytest.raises(ReshardError, match="closed"):
        sync.run(source, destination)
