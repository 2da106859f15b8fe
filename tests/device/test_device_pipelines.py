"""Pipeline schedules, where streams matter."""

import pytest
from device_harness import device_mesh, on_devices
from test_pipelines import Pipeline


@pytest.mark.parametrize("name", ["1F1B", "DualPipeV"])
@on_devices(4)
def test_a_pipeline_of_sharded_stages(name):
    Pipeline(name, mesh=device_mesh(2, 2, names=("pp", "dp"))).train(2)
