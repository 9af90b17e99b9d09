"""Reads adapters from their folders or from the Hub into this machine's store."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...protocol.adapter_list import ServedAdapter
from ...protocol.errors import SetupError
from ...protocol.file_stamps import stamp_of
from ...protocol.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from ..flags.options import ModelOptions
from ..planning.download import find_model
from .catalog import AdapterPlan
from .modules_flag import adapters_by_model, model_names
from .store import Store


def plan_adapters(models: Sequence[ModelOptions], running: AdapterPlan) -> AdapterPlan:
    """Copies the config's adapters into the store, except those unchanged since `running`. Raises `SetupError`.

    Each adapter's folder is looked at again, so a reload fails if one has been deleted, though requests would go on.
    """
    store, configured, stamps = Store(running.store), [], {}
    held = store.held()
    known = {(each.name, each.root, each.model): each for each in running.configured if each.id in held}
    for named, base in adapters_by_model(models):
        with _naming(named.name):
            folder = _find(named.path, base.download_dir)
            stamps[named.name] = stamp = stamp_of([folder / CONFIG_FILE, folder / WEIGHTS_FILE])
            same = known.get((named.name, named.path, base.name)) if stamp == running.stamps.get(named.name) else None
            configured.append(same or _store(named.name, named.path, base.name, folder, store))
    bases = {each.name: each.download_dir for each in models if each.enable_lora}
    return AdapterPlan(running.store, bases, frozenset(model_names(models)), configured, stamps)


def store_adapter(name: str, root: str, base: str, plan: AdapterPlan) -> ServedAdapter:
    """Stores an adapter that a request names. Raises `SetupError`."""
    with _naming(name):
        return _store(name, root, base, _find(root, plan.bases[base]), Store(plan.store))


def _find(root: str, download_dir: str | None) -> Path:
    """The folder of `root`: a folder itself, or a name on the Hub, which may end in @REVISION."""
    try:
        path = Path(root).expanduser()
        if root and path.is_dir():
            return path.resolve()
        if root and path.exists():
            raise SetupError(f"{root} is a file. Give the folder that holds {CONFIG_FILE} and {WEIGHTS_FILE}.")
    except (OSError, RuntimeError) as error:  # the latter for the ~ of an unknown user
        raise SetupError(f"Cannot read {root}: {getattr(error, 'strerror', None) or error}.") from error
    if not root or root.startswith(("/", ".", "~")):
        raise SetupError(f"There is no folder {root!r} on the supervisor's machine.")
    name, _, revision = root.partition("@")
    try:
        return find_model(name, revision or None, download_dir, weights=True, only=[CONFIG_FILE, WEIGHTS_FILE])
    except SetupError as error:
        raise SetupError(str(error).replace("--revision", "what follows the @")) from error


def _store(name: str, root: str, base: str, folder: Path, store: Store) -> ServedAdapter:
    adapter = read_adapter(folder)
    store.write(adapter.id, adapter.packed)
    return ServedAdapter(name, base, root, adapter.id, max(module.rank for module in adapter.modules))


@contextlib.contextmanager
def _naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"The adapter {adapter!r} cannot be loaded. {error}") from error
