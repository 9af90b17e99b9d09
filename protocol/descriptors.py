"""The limit on open files, for a process that holds many connections."""

import contextlib
import resource


def allow_all_descriptors() -> None:
    """A shell's usual soft limit of 1,024 would leave room for few."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
