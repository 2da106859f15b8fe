"""What a sharded model holds: units, groups, weights and gradients.

docs/architecture.md defines the terms. Two rules hold throughout:

- Whatever decides which collective comes next, or which slot it uses, is the same on every rank.
  So it never depends on which gradients arrived, or on when Python collects an object.
- Ctrl-C can land between any two lines. So a method records what it is about to hold before it
  takes it, and `reset` and `discard` work from any such point.
"""
