"""`WeightSync`: a kept `transfer` plan, with a map in front of it.

Note [Links]
The map cuts both sides' tensors into *links*: blocks of values that have the same shape on both
sides, such as the `k_proj` rows of a fused `qkv_proj`, or one expert of a stack. A *window* says
where a link lies in one side's tensor. The planner sees each link as a tensor of its own, whose
local parts are views of the caller's tensors.

Lowest first:

    options      what the caller asked for, and how the ranks' wishes are joined
    patterns     how the map's entries match names
    survey       every rank's tensors, as all ranks know them
    casts        which dtypes may fill which
    links        from the map to links, or to a refusal
    views        a rank's parts of the links, as the planner and the movers take them
    quantizer    block FP8 at the source
    mapping      one rank's tensors, seen through the map
    deltas       the changed values of a message, and checksums of a destination
    delta_mover  carries out a schedule with deltas
    route        one rank's plan, and one run of it
    heartbeat    notices a rank that has gone silent
    bridge       the process group that spans two jobs
    meeting      how two jobs find each other
    other_job    meets, calls and loses the other job, on all ranks of this one alike
    sync         the public class: versions, and what a failure leaves behind
"""
