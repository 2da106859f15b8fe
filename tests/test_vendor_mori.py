"""What the `mori` backend finds out about its node. tests/device/ has the tests with ranks."""

import ctypes.util
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from mfsdp_comm import CommunicationError
from mfsdp_comm_mori import (
    MoriBackend,
    _compat,
    _interface,
    _kernels,
    _machine,
    _nic_library,
    _nics,
)
from mori_node_stand_in import IONIC_SYMBOLS, IPV4, LINK_LOCAL, OLDER_FIRMWARE, Nic
from mori_stand_in import installed

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="MORI runs only there")


@pytest.fixture
def node():
    with installed() as mori:
        yield mori.machine


def test_says_why_it_is_unavailable(tmp_path):
    with mock.patch.object(_compat, "has_amd_gpu", lambda: False):
        assert "needs an AMD GPU" in MoriBackend.unavailable_reason(CPU)
    with installed():
        assert MoriBackend.unavailable_reason(CPU) is None
        assert "serves GPUs" in MoriBackend.unavailable_reason(torch.device("meta"))
        with mock.patch.dict(os.environ, ROCM_PATH=str(tmp_path)):
            assert "ROCM_PATH" in MoriBackend.unavailable_reason(CPU)
        with mock.patch.object(_machine, "shmem", side_effect=OSError("libpci.so.3: not found")):
            assert "libpci.so.3" in MoriBackend.unavailable_reason(CPU)
        with mock.patch.object(_compat, "rocm_version", lambda: "6.4.43482"):
            assert "ROCm 7.14.60850, and torch for ROCm 6.4" in MoriBackend.unavailable_reason(CPU)
        sys.modules["mori.ccl"] = None
        assert "pip install 'amd-mori" in MoriBackend.unavailable_reason(CPU)


@pytest.mark.parametrize(
    "kind, library, cure",
    [
        (ImportError, "libgrpc++.so.1.51", "Install libgrpc++-dev"),
        (ImportError, "libprotobuf.so.32", "exact version"),
        (OSError, "libamdhip64.so.7", "links ROCm 7"),
        (OSError, "libnuma.so.1", "libnuma and libdrm"),
    ],
)
def test_a_missing_library_is_not_blamed_on_the_wheel(node, kind, library, cure):
    error = kind(f"{library}: cannot open shared object file: No such file or directory")
    with mock.patch.object(_machine, "shmem", side_effect=error):
        reason = MoriBackend.unavailable_reason(CPU)
    assert library in reason and cure in reason and "pip install" not in reason


@pytest.mark.parametrize("minor, has_wheel", [(10, True), (11, False), (12, True), (13, False)])
def test_says_so_if_this_python_has_no_wheel(node, minor, has_wheel):
    sys.modules["mori.shmem"] = None
    with mock.patch.object(_machine, "sys", mock.Mock(version_info=(3, minor, 0))):
        assert (f"not for this 3.{minor}" not in MoriBackend.unavailable_reason(CPU)) == has_wheel


def test_diagnosis_reports_nics_and_settings(node):
    node.plug_in(Nic(state="1: DOWN"))
    os.environ["MORI_IB_GID_INDEX"] = "1"
    facts = MoriBackend.diagnose(CPU)
    assert facts["RDMA device ionic_0"].endswith("firmware 1.117.5-a-58, port 1 DOWN at 400 Gb/sec")
    assert (facts["RDMA devices"], facts["MORI_IB_GID_INDEX"]) == ("1", "1")


def test_diagnosis_has_every_fact_that_must_match(node):
    node.plug_in(Nic(), Nic("ionic_1", gids=(IPV4, LINK_LOCAL)), Nic("mlx5_0", firmware="28.4"))
    facts = MoriBackend.diagnose(CPU)
    assert [facts[name] for name in MoriBackend.preflight_must_match] == [
        *("1.2.4", "7.2.0", "1.117.5-a-58"),
        f"libionic.so, SHA-256 {hashlib.sha256(node.ionic_build).hexdigest()[:16]}",
        *("RoCE v2 on IPv4", "on"),
    ]


def test_nics_that_mori_will_not_use_are_not_judged(node):
    node.plug_in(Nic(), Nic("ionic_1", gids=()), Nic("mlx5_0", gids=()))
    assert len(list(_nics.problems())) == 1
    for choice in ("^ionic_1", "ionic_0, mlx5_0"):
        os.environ["MORI_RDMA_DEVICES"] = choice
        assert not list(_nics.problems())


def test_nics_without_ccqe_are_fine(node):
    node.plug_in(Nic(firmware=OLDER_FIRMWARE))
    assert not list(_nics.problems())
    node.plug_in(Nic(), Nic("ionic_1", OLDER_FIRMWARE))
    with mock.patch.dict(os.environ, MORI_DISABLE_IONIC_CCQE="1"):
        assert not list(_nics.problems())
    node.ionic_symbols = IONIC_SYMBOLS
    assert not list(_nics.problems())


@linux_only
def test_a_real_library_is_loaded_searched_and_hashed(monkeypatch):
    name = ctypes.util.find_library("m")
    needs = _nic_library.Needs(("libabsent.so", name), "", "cos absent_function")
    monkeypatch.setitem(_nic_library.NEEDS, "ionic", needs)
    assert "lacks absent_function," in _nic_library.problem("ionic")
    mapped = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    file = next(Path(path) for path in mapped if Path(path).name.startswith(("libm.", "libm-")))
    assert hashlib.sha256(file.read_bytes()).hexdigest()[:16] in _nic_library.fingerprint("ionic")


@pytest.mark.parametrize(
    "environment, expected",
    [
        ({}, None),
        ({"NCCL_SOCKET_IFNAME": "eth"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib,eth1"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1,lo"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^=docker0,eth0,eth1"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "eth", "MORI_SOCKET_IFNAME": "eth10"}, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "lo"}, "eth0"),
        ({"GLOO_SOCKET_IFNAME": "eth10"}, "eth10"),
    ],
)
def test_the_interface_is_an_exact_name(node, environment, expected):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert _interface.choose_interface() == expected


@linux_only
def test_this_machines_loopback_is_usable(monkeypatch):
    monkeypatch.setenv("MORI_SOCKET_IFNAME", "lo")
    assert _interface.choose_interface() == "lo"
    assert not _interface._is_usable("nowhere0")


def test_a_stale_compile_lock_is_named(node):
    lock = node.lock_of("ccl_kernels")
    lock.touch()
    os.utime(lock, (0, time.time() - 3600))
    with pytest.raises(CommunicationError, match=rf"{lock} is 360\d s old.*delete that file"):
        _kernels.compile_kernels()
    (node.cache / "ccl_kernels.hsaco").touch()  # Now MORI never looks at it.
    _kernels.compile_kernels()


def test_a_lock_from_the_future_is_named_too(node, monkeypatch):
    monkeypatch.setattr(_kernels, "_STALE_AFTER_SECONDS", 0.2)
    lock = node.lock_of("shmem_kernels")
    lock.touch()
    os.utime(lock, (0, time.time() + 3600))
    with pytest.raises(CommunicationError, match="delete that file"):
        _kernels.compile_kernels()


def test_another_programs_compiling_is_waited_for(node):
    node.lock_of("shmem_kernels").touch()
    threading.Timer(0.3, (node.cache / "shmem_kernels.hsaco").touch).start()
    _kernels.compile_kernels()
    assert node.compiled == ["ccl_kernels"]


@linux_only
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_processes_take_turns_to_compile_and_outlive_a_killed_one(node):
    context = multiprocessing.get_context("fork")
    compiling = context.Event()
    node.while_compiling = lambda: (compiling.set(), time.sleep(60))
    first = context.Process(target=_kernels.compile_kernels)
    first.start()
    assert compiling.wait(30)
    killed = threading.Event()
    node.while_compiling = lambda: killed.is_set() or pytest.fail("Two compile at once.")
    threading.Timer(0.3, lambda: (killed.set(), first.kill())).start()
    _kernels.compile_kernels()
    first.join()
    assert first.exitcode == -signal.SIGKILL and node.compiled == list(_kernels.KERNELS)
    assert not list(node.cache.glob(".*.lock"))
