"""Shards, trains and exports Hugging Face models (see docs/huggingface.md)."""

from .._adapting import require_release

require_release("transformers", "4.57", "5.27")
require_release("accelerate", "1.10", "1.16")

from ._accelerate import prepare  # noqa: E402
from ._pretrained import load_sharded, save_pretrained  # noqa: E402
from ._shard import shard_model  # noqa: E402
from ._trainer import Trainer, adopt_other_trainers  # noqa: E402

adopt_other_trainers()

__all__ = ["Trainer", "load_sharded", "prepare", "save_pretrained", "shard_model"]
