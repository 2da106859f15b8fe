"""Table-wise TorchRec tables changing ranks, by our `reshard` and by TorchRec's."""

from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from ..torchrec import reshard
from .timing import race

_COLUMNS = 64


def measure(count: int, rows: int, moved: int, repeats: int) -> dict[str, float]:
    """Milliseconds to move the first `moved` of `count` tables to the other rank."""
    ours, theirs = _Model(count, rows, moved), _Model(count, rows, moved)
    rivals = {
        "reshard": lambda: reshard(ours.model, {"tables": ours.next_change()}),
        "TorchRec's own": lambda: theirs.model.reshard({"tables": (0, theirs.next_change())}),
    }
    times = race(rivals, max(repeats // 5, 1))
    for number, weight in enumerate(ours.weights()):
        if not all((shard.tensor == number).all() for shard in weight.local_shards()):
            raise RuntimeError("The reshard gave wrong values.")
    return times


class _Model:
    def __init__(self, count: int, rows: int, moved: int) -> None:
        self._names = [f"t{number}" for number in range(count)]
        self._moved, self._changes = moved, 0
        configs = [
            EmbeddingBagConfig(rows, _COLUMNS, name, feature_names=[name]) for name in self._names
        ]
        self._tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self._sharder = EmbeddingBagCollectionSharder()
        # TorchRec's reshard needs a dense part, so that DDP wraps the model.
        module = torch.nn.ModuleDict({"tables": self._tables, "dense": torch.nn.Linear(1, 1)})
        plan = ShardingPlan({"tables": self._plan()})
        self.model = DistributedModelParallel(module, plan=plan, sharders=[self._sharder])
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
        shardings = {
            name: table_wise((n + self._changes * (n < self._moved)) % 2, compute_kernel="fused")
            for n, name in enumerate(self._names)
        }
        return construct_module_sharding_plan(self._tables, shardings, self._sharder, 2, 2, "cpu")
