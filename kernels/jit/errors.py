class KernelError(RuntimeError):
    """A kernel could not be built, loaded or launched."""
