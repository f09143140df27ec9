"""Puts the kernels into models. docs/blocks.md has a map of the folders."""
