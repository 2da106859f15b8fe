"""Decides who sends what to whom. Pure: every rank derives its own part from the same input.

Note [Planning terms]
- A *box* is a range in each dimension of a tensor.
- A *manifest* lists the boxes that one rank has on one *side*: the source or the destination.
- A *kind* is all the tensors that have the same shape, dtypes and boxes on every rank. A model
  has few kinds, and each is planned once, as if its tensors were stacked along a new dimension 0.
- A side's *cells* are disjoint boxes, each with the ranks that have all of it.
- A *piece* is where a source cell meets a destination cell, or a part of that.
- A *hop* takes a piece from one rank to another, in a *phase* after the sender received it.

Ranks are numbered within the group.
"""
