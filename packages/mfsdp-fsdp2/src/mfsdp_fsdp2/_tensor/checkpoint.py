"""Describes a rank's piece of a tensor to torch.distributed.checkpoint."""

from __future__ import annotations

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .sharding import Sharding


def chunks(sharding: Sharding) -> list[ChunkStorageMetadata]:
    ndim = len(sharding.shape)
    if not sharding.shape.numel():
        # No rank holds an element, yet the checkpoint must list the tensor.
        return [ChunkStorageMetadata(torch.Size([0] * ndim), sharding.local_shape)]
    if not sharding.local_shape.numel():
        return []
    offsets = torch.Size(indices.start for indices in sharding.box[:ndim])
    return [ChunkStorageMetadata(offsets, sharding.local_shape[:ndim])]


def write_items(fqn: str, local: torch.Tensor, sharding: Sharding) -> list[WriteItem]:
    properties = TensorProperties.create_from_tensor(local)
    return [
        WriteItem(
            index=MetadataIndex(fqn, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, sharding.shape),
        )
        for chunk in chunks(sharding)
    ]
