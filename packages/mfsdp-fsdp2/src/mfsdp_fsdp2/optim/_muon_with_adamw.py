"""One optimizer for a whole model: Muon for its hidden matrices, and AdamW for the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from ._adamw_step import check_adamw_options
from ._local import StateMetadata, local_gradient, local_state, local_weight
from ._muon import Muon

Head = nn.Module | torch.Tensor | Iterable[nn.Module | torch.Tensor]


class MuonWithAdamW(Muon):
    """Trains embeddings, the head and all that is not a matrix with AdamW, and the rest with Muon.

    The first parameter group is Muon's. The second has `"use_muon": False`, and AdamW's options.

    Args:
        head: The modules or parameters that AdamW takes too; `()` for none. By default it is
            `model.get_output_embeddings()`, or else the model's last `nn.Linear`.
        adamw_lr, adamw_betas, adamw_eps, adamw_weight_decay: As in `torch.optim.AdamW`.
        lr, muon_options: As in `Muon`.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        head: Head | None = None,
        adamw_lr: float = 1e-3,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 1e-2,
        **muon_options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"MuonWithAdamW takes the model itself, not a {type(model).__name__}: it has to "
                "see which parameters are embeddings."
            )
        self._adamw_defaults = {
            "lr": adamw_lr,
            "betas": adamw_betas,
            "eps": adamw_eps,
            "weight_decay": adamw_weight_decay,
        }
        hidden, others = _split(model, _find_head(model) if head is None else head)
        super().__init__(hidden, lr, **muon_options)
        if others:
            self.add_param_group({"params": others, "use_muon": False})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_adamw_defaults": self._adamw_defaults}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.setdefault("use_muon", True):
            super().add_param_group(param_group)
            return
        param_group.update({**self._adamw_defaults, **param_group})
        muon_only = self.defaults.keys() - param_group.keys()
        super().add_param_group(param_group)
        for key in muon_only:
            del param_group[key]

    def _check_group(self, group: Mapping[str, Any]) -> None:
        if group["use_muon"]:
            super()._check_group(group)
        else:
            check_adamw_options(group)

    def _update(self, groups: list[dict[str, Any]]) -> None:
        super()._update([group for group in groups if group["use_muon"]])
        for group in groups:
            if not group["use_muon"]:
                self._update_with_adamw(group)

    def _update_with_adamw(self, group: dict[str, Any]) -> None:
        parameters = [each for each in group["params"] if each.grad is not None]

        def moment(parameter: torch.Tensor, key: str) -> torch.Tensor:
            metadata = StateMetadata.like(parameter)
            return local_state(self.state[parameter], key, metadata, parameter.device)

        adamw(
            [local_weight(each) for each in parameters],
            [local_gradient(each) for each in parameters],
            [moment(each, "exp_avg") for each in parameters],
            [moment(each, "exp_avg_sq") for each in parameters],
            [],
            [
                self.state[each].setdefault("step", torch.zeros((), device="cpu"))
                for each in parameters
            ],
            has_complex=any(each.is_complex() for each in parameters),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


_Named = list[tuple[str, nn.Parameter]]


def _split(model: nn.Module, head: Head) -> tuple[_Named, _Named]:
    """Muon's parameters, and AdamW's."""
    parts = [head] if isinstance(head, (nn.Module, torch.Tensor, str)) else list(head)
    parts += [each for each in model.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))]
    known = set(model.parameters())
    taken: set[torch.Tensor] = set()
    for part in parts:
        parameters = set(part.parameters()) if isinstance(part, nn.Module) else {part}
        if not parameters <= known:
            raise ValueError(
                f"head holds a {type(part).__name__} that is not part of the model. Pass its "
                "modules or parameters themselves, as they are after fully_shard."
            )
        taken |= parameters
    hidden: _Named = []
    others: _Named = []
    for name, each in model.named_parameters():
        is_hidden = each.ndim == 2 and not each.is_complex() and each not in taken
        (hidden if is_hidden else others).append((name, each))
    if not hidden:
        raise ValueError("The model has no hidden matrices for Muon. Use torch.optim.AdamW.")
    return hidden, others


def _find_head(model: nn.Module) -> nn.Module:
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(declared, nn.Module):
        return declared
    linears = [each for each in model.modules() if isinstance(each, nn.Linear)]
    stacks: list[nn.Module] = [
        each for each in model.modules() if isinstance(each, (nn.ModuleList, nn.ModuleDict))
    ]
    stacks += [
        each for each in model.modules() if isinstance(each, nn.Sequential) and each is not model
    ]
    if not linears or any(linears[-1] in stack.modules() for stack in stacks):
        raise ValueError(
            f"Cannot tell which module is the head of this {type(model).__name__}: it does not "
            "end in an nn.Linear outside its layers. Pass head=module, or head=() if it has none "
            "or shares the embedding's weight."
        )
    return linears[-1]
