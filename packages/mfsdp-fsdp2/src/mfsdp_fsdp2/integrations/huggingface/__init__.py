"""Shards, trains and exports Hugging Face models (see docs/huggingface.md)."""

from .._adapting import require_release

require_release("transformers", "5.27")
require_release("accelerate", "1.16")

from ._accelerate import prepare  # noqa: E402
from ._pretrained import load_sharded, save_pretrained  # noqa: E402
from ._shard import shard_model  # noqa: E402
from ._trainer import Trainer  # noqa: E402

__all__ = ["Trainer", "load_sharded", "prepare", "save_pretrained", "shard_model"]
