"""Table-wise TorchRec tables changing ranks, by our `reshard` and by TorchRec's."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from ..torchrec import reshard
from .timing import CPU, race

_COLUMNS = 64


def measure(
    count: int, rows: int, moved: int, repeats: int, device: torch.device = CPU
) -> dict[str, float]:
    """Milliseconds to move the first `moved` of `count` tables to the next rank."""
    ours, theirs = _Model(count, rows, moved, device), _Model(count, rows, moved, device)
    rivals = {
        "reshard": lambda: reshard(ours.model, {"tables": ours.next_change()}),
        "TorchRec's own": lambda: theirs.model.reshard({"tables": (0, theirs.next_change())}),
    }
    times = race(rivals, max(repeats // 5, 1), device)
    for number, weight in enumerate(ours.weights()):
        if not all((shard.tensor == number).all() for shard in weight.local_shards()):
            raise RuntimeError("The reshard gave wrong values.")
    return times


class _Model:
    def __init__(self, count: int, rows: int, moved: int, device: torch.device) -> None:
        self._device = device
        self._names = [f"t{number}" for number in range(count)]
        self._moved, self._changes = moved, 0
        configs = [
            EmbeddingBagConfig(rows, _COLUMNS, name, feature_names=[name]) for name in self._names
        ]
        self._tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self._sharder = EmbeddingBagCollectionSharder()
        # TorchRec's reshard needs a dense part, so that DDP wraps the model.
        dense = torch.nn.Linear(1, 1, device=device)
        module = torch.nn.ModuleDict({"tables": self._tables, "dense": dense})
        plan = ShardingPlan({"tables": self._plan()})
        self.model = DistributedModelParallel(
            module, device=device, plan=plan, sharders=[self._sharder]
        )
        for number, weight in enumerate(self.weights()):
            for shard in weight.local_shards():
                shard.tensor.fill_(number)

    def weights(self) -> list[Any]:
        state = self.model.state_dict()
        return [state[f"tables.embedding_bags.{name}.weight"] for name in self._names]

    def next_change(self) -> dict[str, Any]:
        self._changes += 1
        plan = self._plan()
        return {name: plan[name] for name in self._names[: self._moved]}

    def _plan(self) -> Any:
        ranks = dist.get_world_size()
        shardings = {
            name: table_wise(
                (n + self._changes * (n < self._moved)) % ranks, compute_kernel="fused"
            )
            for n, name in enumerate(self._names)
        }
        ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        return construct_module_sharding_plan(
            self._tables, shardings, self._sharder, ranks_per_node, ranks, self._device.type
        )
