"""MORI's stand-in and our sizes, against the Python in the real amd-mori wheel.

`./nox -s tests` downloads the wheel. Its native library is replaced by a mock, so no data moves.
"""

import contextlib
import importlib
import inspect
import os
import random
import sys
import zipfile
from pathlib import Path
from unittest import mock

import mori_stand_in
import pytest
import torch
from mfsdp_comm_mori._drivers import build_driver
from mfsdp_comm_mori._settings import Settings, export
from mfsdp_comm_mori._sizes import sizes_for
from mfsdp_comm_mori._topology import Topology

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
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])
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
