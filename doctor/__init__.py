"""What Thyme can run on this machine, and why not the rest. It never imports ComfyUI, so it works when that fails."""
