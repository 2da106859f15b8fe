"""A node as MORI's stand-in finds it: boot id, ROCm, RDMA NICs, their library, and the compiler."""

import os
import shutil
import types
from pathlib import Path
from typing import NamedTuple

from vendor_rules import require

CCQE_FIRMWARE, OLDER_FIRMWARE = "1.117.5-a-58", "1.117.5-a-45"
NO_GID = "0000:0000:0000:0000:0000:0000:0000:0000"
LINK_LOCAL = "fe80:0000:0000:0000:0690:81ff:fe00:0001"
IPV4 = "0000:0000:0000:0000:0000:ffff:0a00:0001"
CREATE_CCQE = "ionic_dv_create_cq_ex"
IONIC_SYMBOLS = frozenset(
    f"ionic_dv_{name}"
    for name in (
        *("get_ctx", "qp_get_udma_idx", "get_cq", "get_qp"),
        *("pd_set_sqcmb", "pd_set_rqcmb", "pd_set_udma_mask"),
    )
)


class Nic(NamedTuple):
    name: str = "ionic_0"
    firmware: str = CCQE_FIRMWARE
    gids: tuple[str, ...] = (LINK_LOCAL, IPV4, NO_GID)
    state: str = "4: ACTIVE"


class Node:
    """Tests change its attributes, and call `plug_in`, before the backend opens."""

    def __init__(self, folder):
        self.folder = folder
        self.boot_id, self.sysfs, self.cache = (folder / n for n in ("boot_id", "nics", "jit"))
        self.host_name = None
        self.interfaces = ["docker0", "eth0", "eth10", "lo"]
        self.mori_version = "1.2.4"
        self.ionic_symbols = IONIC_SYMBOLS | {CREATE_CCQE}  # None without libionic.
        self.ionic_build = b"libionic"
        self.while_compiling = lambda: None
        self.compiled = []
        for path in ("bin/hipcc", ".info/version"):
            (folder / path).parent.mkdir()
            (folder / path).write_text("7.2.0\n")
        self.plug_in(Nic())
        self.jit = types.ModuleType("mori.jit.core")
        self.jit.FileBaton = FileBaton
        vars(self.jit).update({name: getattr(self, name) for name in JIT})

    def plug_in(self, *nics):
        self.nics = nics
        shutil.rmtree(self.sysfs, ignore_errors=True)
        for nic in nics:
            files = {"fw_ver": nic.firmware, "ports/1/state": nic.state}
            files["ports/1/rate"] = "400 Gb/sec"
            for index, gid in enumerate(nic.gids):
                files[f"ports/1/gids/{index}"] = gid
                files[f"ports/1/gid_attrs/types/{index}"] = "RoCE v2"
            for name, text in files.items():
                path = self.sysfs / nic.name / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{text}\n")

    def open_library(self, name):
        if name != "libionic.so" or self.ionic_symbols is None:
            raise OSError(f"{name}: cannot open shared object file")
        return types.SimpleNamespace(**dict.fromkeys(self.ionic_symbols))

    def require_rdma(self):
        nics = [nic for nic in self.nics if "ionic" in nic.name and nic.state == "4: ACTIVE"]
        if chosen := os.environ.get("MORI_RDMA_DEVICES"):
            nics = [nic for nic in nics if (nic.name in chosen) != chosen.startswith("^")]
        require(nics, "an active NIC, or the process aborts")
        require(IONIC_SYMBOLS.issubset(self.ionic_symbols or ()), "the NIC's library")
        require(self.detect_nic_type() == "ionic", "kernels for the NIC that it uses")
        index = os.environ.get("MORI_IB_GID_INDEX")
        for nic in nics:
            require(set(nic.gids[int(index) :][:1] if index else nic.gids) - {NO_GID}, "a GID")
            collapsed = self._may_collapse(("1",)) and nic.firmware >= CCQE_FIRMWARE
            require(collapsed == self.is_ccqe_enabled(), "kernels for each NIC's queue format")

    def _may_collapse(self, disabling):
        disabled = os.environ.get("MORI_DISABLE_IONIC_CCQE", "").lower() in disabling
        return not disabled and CREATE_CCQE in (self.ionic_symbols or ())

    def detect_nic_type(self):
        ionic = sum("ionic" in nic.name for nic in self.nics) * 2 > len(self.nics)
        return os.environ.get("MORI_DEVICE_NIC") or ("ionic" if ionic else "mlx5")

    def is_ccqe_enabled(self):
        firmware = {nic.firmware for nic in self.nics if "ionic" in nic.name}
        eligible = len(firmware) == 1 and min(firmware) >= CCQE_FIRMWARE
        return eligible and self._may_collapse(("1", "true", "on", "yes"))

    def lock_of(self, kernel_name):
        self.cache.mkdir(exist_ok=True)
        return self.cache / f".{kernel_name}.hsaco.lock"

    def compile_genco(self, kernel_name, source_dir="src/ops/kernels"):
        kernel = self.cache / f"{kernel_name}.hsaco"
        if not kernel.is_file():
            with self.jit.FileBaton(self.lock_of(kernel_name), wait_for=str(kernel)) as baton:
                if not (baton.skipped or kernel.is_file()):
                    self.while_compiling()
                    self.compiled.append(kernel_name)
                    kernel.touch()
        return str(kernel)


JIT = ("compile_genco", "detect_nic_type", "is_ccqe_enabled")


class FileBaton:
    skipped = False

    def __init__(self, lock_path, wait_for=None):
        self._path = Path(lock_path)

    def __enter__(self):
        require(not self._path.exists(), "no stale compile lock, or it waits for ever")
        self._path.touch()
        return self

    def __exit__(self, *error):
        self._path.unlink()
