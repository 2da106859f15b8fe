"""Loads and saves safetensors without any rank holding the whole model."""

from .load import load_safetensors
from .save import save_safetensors

__all__ = ["load_safetensors", "save_safetensors"]
