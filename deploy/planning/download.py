"""Finds a model's folder: the one given, one in the Hub's cache, or a new download."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, model_info, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from ...protocol.errors import SetupError
from .partial_files import removing_partial_files

log = logging.getLogger(__name__)

HUB_TIMEOUT_S = 15.0
"""How long to wait for the Hub's first answer. `snapshot_download` has no timeout for its own first request."""

_TEXT_FILES = ["*.json", "*.jinja", "*.txt", "tiktoken.model"]
_WEIGHTS = "*.safetensors"
# Many repositories hold the model again, for other runtimes. Only sentence-transformers' folders start with a digit.
# Templates are taken from any folder, since transformers keeps all but the default in additional_chat_templates.
_SUBFOLDERS = "[!0-9]*/"
_OTHER_FORMATS = ["consolidated*", *(_SUBFOLDERS + kind for kind in ("*.json", "*.txt", _WEIGHTS))]
_ADDITIONAL_TEMPLATES = _SUBFOLDERS + "*.jinja"


def find_model(
    model: str,
    revision: str | None,
    cache: str | None = None,
    *,
    weights: bool,
    before_download: Callable[[], None] | None = None,
    only: list[str] | None = None,
) -> Path:
    """The folder of a model, downloaded if need be. For a model on the Hub, the folder's name is the commit.

    `cache` is a folder to use in place of the Hub's own cache. `before_download` may raise `SetupError`, to spare a
    download that would be in vain. `only` names the files to download, in place of those that a model has.
    """
    if not model:
        raise SetupError("The name of the model is empty. Give a name on the Hub, or a folder.")
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise SetupError(f"--revision picks a version on the Hub, but {model} is a folder. Leave it out.")
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file. Give the folder that holds config.json and the safetensors files.")
    try:
        folder = Path(cache).expanduser().resolve() if cache else None
        wanted = only or ([*_TEXT_FILES, _WEIGHTS] if weights else _TEXT_FILES)
        return _snapshot(model, revision, folder, wanted, weights, before_download)
    except SetupError:
        raise
    except errors.HFValidationError as error:
        raise SetupError(f"{model!r} is neither a folder nor a Hub name of the form owner/model.") from error
    except errors.GatedRepoError as error:
        raise SetupError(f"{model} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no revision {revision!r} on the Hub. Check --revision.") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"There is no folder or Hub model named {model}. Check the spelling; a private one needs `hf auth login`."
        ) from error
    except Exception as error:  # the disk, the Hub, or whichever HTTP library this version of its client uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(f"Cannot download {model}: {cause}. Check its name and the network.") from error


def find_draft_model(model: str | None, revision: str | None, cache: str | None) -> Path | None:
    """The folder of `--draft-model`, if that is given, with its config and tokenizer. Its weights may come later."""
    try:
        return None if model is None else find_model(model, revision, cache, weights=False)
    except SetupError as error:
        cause = str(error).replace("--revision", "--draft-revision")
        raise SetupError(f"The draft model cannot be used. {cause}") from error


def find_local_model(model: str, revision: str | None, cache: str | None = None) -> Path:
    """The folder of a model whose weights are on this machine. The Hub is not asked anything."""
    if not model or Path(model).expanduser().exists():
        return find_model(model, revision, weights=True)
    with contextlib.suppress(errors.HFValidationError, errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError):
        cached = snapshot_download(
            model,
            revision=revision,
            cache_dir=Path(cache).expanduser() if cache else None,
            allow_patterns=["config.json", _WEIGHTS],
            ignore_patterns=_OTHER_FORMATS,
            local_files_only=True,
        )
        return Path(str(cached))
    name = f"{model} at {revision}" if revision else model
    raise SetupError(f"{name} is neither a folder nor in the Hub's cache. Fetch it first, with `hf download`.")


def _snapshot(
    model: str,
    revision: str | None,
    cache: Path | None,
    wanted: list[str],
    weights: bool,
    before_download: Callable[[], None] | None,
) -> Path:
    """A Hub model's folder: from the cache if that is complete, else downloaded, else from what the cache has.

    `snapshot_download` reads the cache and downloads. The order is ours because, left to itself, it asks the Hub before
    it looks in the cache, has no timeout for that question, and on a failure returns a cached folder that may have no
    weights, without the cause.
    """
    fetch = functools.partial(
        snapshot_download,
        model,
        revision=revision,
        cache_dir=cache,
        allow_patterns=wanted,
        ignore_patterns=_OTHER_FORMATS,
    )
    incomplete = False
    try:
        # Without the repository's list of files, there is no telling whether another program cached only some.
        get_cached_repo_tree(model, revision=revision, cache_dir=cache)
        return Path(str(fetch(local_files_only=True)))
    except errors.IncompleteSnapshotError as error:
        # Complete the cached commit, since its branch may have moved on to other weights.
        incomplete, revision = True, Path(error.snapshot_path).name
    except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        pass
    try:
        model_info(model, revision=revision, timeout=HUB_TIMEOUT_S)
    except Exception:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            cached = Path(str(fetch(local_files_only=True, ignore_patterns=[*_OTHER_FORMATS, _ADDITIONAL_TEMPLATES])))
            if not weights or any(cached.glob(_WEIGHTS)):
                log.info("Cannot ask the Hub about %s, so its cached files have to do", model)
                if incomplete:
                    log.warning("Only the default chat template of %s is cached. The Hub has its others.", model)
                return cached
        raise
    if before_download:
        before_download()
    log.info("Downloading the %s of %s", "weights" if weights else "config and tokenizer", model)
    if not sys.stderr.isatty():
        disable_progress_bars()  # which would garble a log
    with removing_partial_files():
        return Path(str(fetch(revision=revision)))
