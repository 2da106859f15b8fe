"""The engine behind `fully_shard`.

Terms, from the outside in:

- A *root* is an outermost sharded module, with all the units below it.
- A *unit* is what one `fully_shard` call manages.
- A *group* is a unit's parameters of one mesh, dtype and initial trainability. It has one layout.
- The *master* is a rank's shard of a group, which the optimizer updates.
- A *slot* is communication memory at a fixed address. It holds one group's gathered weights or
  unreduced gradients at a time.
- A *call* is one run of a unit's forward, and a *tape* lists the calls of one outermost forward.

Whatever decides which collective comes next, or which slot it uses, must be the same on every
rank. So it never depends on which gradients arrived, or on when Python collects an object.
"""
