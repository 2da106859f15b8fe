import pytest
import torch


def pytest_configure(config):
    if not torch.accelerator.is_available():
        raise pytest.UsageError("tests/device needs a GPU, or `./nox -s simulated`.")


def pytest_runtest_setup(item):
    if (
        item.get_closest_marker("simulated")
        and torch.accelerator.current_accelerator().type != "sim"
    ):
        pytest.skip("Needs the simulated GPU.")
