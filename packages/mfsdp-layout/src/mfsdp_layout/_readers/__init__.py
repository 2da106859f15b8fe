"""Reads the names and shapes of a model from the files that users have."""
