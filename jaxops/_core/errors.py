"""The library's own exception."""


class UnsupportedError(NotImplementedError):
    """The named implementation, or this version of jax, cannot run the call. The message says why."""
