"""Checks mfsdp on a GPU in ten minutes. `python3 tests/gpu_probes` runs it; see docs/gpu.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
