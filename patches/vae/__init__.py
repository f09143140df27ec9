"""Runs a VAE's encoder or decoder a few frames and a strip of rows at a time. Nothing here imports a host."""
