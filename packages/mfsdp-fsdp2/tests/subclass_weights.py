"""Weights with FSDP2's all-gather hooks: small ones of our own, and torchao's."""

import torch
from fsdp_harness import WIDTH
from torch import nn
from torch.distributed import fsdp
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
KEEP_THE_CLASS = {
    aten.detach,
    aten.empty_like,
    aten.new_zeros,
    aten.split,
    aten.slice,
    aten.view,
    aten.as_strided,
    aten._to_copy,
    aten._pin_memory,
    aten.clone,
}


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        plain, options = tree_map_only(Wrapper, lambda each: each.inner, (args, kwargs or {}))
        result = func(*plain, **options)
        keeps = func.overloadpacket in KEEP_THE_CLASS
        return tree_map_only(torch.Tensor, cls, result) if keeps else result

    def __tensor_flatten__(self):
        return ["inner"], type(self)

    @staticmethod
    def __tensor_unflatten__(tensors, cls, size, stride):
        return cls(tensors["inner"])


class Unpadded(Wrapper):
    """The older signature. Its result views what was gathered."""

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner,), None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        return None if out is not None else (outputs[0], outputs)


class Rowwise(Unpadded):
    def fsdp_pre_all_gather(self, mesh):
        return (fsdp.AllGatherInput(self.inner, dim=-1),), None


class Doubled(Wrapper):
    """Sends twice its values, padded, and an empty tensor. Its result has memory of its own."""

    last_arguments = None

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        Doubled.last_arguments = (mesh, outer_size, outer_stride, module, mp_policy)
        padded = self.inner.new_zeros(-(-outer_size[0] // mesh.size()), *outer_size[1:])
        padded[: len(self.inner)] = self.inner * 2
        return (padded, padded.new_empty(0)), (outer_size[0], 2)

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        rows, factor = metadata
        outputs[0].div_(factor)  # in place, so the same bytes must not be passed twice
        if out is None:
            weight = outputs[0].to(dtype, copy=True)
            return weight, (weight,)
        out.copy_(outputs[0][:rows])
        return None


def with_weights(model, kind):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(kind(layer.weight.detach()))
    return model


class LoRA(nn.Module):
    """A frozen NF4 weight beside a trainable adapter."""

    def __init__(self):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(256, WIDTH) / 4, 16, 16), requires_grad=False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        base = linear_nf4(x, self.weight).unflatten(-1, (-1, WIDTH)).mean(-2)
        return x + base + self.b(self.a(x))


class Float8Block(nn.Module):
    def __init__(self, gathers_float8):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH, bias=False)
        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers_float8)
        convert_to_float8_training(self, config=config)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))
