"""Drives units through forward and backward. Every call into the engine enters by `Runtime`."""
