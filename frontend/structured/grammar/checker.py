"""Compiles a client's grammar in a process of its own, before any worker sees it.

llguidance follows references by recursion, so a long chain of them overflows the stack and kills whichever process
is compiling. A process can also be stopped when it takes too long, which a thread cannot.
"""

import functools
import logging
import subprocess
import sys
from pathlib import Path

log = logging.getLogger(__name__)

MAX_GRAMMAR_BYTES = 512 * 2**10
COMPILE_LIMIT_S = 5.0
MAX_MESSAGE_CHARS = 1000

_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))]


class TooComplex(ValueError):
    """A grammar is too large, too deep or too slow to compile."""


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise TooComplex(f"Its grammar has {size} bytes or more; the limit is {MAX_GRAMMAR_BYTES}.")


@functools.lru_cache(maxsize=128)  # an agent sends the same tools with every turn
def checked(grammar: str, cache_salt: str) -> str:
    """Compiles a grammar in a subprocess, and returns it as a worker takes it. Raises `ValueError` if it is bad.

    `cache_salt` is only part of the cache's key, so that no tenant can tell by timing which grammars another has used.
    """
    check_size(len(source := grammar.encode()))
    try:
        trial = subprocess.run(_COMMAND, input=source, capture_output=True, timeout=COMPILE_LIMIT_S, check=False)
    except subprocess.TimeoutExpired as error:
        raise TooComplex(f"It takes more than {COMPILE_LIMIT_S:g} s to compile. Simplify it.") from error
    if trial.returncode < 0:
        raise TooComplex("Its rules or references are nested too deeply to compile.")
    message = trial.stderr.decode(errors="replace").strip()[:MAX_MESSAGE_CHARS]
    if trial.returncode > 0:
        raise ValueError(message)
    if message:
        log.info("A schema that is not strict is enforced in part: %r", message)
    return trial.stdout.decode()
