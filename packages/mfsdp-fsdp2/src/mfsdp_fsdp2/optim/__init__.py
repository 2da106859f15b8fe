"""Optimizers that know how parameters are sharded. They also train unsharded ones."""

from ._adamw8bit import AdamW8bit
from ._muon import Muon
from ._muon_plan import muon_cost
from ._muon_with_adamw import MuonWithAdamW

__all__ = ["AdamW8bit", "Muon", "MuonWithAdamW", "muon_cost"]
