"""Where the scales of a quantized buffer lie."""

import functools
import json
import math

from mfsdp_layout import GlobalLayout

from mfsdp_comm._alignment import ceil_div
from mfsdp_comm._quantization import BlockFormat


@functools.lru_cache(maxsize=64)
def scale_layout(format: BlockFormat, layout: GlobalLayout) -> GlobalLayout:
    """One element for each block, on the rank that holds the block.

    Closely packed scales make uneven lanes, whose gather is a broadcast for each rank. So where
    every block is full, the scales keep the values' padding, shrunk by the size of a block.
    """
    blocks = {name: (1,) * (len(layout.shape(name)) - 2) + format.block for name in layout.names}
    packed, ratio = layout.per_block(blocks), math.prod(format.block)
    are_full = all(
        math.prod(layout.shape(name)) == ratio * math.prod(packed.shape(name)) for name in blocks
    )
    if not are_full or not all(lane.is_even for lane in layout.lanes):
        return packed
    shards = [lane.boundary(1) for lane in layout.lanes]
    # A layout with chosen offsets can only be made from its stored form.
    document = json.loads(packed.to_json())
    document["lanes"] = [{"numel": ceil_div(each, ratio) * layout.world_size} for each in shards]
    for tensor in document["tensors"]:
        lane, offset = layout.locate(tensor["name"])
        rank, within = divmod(offset, shards[lane] or 1)
        # Rounding up keeps a tensor that goes on in the next shard flush with this one's end.
        start = rank * ceil_div(shards[lane], ratio) + ceil_div(within, ratio)
        tensor.update(lane=lane, offset=start)
    return GlobalLayout.from_json(json.dumps(document))
