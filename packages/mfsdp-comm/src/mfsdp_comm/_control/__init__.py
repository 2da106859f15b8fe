"""The control group: small host-side messages between the ranks of one process group.

Its ranks form a tree, so each has at most five connections at any world size. Lowest first:

    address     which of this host's addresses the other ranks can reach
    time_limit  ends a wait for a store whose host has fallen silent
    generation  keys in the store that no earlier attempt of the job has used
    rendezvous  connects a rank to chosen peers over gloo, through the group's store
    link        messages to and from one neighbour in the tree
    monitor     a thread that spreads the news of faults, even while its rank is busy or stuck
    channel     one sequence of collectives over the tree
    decision    a yes or no that is the same on every rank, wherever a fault lands
    group       the control group of each process group, which hands out channels
    opening     channels on which backends open as a step that any rank may drop out of
"""
