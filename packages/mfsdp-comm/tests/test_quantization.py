"""Block formats against torchao, and quantized shards against whole tensors."""

import pytest
import torch
from mfsdp_comm import MXFP8, BlockFP8, QuantizedDBuffer, State, shared_backend
from mfsdp_comm.testing import ranks
from mfsdp_layout import BlockAtomic, RowAtomic, plan
from torch.nn import functional

FORMATS = [MXFP8(), MXFP8("columns"), BlockFP8()]


def matrix(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    magnitudes = 2.0 ** torch.randint(-12, 12, (*shape[:-1], 1), generator=generator)
    return torch.randn(shape, generator=generator) * magnitudes


def assert_same_bytes(actual, expected):
    """Except that NaN has two spellings, which differ in a meaningless sign."""
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    bits = {1: torch.uint8, 4: torch.int32}[actual.itemsize]
    same = actual.view(bits) == expected.view(bits)
    assert (same | (actual.float().isnan() & expected.float().isnan())).all()


def torchao_mxfp8(tensor):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    padded = functional.pad(tensor, (0, -tensor.shape[-1] % 32)).contiguous()
    scales, values = mx.to_mx(padded, torch.float8_e4m3fn, 32)
    return values[..., : tensor.shape[-1]], scales


def with_special_values(tensor):
    tensor[0], tensor[1, 3], tensor[2, 40], tensor[3, 5] = 0, torch.inf, -torch.inf, torch.nan
    tensor[4, :2] = torch.tensor([1e-41, -0.0])  # a subnormal beside ordinary values
    tensor[5] = torch.logspace(-6, 0, tensor.shape[1])  # down into E4M3's own subnormals
    tensor[6] = torch.finfo(torch.float32).max
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 96), (9, 70)])
def test_mxfp8_equals_torchao(shape, dtype):
    tensor = with_special_values(matrix(*shape)).to(dtype)
    expected = torchao_mxfp8(tensor)
    for ours, theirs in zip(MXFP8().quantize(tensor), expected, strict=True):
        assert_same_bytes(ours, theirs)
    for ours, theirs in zip(MXFP8("columns").quantize(tensor.T), expected, strict=True):
        assert_same_bytes(ours, theirs.T)


def test_a_block_of_subnormals_keeps_its_values():
    tensor = torch.tensor([[2.0**-130, -(2.0**-128), 0]])
    values, scales = MXFP8().quantize(tensor)
    assert_same_bytes(scales, torchao_mxfp8(tensor)[1])
    # The specification's smallest scale is 2**-127; torchao divides by 2**-126 and loses half.
    assert torch.equal(MXFP8().dequantize(values, scales), tensor)


@pytest.mark.parametrize("shape", [(256, 384), (130, 70)])
def test_block_fp8_equals_torchao(shape):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    tensor = matrix(*shape)
    tensor[0, :3] = torch.tensor([0, 1e-41, -0.0])
    padded = functional.pad(tensor, (0, -shape[1] % 128, 0, -shape[0] % 128))
    expected_scales = primitives._choose_scale_float8(padded, [128, 128])
    expected = primitives._quantize_affine_float8(padded, expected_scales)
    values, scales = BlockFP8().quantize(tensor)
    assert_same_bytes(scales, expected_scales)
    assert_same_bytes(values, expected[: shape[0], : shape[1]])


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(format):
    def round_trip(tensor):
        return format.dequantize(*format.quantize(tensor))

    assert torch.equal(round_trip(torch.zeros(130, 40)), torch.zeros(130, 40))
    assert round_trip(torch.full((2, 2), 1e-42)).abs().max() < 1e-38
    for special in (torch.inf, -torch.inf, torch.nan):
        tensor = torch.ones(200, 200)
        tensor[1, 1] = special
        assert not round_trip(tensor)[1, 1].isfinite()
        assert torch.allclose(round_trip(tensor)[128:, 128:], tensor[128:, 128:])


SHAPES = {"tall": (400, 48), "short blocks": (141, 70), "stack": (5, 33, 40), "empty": (0, 32)}


def gather_shards(format, backend):
    axes = [shared_backend(backend)]
    placements = {name: BlockAtomic(format.block[0]) for name in SHAPES if name != "stack"}
    contents = (format, plan(SHAPES, axes[0].world_size, placements), axes, [State.REPLICATED])
    storage = axes[0].allocate(QuantizedDBuffer.storage_nbytes(*contents), torch.uint8)
    buffer = QuantizedDBuffer.in_storage(*contents, storage)
    for name, shape in SHAPES.items():
        rows = buffer.shard.values.rows(name)
        buffer.shard.quantize_(name, matrix(*shape)[rows.start : rows.stop])
    other = QuantizedDBuffer.in_storage(*contents, storage.clone())
    for whole in buffer.all_gather().wait(), other.shard.redistribute([State.REPLICATED]).wait():
        for name, shape in SHAPES.items():
            values, scales = format.quantize(matrix(*shape))
            assert_same_bytes(whole.values.tensor(name), values)
            assert_same_bytes(whole.scales.tensor(name), scales)
    return sum(0 < len(buffer.shard.values.rows(name)) < SHAPES[name][0] for name in SHAPES)


@pytest.mark.parametrize("backend", ["torch", "shm"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_gathered_shards_equal_the_whole_tensors_bytes(format, backend):
    for size in (1, 2, 3):
        tensors_cut = ranks(size).run(gather_shards, format, backend)
        assert any(tensors_cut) == (size > 1)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("size", [1, 2, 3, 7, 64])
def test_the_scales_of_full_blocks_lie_in_even_lanes(format, size):
    height, width = format.block
    blocks = {"a": (13, 3), "b": (1, 1), "c": (0, 2), "d": (100, 5), "e": (2, 7), "f": (1, 1)}
    shapes = {name: (a * height, b * width) for name, (a, b) in blocks.items()}
    layout = plan(shapes, size, BlockAtomic(height))
    storage = torch.empty(
        QuantizedDBuffer.storage_nbytes(format, layout, [], []), dtype=torch.uint8
    )
    scales = QuantizedDBuffer.in_storage(format, layout, [], [], storage).scales.layout

    assert all(lane.is_even for lane in scales.lanes)
    for name, shape in blocks.items():
        assert scales.shape(name) == shape
        assert [height * row for row in scales.row_bounds(name)] == list(layout.row_bounds(name))


def test_misuse_is_refused():
    layout = plan({"w": (200, 16)}, 2, RowAtomic())
    with pytest.raises(ValueError, match=r"inside a block of 'w'.*BlockAtomic\(128\)"):
        QuantizedDBuffer.storage_nbytes(BlockFP8(), layout, [], [])
    with pytest.raises(ValueError, match="matrices"):
        MXFP8().quantize(torch.ones(64))
    with pytest.raises(ValueError, match="'rows' or 'columns'"):
        MXFP8("diagonals")
