"""Converting, patching, choosing and saving weights."""
