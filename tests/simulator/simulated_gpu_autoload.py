"""With this folder on PYTHONPATH, `import torch` finds the entry point beside it and calls this."""

import importlib


def load():
    importlib.import_module("simulated_gpu")
