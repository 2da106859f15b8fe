"""The NIC vendors' libraries, which MORI loads to let the GPU post RDMA writes."""

import contextlib
import ctypes
import hashlib
from pathlib import Path
from typing import Any, NamedTuple


class Needs(NamedTuple):
    files: tuple[str, ...]  # Tried in order.
    prefix: str
    functions: str

    @property
    def symbols(self) -> list[str]:
        return [self.prefix + name for name in self.functions.split()]


# By kind of NIC, from MORI's dv_loader.hpp.
NEEDS = {
    "mlx5": Needs(
        ("libmlx5.so",),
        "mlx5dv_",
        "devx_general_cmd devx_umem_reg devx_umem_dereg devx_alloc_uar devx_free_uar "
        "devx_query_eqn devx_obj_create devx_obj_modify devx_obj_destroy init_obj",
    ),
    "bnxt": Needs(
        ("libbnxt_re.so", "libbnxt_re-rdmav59.so", "libbnxt_re-rdmav34.so"),
        "bnxt_re_dv_",
        "umem_reg umem_dereg create_cq destroy_cq init_obj create_qp destroy_qp modify_qp",
    ),
    "ionic": Needs(
        ("libionic.so",),
        "ionic_dv_",
        "get_ctx qp_get_udma_idx get_cq get_qp pd_set_sqcmb pd_set_rqcmb pd_set_udma_mask",
    ),
}


def load(kind: str) -> Any:
    """None if it is not installed."""
    for name in NEEDS[kind].files:
        with contextlib.suppress(OSError):
            return _open(name)
    return None


def problem(kind: str) -> str | None:
    library, needs = load(kind), NEEDS[kind]
    cure = "Install the NIC vendor's own build that matches the driver, also inside a container."
    if library is None:
        return f"MORI drives {kind} NICs through {needs.files[0]}, which does not load. {cure}"
    if missing := [name for name in needs.symbols if not hasattr(library, name)]:
        return f"This {needs.files[0]} lacks {', '.join(missing)}, which MORI calls. {cure}"
    return None


def fingerprint(kind: str) -> str:
    """The libraries' names carry no useful version."""
    if (library := load(kind)) is None:
        return "missing"
    return f"{NEEDS[kind].files[0]}, SHA-256 {hashlib.sha256(_contents(library)).hexdigest()[:16]}"


def _open(name: str) -> Any:
    return ctypes.CDLL(name)


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


def _contents(library: Any) -> bytes:
    """Of the file that the loader chose. In glibc, a library's handle is its link map."""
    return Path(_LinkMap.from_address(library._handle).path.decode()).read_bytes()
