"""Reads a model's names and shapes as `mfsdp-layout plan` does, for the layers above."""

from ._tool.models import ModelError, read_model, split_into_units

__all__ = ["ModelError", "read_model", "split_into_units"]
