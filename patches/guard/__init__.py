"""Checks on the user's own data while a model samples. Nothing here imports a host."""
