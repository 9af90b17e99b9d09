"""Gathers a server's API keys from every source, and refuses an empty variable, which would leave the server open.

No message here quotes a word that may be a key.
"""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...frontend.keys import NamedKey, matches
from ...protocol.errors import SetupError
from ...protocol.secret import new_secret
from .named_keys import Keys, check_distinct, read_key_file

log = logging.getLogger(__name__)

_VARIABLES = "TOKENYARD_API_KEY", "TOKENYARD_ADMIN_KEY", "VLLM_API_KEY"

_launcher_key = functools.cache(new_secret)
"""The key with which a launcher asks its own frontends whether they are ready, if it knows no other."""


def gather_keys(
    flagged: Sequence[str],
    admins: Sequence[str],
    file: Path | None,
    in_config: Sequence[NamedKey],
    models: list[str] | None,
) -> Keys:
    """The API keys from every source.

    If all of them are named, a plain one is added for this process's own use, which logs and metrics call `api-key-1`.
    A warning is logged for each pattern of a key that matches none of the `models`, if those are known.
    """
    check_key_variables()
    in_file = read_key_file(file) if file else Keys([], [])
    plain, named = [*api_keys(flagged), *in_file.plain], [*in_config, *in_file.named]
    check_distinct(named, [*plain, *admins])
    for each in named:
        for pattern in each.rights.models or ():
            if models is not None and not any(matches(pattern, model) for model in models):
                log.warning("The key %s may use %r, which is none of: %s.", each.name, pattern, ", ".join(models))
    return Keys([_launcher_key()] if named and not plain else plain, named)


def check_key_variables() -> None:
    """Refuses an empty variable, which is what `TOKENYARD_API_KEY="$UNSET"` gives, whatever else sets a key."""
    for name in _VARIABLES:
        if name in os.environ and not os.environ[name].strip():
            raise SetupError(f"{name} is set but empty. Put a key in it, or unset it to have none.")


def api_keys(own: Sequence[str]) -> list[str]:
    """The API keys to accept: Tokenyard's `own` settings or, if there are none, VLLM_API_KEY, as in vLLM."""
    if (vllm_key := os.environ.get("VLLM_API_KEY", "").strip()) in ("", *own):
        return list(own)
    if own:
        log.warning("The key in VLLM_API_KEY is not accepted, since --api-key, its variable or --config overrides it.")
        return list(own)
    if not re.fullmatch("[!-~]+", vllm_key):
        raise SetupError("VLLM_API_KEY must be one key, of printable ASCII. Put several in TOKENYARD_API_KEY.")
    return [vllm_key]
