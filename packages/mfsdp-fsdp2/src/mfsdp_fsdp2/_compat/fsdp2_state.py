"""FSDP2's private state, as torch and the frameworks read it, served from a unit of ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_state

from .autograd import in_backward

__all__ = ["FSDPState", "UnitView"]


class UnitView(Protocol):
    """What the state is served from."""

    pre_forward: Callable[..., Any]
    post_forward: Callable[..., Any]

    def modules(self) -> Sequence[nn.Module]: ...
    def device(self) -> torch.device: ...
    def precision(self) -> MixedPrecisionPolicy: ...
    def parameters(self) -> Sequence[tuple[str, torch.Tensor]]: ...
    def states_of_model(self) -> Sequence[Any]: ...
    def is_root(self) -> bool: ...
    def has_run(self) -> bool: ...
    def finalizes_manually(self) -> bool: ...
    def is_active(self) -> bool: ...
    def is_unsharded(self) -> bool: ...
    def reshards_after_forward(self) -> bool: ...
    def option(self, name: str) -> Any: ...
    def set_option(self, name: str, value: Any) -> None: ...
    def start_reduction(self) -> None: ...
    def finish_reductions(self) -> None: ...


class _Facade:
    """Serves the names in its subclass's own body, and refuses all others.

    The refusal is no AttributeError, which `hasattr` and `getattr` would take for an answer.
    """

    _mfsdp_unit: UnitView

    def __init__(self, unit: UnitView) -> None:
        self._mfsdp_unit = unit

    def __getattribute__(self, name: str) -> Any:
        if name not in vars(type(self)) and not name.startswith(("__", "_mfsdp")):
            _refuse("read", self, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        served = vars(type(self)).get(name)
        if name.startswith("_mfsdp") or getattr(served, "fset", None):
            object.__setattr__(self, name, value)
        # verl marks idle groups as idle. A value that is there already needs no effect.
        elif name not in vars(type(self)) or value is not getattr(self, name):
            _refuse("set", self, name)

    def __delattr__(self, name: str) -> NoReturn:
        _refuse("delete", self, name)


def _refuse(verb: str, facade: _Facade, name: str) -> NoReturn:
    if (verb, name) == ("set", "_is_root"):  # by the first forward of a stock root
        raise NotImplementedError(
            "Something tried to set FSDPState._is_root on a module that mfsdp has sharded. torch's "
            "fully_shard cannot enclose such a module: shard the outer one with mfsdp too."
        )
    raise NotImplementedError(
        f"Something tried to {verb} {type(facade).__name__}.{name}, a private part of FSDP2 that "
        "mfsdp's engine does not offer. Use the public methods of FSDPModule, or keep torch's "
        "fully_shard and use mfsdp_fsdp2.attach."
    )


def _from_unit(method: str) -> property:
    return property(lambda self: getattr(self._mfsdp_unit, method)())


def _option(name: str) -> property:
    return property(
        lambda self: self._mfsdp_unit.option(name),
        lambda self, value: self._mfsdp_unit.set_option(name, value),
    )


def _training_state(facade: _Facade) -> Any:
    states = _fsdp_common.TrainingState
    if not facade._mfsdp_unit.is_active():
        return states.IDLE
    return states.PRE_BACKWARD if in_backward() else states.FORWARD


class FSDPCommContext(_Facade):
    """Only its identity counts: pipeline schedules tell by it whether `share_comm_ctx` was called.

    Our models need no sharing, since no buffer of theirs belongs to a communication stream.
    """

    def __init__(self) -> None:
        pass


class _WithCommContext(_Facade):
    def _mfsdp_share(self, context: Any) -> None:
        if not isinstance(context, FSDPCommContext):
            raise ValueError("share_comm_ctx cannot join torch's modules with mfsdp's.")
        self._mfsdp_comm_context = context


_COMM_CONTEXT = property(lambda self: self._mfsdp_comm_context, _WithCommContext._mfsdp_share)


class FSDPParam(_Facade):
    def __init__(self, name: str, sharded: torch.Tensor) -> None:
        self._mfsdp_name, self._mfsdp_sharded = name, sharded

    sharded_param = property(lambda self: self._mfsdp_sharded)
    _param_fqn = property(lambda self: self._mfsdp_name)


class FSDPParamGroup(_WithCommContext):
    """All of a unit's parameters, whatever their meshes, since its settings are for all."""

    def __init__(self, unit: UnitView, context: FSDPCommContext) -> None:
        self._mfsdp_unit, self._mfsdp_comm_context = unit, context

    comm_ctx = _COMM_CONTEXT
    device = _from_unit("device")
    mp_policy = _from_unit("precision")
    modules = _from_unit("modules")
    is_unsharded = _from_unit("is_unsharded")
    _reshard_after_forward = _from_unit("reshards_after_forward")
    _training_state = property(_training_state)
    reshard_after_backward = _option("reshards_after_backward")
    reduce_grads = _option("syncs_gradients")
    all_reduce_grads = _option("all_reduces_gradients")
    gradient_divide_factor = _option("divide_factor")
    reduce_scatter_unused_params = _option("zeros_for_unused")
    _all_reduce_hook = _option("reduce_hook")

    @property
    def fsdp_params(self) -> tuple[FSDPParam, ...]:
        return tuple(FSDPParam(*each) for each in self._mfsdp_unit.parameters())

    def post_backward(self, *_: Any) -> None:
        self._mfsdp_unit.start_reduction()


class FSDPStateContext(_Facade):
    all_states = _from_unit("states_of_model")
    manual_backward_finalization = _from_unit("finalizes_manually")


class FSDPState(_WithCommContext, _fsdp_state.FSDPState):
    """torch's look-ups take only an instance of its own class. Nothing is inherited from that."""

    def __init__(self, unit: UnitView) -> None:
        self._mfsdp_unit, self._mfsdp_comm_context = unit, FSDPCommContext()
        self._mfsdp_context = FSDPStateContext(unit)
        self._mfsdp_group = FSDPParamGroup(unit, self._mfsdp_comm_context)
        self._mfsdp_is_initialized = False

    _comm_ctx: Any = _COMM_CONTEXT
    _state_ctx: Any = property(lambda self: self._mfsdp_context)
    _device: Any = _from_unit("device")
    _mp_policy: Any = _from_unit("precision")
    _modules: Any = _from_unit("modules")
    _training_state: Any = property(_training_state)
    # torch's register_fsdp_forward_method calls these. As properties they add no stack frame.
    _pre_forward: Any = property(lambda self: self._mfsdp_unit.pre_forward)
    _post_forward: Any = property(lambda self: self._mfsdp_unit.post_forward)
    # TorchTitan reads this after validation, to finish a list's forward. Ours leaves none open.
    _modules_to_run_forward: Any = frozenset()
    _fsdp_param_groups: Any = property(lambda self: tuple(filter(None, [self._fsdp_param_group])))

    @property
    def _fsdp_param_group(self) -> Any:
        return self._mfsdp_group if self._mfsdp_unit.parameters() else None

    @property
    def _is_root(self) -> bool | None:  # type: ignore[override]
        is_known = self._mfsdp_is_initialized or self._mfsdp_unit.has_run()
        return self._mfsdp_unit.is_root() if is_known else None

    def _lazy_init(self) -> None:
        """All that is served can be read before the first forward."""
        for state in self._mfsdp_unit.states_of_model():
            state._mfsdp_note_initialized()

    def _mfsdp_note_initialized(self) -> None:
        self._mfsdp_is_initialized = True

    def _root_post_backward_final_callback(self, *_: Any, **__: Any) -> None:
        self._mfsdp_unit.finish_reductions()
