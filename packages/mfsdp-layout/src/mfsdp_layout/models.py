"""Reads a model's names and shapes as `mfsdp-layout plan` does, for the layers above."""

from ._readers.files import ModelError, read_index, read_json
from ._readers.models import read_model, split_into_units
from ._readers.safetensors_header import read_header

__all__ = ["ModelError", "read_header", "read_index", "read_json", "read_model", "split_into_units"]
