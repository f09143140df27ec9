"""Attention and the MLP over the residual, a chunk at a time. Nothing here imports a host."""
