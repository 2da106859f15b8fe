"""What the stand-in takes for granted, against a real torch and NCCL. None of it needs a GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm_nccl import _compat, _native

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="Needs a GPU build of torch.")


def test_torch_has_what_the_stand_in_plays():
    real = dist.ProcessGroupNCCL
    assert "symm: bool" in real.register_mem_pool.__doc__
    names = {"mem_allocator", "deregister_mem_pool", "supports_tensor_alloc", "_comm_ptr"}
    assert names <= set(dir(real))
    assert hasattr(real, "_is_initialized") or hasattr(real.Options(), "lazy_init")
    assert _compat.nccl_version() >= (2, 27)


def test_the_library_that_torch_loaded_is_asked_about_windows():
    version = _compat.nccl_version()
    if not torch.version.hip:
        found = hasattr(_compat.linked_libraries(), "ncclCommQueryProperties")
        assert found == (version >= (2, 29))
    assert _native.makes_windows(0, version) is None  # It refuses a null communicator.


def test_the_properties_lie_where_nccls_header_has_them(tmp_path):
    headers = Path(torch.__file__).parents[1].glob("nvidia/nccl/include/**/*.h")
    pattern = r"struct ncclCommProperties \{.*?deviceApiSupport;"
    found = [match[0] for each in headers if (match := re.search(pattern, each.read_text(), re.S))]
    if not found or not shutil.which("c++"):
        pytest.skip("Needs the header of NCCL 2.29 or later, and a compiler.")
    ours = {"magic": "magic", "version": "version", "deviceApiSupport": "device_api_support"}
    checks = [
        f"static_assert(offsetof(ncclCommProperties, {theirs}) == {field.offset});"
        for theirs, name in ours.items()
        for field in [getattr(_native._Properties, name)]
    ]
    source = tmp_path / "check.cpp"
    source.write_text("\n".join(["#include <stddef.h>", found[0], "};", *checks]))
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", source], check=True, timeout=60)
