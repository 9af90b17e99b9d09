"""The limit on open files, for a process that holds many connections."""

import contextlib
import resource


def allow_all_descriptors() -> None:
    """Raises the soft limit on open files to the hard limit. A shell's usual 1,024 allows few connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
