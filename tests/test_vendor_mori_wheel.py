"""MORI's stand-in and our sizes, against the Python in the real amd-mori wheel.

`./nox -s tests` downloads the wheel. Its native library is replaced by a mock, so no data moves.
"""

import contextlib
import importlib
import inspect
import os
import random
import re
import sys
import zipfile
from pathlib import Path
from unittest import mock

import mori_node_stand_in
import mori_stand_in
import pytest
import torch
from mfsdp_comm import CommunicationError
from mfsdp_comm_mori import _compat, _kernels, _nic_library
from mfsdp_comm_mori._drivers import build_driver
from mfsdp_comm_mori._gatherer import Gatherer
from mfsdp_comm_mori._settings import Settings, export
from mfsdp_comm_mori._sizes import sizes_for
from mfsdp_comm_mori._topology import Topology
from packaging.requirements import Requirement

MIB = 1 << 20
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mori(tmp_path_factory):
    downloaded = (Path(__file__).parents[1] / ".nox").glob("mori-*/*.whl")
    wheel = os.environ.get("MFSDP_TEST_MORI_WHEEL") or next(downloaded, None)
    if wheel is None:
        pytest.skip("Run `./nox -s tests`, or point MFSDP_TEST_MORI_WHEEL at the amd-mori wheel.")
    folder = tmp_path_factory.mktemp("amd-mori")
    with zipfile.ZipFile(wheel) as archive:
        wanted = (".py", "_kernels.hip", "/sdma_pkt_struct.h", "/dv_loader.hpp")
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith(wanted)])
    sys.path.insert(0, str(folder))
    sys.modules["mori.cpp"] = mock.MagicMock()
    try:
        yield importlib.import_module("mori")
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] == "mori"]:
            del sys.modules[name]


@pytest.fixture
def native(mori):
    """The mock that receives MORI's native calls."""
    collective = importlib.import_module("mori.ccl.collective")
    kernels = {"_ensure_ccl_jit": mock.DEFAULT, "_get_ccl_func": mock.DEFAULT}
    mori.cpp.reset_mock()
    mori.cpp.shmem_ptr_p2p.return_value = 0  # Nodes are linked by RDMA.
    with mock.patch.dict(os.environ), mock.patch.multiple(collective, **kernels):
        yield mori.cpp


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


@pytest.mark.parametrize("name", mori_stand_in.SHMEM)
def test_functions_have_the_real_signatures(mori, name):
    assert parameters(getattr(mori_stand_in.Mori, name)) == parameters(getattr(mori.shmem, name))
    assert hasattr(mori.shmem, "MORI_SHMEM_INIT_WITH_UNIQUEID")


@pytest.mark.parametrize("stand_in", mori_stand_in.CCL)
def test_classes_have_the_real_signatures(mori, stand_in):
    real = getattr(mori.ccl, stand_in.__name__)
    methods = {name: each for name, each in vars(stand_in).items() if inspect.isfunction(each)}
    assert len(methods) >= 2
    for name, method in methods.items():
        assert parameters(method) == parameters(getattr(real, name)), name


def real_driver(topology, workspace, shard_bytes):
    settings = Settings("device", workspace, None, None)
    sizes = sizes_for(shard_bytes * topology.ranks, topology, settings)
    export(settings, sizes.heap)
    return build_driver(0, topology, sizes, settings, CPU), sizes


@pytest.mark.parametrize("workspace", ["plain", "compact"])
@pytest.mark.parametrize("topology", [Topology(2, 8), Topology(16, 1), Topology(3, 4)])
@pytest.mark.parametrize("shard_bytes", [MIB, 9 * MIB, 500 * MIB])
def test_we_predict_what_mori_takes_from_the_heap(native, topology, workspace, shard_bytes):
    _, sizes = real_driver(topology, workspace, shard_bytes)
    transit = native.IntraNodeSubGroupAllgatherSdmaHandle.call_args.args[2]
    ring = native.InterNodeRingAllgatherHandle.call_args.args[2]
    assert transit + ring == sizes.in_heap < sizes.heap


def test_a_gather_on_one_node_is_fenced_and_does_not_block(native):
    driver, sizes = real_driver(Topology(1, 2), "plain", MIB)
    assert sum(native.AllgatherSdmaHandle.call_args.args[2:4]) == sizes.in_heap
    shard, output, stream = torch.ones(4, dtype=torch.int32), torch.ones(8, dtype=torch.int32), 7
    driver.start(shard, output, stream)
    assert native.mock_calls[-3:] == [
        mock.call.shmem_barrier_on_stream(stream),
        mock.call.AllgatherSdmaHandle().prepare_sync(
            shard.data_ptr(), output.data_ptr(), 4, stream
        ),
        mock.call.AllgatherSdmaHandle().finish_sync(output.data_ptr(), 4, stream, capturing=True),
    ]


@pytest.mark.parametrize("workspace", ["plain", "compact"])
@pytest.mark.parametrize("shard_bytes", [8 * MIB - 16, 8 * MIB])
def test_we_predict_when_mori_registers_an_output(mori, native, workspace, shard_bytes):
    driver, _ = real_driver(Topology(2, 1), workspace, 9 * MIB)
    shard = torch.empty(shard_bytes // 4, dtype=torch.int32)
    output = torch.empty(18 * MIB // 4, dtype=torch.int32)  # Larger than the gather, as ours is.
    with contextlib.ExitStack() as stack:
        for gpu_only in ("_call_pipe_band", "_cu_copyout_finish"):
            stack.enter_context(mock.patch.object(mori.ccl.HierAllGather, gpu_only))
        for _ in range(3):
            driver.start(shard, output, None)
    handle = native.IntraNodeSubGroupAllgatherSdmaHandle()
    assert handle.register_output_buffer.call_count == driver.registers_output(shard_bytes)


def test_the_stand_in_caches_outputs_as_mori_does(mori, native):
    os.environ["MORI_ENABLE_SDMA"] = "1"
    real = mori.ccl.HierAllGather(0, 2, 16, 32, ranks_per_node=1, slice_direct=True)
    register = native.IntraNodeSubGroupAllgatherSdmaHandle().register_output_buffer
    cache, memory, choices = mori_stand_in.OutputCache(), torch.empty(64), random.Random(0)
    misses = 0
    for _ in range(500):
        output = memory[8 * choices.randrange(7) :][: choices.choice([8, 8, 8, 12])]
        real._ensure_output_registered(output)
        misses += cache.misses(output.data_ptr(), output.nbytes)
        assert register.call_count == misses
    assert 100 < misses < 400


def header(mori, name):
    return next(Path(mori.__file__).parent.rglob(name)).read_text("utf-8")


def test_a_huge_shard_goes_in_pieces_that_fit_a_packet(mori, native):
    bits = re.search(r"count : (\d+);", header(mori, "sdma_pkt_struct.h"))[1]
    assert 1 << int(bits) == mori_stand_in.PACKET_BYTES
    shard_bytes = 128256 * 8192 * 4 // 2  # Llama-70B's embeddings in float32, on two ranks.
    driver, sizes = real_driver(Topology(1, 2), "auto", shard_bytes)
    output = torch.empty(2, shard_bytes, dtype=torch.uint8, device="meta")
    with mock.patch.object(_compat, "cuda", mori_stand_in.NoGpu()) as gpu:
        gpu.Stream().cuda_stream = 7
        Gatherer(driver, 2, sizes.shard, output.device).start(output.view(-1), output[0])
    sent = [4 * call.args[2] for call in native.AllgatherSdmaHandle().prepare_sync.call_args_list]
    assert sum(sent) == shard_bytes > mori_stand_in.PACKET_BYTES and max(sent) == 512 * MIB


def test_we_know_what_mori_needs_of_a_nics_library(mori):
    apis = re.findall(r"bool Load\(\) \{(.*?)\n  \}", header(mori, "dv_loader.hpp"), re.DOTALL)
    for api, needs in zip(apis, _nic_library.NEEDS.values(), strict=True):
        symbols = dict(re.findall(r'(\w+) =\s+\(\w+\)DvLoadSymbol\(handle, "(\w+)"', api))
        assert needs.symbols == [symbols[n] for n in re.findall(r"\w+", api.split("return")[-1])]
        assert list(needs.files) == re.findall(r'DvLoadLibrary\("(.*)"\)', api)


@pytest.mark.parametrize("disable", ["", "1", "true"])
@pytest.mark.parametrize("builds", [[45], [58], [58, 77], [45, 58], [77, 77]])
def test_the_stand_in_chooses_ccqe_as_mori_does(mori, tmp_path, monkeypatch, builds, disable):
    core, node = importlib.import_module("mori.jit.core"), mori_node_stand_in.Node(tmp_path)
    node.nics = [mori_node_stand_in.Nic(firmware=f"1.117.5-a-{build}") for build in builds]
    monkeypatch.setenv("MORI_DISABLE_IONIC_CCQE", disable)
    monkeypatch.setattr(core, "_get_ionic_fw_versions", lambda: [n.firmware for n in node.nics])
    monkeypatch.setattr(core, "_lib_has_ionic_ccqe", lambda: True)
    assert node.is_ccqe_enabled() == core.is_ccqe_enabled.__wrapped__()
    for name in mori_node_stand_in.JIT:
        assert parameters(getattr(node, name)) == parameters(getattr(core, name))


@pytest.fixture
def hipcc(mori, tmp_path, monkeypatch):
    """Takes the compiler's place in MORI's real compiling and caching."""
    core = importlib.import_module("mori.jit.core")
    monkeypatch.setenv("MORI_JIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MORI_DEVICE_NIC", "mlx5")
    monkeypatch.setattr(core, "detect_build_config", lambda: mock.Mock(arch="gfx942"))

    def run(config, source, includes, output):
        assert not list(tmp_path.rglob("*.lock")), "A kill would leave MORI's lock behind."
        output.touch()

    with mock.patch.object(core, "_hipcc_genco", side_effect=run) as compiler:
        yield compiler


def test_mori_has_nothing_left_to_compile_when_it_starts(mori, hipcc):
    _kernels.compile_kernels()
    shmem, collective = mori.shmem, mori.ccl.collective
    assert hipcc.call_count == 2
    loader = mock.Mock(_compiled_hsaco={}, **{"load_hip_module.return_value": None})
    with (
        mock.patch("mori.jit.core.FileBaton", side_effect=AssertionError("MORI takes its lock.")),
        mock.patch("mori.shmem.api._current_hip_device"),
        mock.patch.dict(sys.modules, {"mori.ops._jit_loader": loader}),
    ):
        shmem.shmem_init_attr(1, 0, 2, bytes(128))
        collective._ensure_ccl_jit()
    assert list(loader._compiled_hsaco) == ["ccl_kernels"]


def test_the_lock_that_mori_leaves_is_named(mori, hipcc, tmp_path):
    hipcc.side_effect = KeyboardInterrupt
    never_released = mock.patch("mori.jit.core.FileBaton.__exit__", return_value=False)
    with never_released, pytest.raises(KeyboardInterrupt):
        importlib.import_module("mori.jit.core").compile_genco("shmem_kernels")
    (lock,) = tmp_path.rglob("*.lock")
    os.utime(lock, (0, 0))
    with pytest.raises(CommunicationError, match=re.escape(str(lock))):
        _kernels.compile_kernels()


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_the_extra_asks_for_a_wheel_only_where_there_is_one(python):
    project = Path(__file__).parents[1] / "packages" / "mfsdp-comm-mori" / "pyproject.toml"
    marker = Requirement(re.search(r'"(amd-mori.*)"', project.read_text("utf-8"))[1]).marker
    assert marker.evaluate({"python_version": python}) == (python in ("3.10", "3.12"))
