"""Quantized gathers train as an unsharded model does that quantizes its weights for compute."""

import pytest
import torch
from fsdp_harness import BACKENDS, WIDTH, Block, Net, Twins, batch, mesh_2d, on_ranks
from mfsdp_comm import QuantizedDBuffer, shared_backend
from mfsdp_fsdp2 import MXFP8, BlockFP8, Quantize, fully_shard
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

FORMATS = [MXFP8(), MXFP8("columns"), BlockFP8()]


def wide_net():
    return Net(3, lambda: Block(300))


class QuantizedTwins(Twins):
    def __init__(self, format, exclude=(), hook=None, **options):
        def shard(model, **options):
            for block in model.blocks:
                fully_shard(block, quantize=Quantize(format, exclude=exclude, hook=hook), **options)
            fully_shard(model, **options)

        super().__init__(wide_net, shard, **options)
        self.format, self.exclude = format, tuple(exclude)

    def run_plain(self, loss, x, rank):
        # A last-bit difference could round to another FP8 value, so start from the same master.
        rounded = {}
        for name, weight in self.plain.named_parameters():
            if name.startswith("blocks") and weight.ndim == 2 and not name.endswith(self.exclude):
                values = self.format.dequantize(*self.format.quantize(self.masters[name]))
                rounded[name] = weight - weight.detach() + values
        return loss(lambda x: torch.func.functional_call(self.plain, rounded, x), x, rank)

    def backward(self, *args):
        self.masters = {name: each.full_tensor() for name, each in self.model.state_dict().items()}
        super().backward(*args)


@pytest.mark.parametrize(
    "format, backend", list(zip(FORMATS, ["shm", "late", "torch"], strict=True)), ids=str
)
@on_ranks(1, 2, 3)
def test_training_equals_unsharded(format, backend):
    QuantizedTwins(format, backend=BACKENDS[backend]).train(2)


@pytest.mark.parametrize("options", [{"spread_optimizer": True}, {"strategy": "zero2"}], ids=str)
@on_ranks(4)
def test_hsdp_with_an_excluded_weight(options):
    twins = QuantizedTwins(MXFP8("columns"), ["down.weight"], mesh=mesh_2d(), **options)
    twins.backward()
    twins.train(2)


@on_ranks()
def test_weights_are_quantized_once_a_step_and_after_edits():
    twins, names = QuantizedTwins(MXFP8()).train(1), []
    original = QuantizedDBuffer.quantize_
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantizedDBuffer, "quantize_", lambda *a: names.append(a[1]) or original(*a))
        for _ in range(3):
            twins.backward()
        assert len(names) == 3 * 2
        for each in twins:
            each.blocks[1].up.weight.data.mul_(2)
        twins.train(1)
        assert len(names) == 3 * 2 + 2


@pytest.mark.parametrize("format", FORMATS, ids=str)
@on_ranks()
def test_a_gather_carries_at_most_53_percent_of_bf16(format):
    layer = nn.Sequential(nn.Linear(256, 512, False), nn.Linear(512, 256, False))
    fully_shard(layer, quantize=format, backend="torch")
    backend, sent = shared_backend("torch"), []
    original = backend.all_gather
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(backend, "all_gather", lambda *a, **o: sent.append(a[0]) or original(*a, **o))
        layer(torch.ones(1, 256))
    assert 0.5 < sum(each.nbytes for each in sent) / (2 * 2 * 256 * 512) <= 0.53


class Float8Weight(torch.Tensor):
    """Stands for a subclass whose operations call FP8 kernels."""

    def __new__(cls, values, scales, dtype):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=dtype)
        self.parts = (values, scales)
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(*args[0].parts, args[0].dtype)
        args = tree_map_only(cls, lambda weight: MXFP8().dequantize(*weight.parts), args)
        result = op(*args, **(kwargs or {}))
        return result.clone() if op.is_view else result


@on_ranks()
def test_a_hook_gets_values_and_scales():
    twins, seen = QuantizedTwins(MXFP8(), hook=Float8Weight), set()
    twins.model.blocks[0].up.register_forward_pre_hook(
        lambda module, _: seen.update((each.dtype, each.shape) for each in module.weight.parts)
    )
    twins.train(2)
    assert seen == {(torch.float8_e4m3fn, (300, WIDTH)), (torch.float8_e8m0fnu, (300, 1))}


@on_ranks()
def test_refusals():
    for options, message in (
        ({"quantize": BlockFP8(), "placement": BlockAtomic(32)}, r"cut the blocks of 'up.weight'"),
        ({"quantize": MXFP8("columns"), "placement": RowAtomic()}, r"BlockAtomic\(32\)"),
        ({"quantize": MXFP8(), "shard_placement_fn": lambda _: Shard(-1)}, "only on dimension 0"),
        ({"quantize": Quantize(MXFP8(), exclude=["head.*"])}, "matches none"),
        ({"quantize": "fp8"}, "must be MXFP8"),
    ):
        with pytest.raises(ValueError, match=message):
            fully_shard(Block(), **options)
    copying = Quantize(MXFP8(), hook=lambda values, scales, dtype: values.to(dtype))
    with pytest.raises(ValueError, match="tensor subclass"):
        fully_shard(Block(), quantize=copying)(batch())
    block = fully_shard(Block(), quantize=BlockFP8(), placement=TensorAtomic())
    block.unshard()
    block.up.weight.data.zero_()
    with pytest.raises(RuntimeError, match=r"'up.weight' was modified while gathered"):
        block.reshard()
