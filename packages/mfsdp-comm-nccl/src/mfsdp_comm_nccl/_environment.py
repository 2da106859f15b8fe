"""Environment variables that NCCL reads once, and never overriding what the user set."""

import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from mfsdp_comm import CommunicationError

REGISTER_HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
_REGISTER = "MFSDP_NCCL_REGISTER"


class Variable(NamedTuple):
    name: str
    value: str
    essential: bool = False  # Without it the backend would do nothing that `torch` does not.
    read_by_torch: bool = False  # Then it was read when the process group was made.


def is_on(name: str) -> bool | None:
    """A flag's value, or None if it is not set."""
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "n", "no", "f", "false") if value else None


def registration_mode() -> str:
    return os.environ.get(_REGISTER) or "auto"


def registration_mode_problem() -> str | None:
    if registration_mode() in ("auto", "manual"):
        return None
    return f"{_REGISTER} is {registration_mode()!r}. Set it to 'auto' or 'manual'."


def provide(variables: Iterable[Variable], *, nccl_has_started: bool) -> None:
    """Set the variables that are unset and still unread. Warn or raise about the other unset."""
    unset = [variable for variable in variables if not os.environ.get(variable.name)]
    late = [variable for variable in unset if nccl_has_started or variable.read_by_torch]
    if late:
        exports = " ".join(f"{variable.name}={variable.value}" for variable in late)
        message = (
            f"It is too late to set {', '.join(variable.name for variable in late)}: the process "
            f"group has read the environment. Run `export {exports}` before starting the job."
        )
        if any(variable.essential for variable in late):
            raise CommunicationError(message)
        warnings.warn(message, stacklevel=2)
    os.environ.update({each.name: each.value for each in unset if each not in late})


def report() -> dict[str, str]:
    names = ("NCCL_CTA_POLICY", "NCCL_CUMEM_ENABLE", "NCCL_LOCAL_REGISTER", "NCCL_NVLS_ENABLE")
    return {
        name: os.environ.get(name, "unset")
        for name in (*names, "NCCL_PXN_DISABLE", "NCCL_WIN_ENABLE", REGISTER_HOOK, _REGISTER)
    }
