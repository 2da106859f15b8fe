"""Turns modules into units and groups, and checks a model before its first forward."""
