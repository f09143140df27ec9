"""What belongs to ComfyUI and to WanVideoWrapper, their private state included."""
