"""One look for the log lines of every process."""

import logging


def log_as(process: str) -> None:
    """Sends Tokenyard's news, and other libraries' warnings, to standard error under the name `process`."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {process}: %(message)s", datefmt="%H:%M:%S", force=True)
    logging.getLogger("tokenyard").setLevel(logging.INFO)
