"""ComfyUI: its hooks, its loading, and its weights."""
