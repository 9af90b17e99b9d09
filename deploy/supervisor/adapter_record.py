"""Where a supervisor keeps the list of adapters, so that its successor finds it."""

import logging

import msgspec
from ray.exceptions import RayError
from ray.experimental import internal_kv

from ...protocol.errors import SetupError
from ..adapters.catalog import Catalog
from ..adapters.store import Store
from ..planning.plan import Plan

log = logging.getLogger(__name__)

_FILE = "catalog.json"
_NAMESPACE = "tokenyard"


class AdapterRecord:
    """The stored copy of a `Catalog`.

    On a cluster it is in Ray's key-value store, and the methods block while Ray's head is down. A private Ray ends with
    its supervisor, so on one machine it is a file in the adapter store.
    """

    def __init__(self, plan: Plan) -> None:
        self._key = f"{plan.fleet_name}/adapters"
        self._local = Store(plan.adapters.store) if plan.ray_address is None else None

    def load(self) -> Catalog:
        try:
            if self._local:
                stored = (self._local.folder / _FILE).read_bytes()
            else:
                stored = internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)
            return msgspec.json.decode(stored or b"{}", type=Catalog)
        except (FileNotFoundError, NotADirectoryError):
            return Catalog()
        except (OSError, ValueError) as error:
            log.warning("The stored list of adapters cannot be read, so only the config's are served: %s.", error)
            return Catalog()

    def save(self, catalog: Catalog) -> None:
        """Replaces the stored catalog. Raises `SetupError`."""
        if self._local:
            return self._local.write(_FILE, msgspec.json.encode(catalog))
        try:
            internal_kv._internal_kv_put(self._key, msgspec.json.encode(catalog), namespace=_NAMESPACE)
        except RayError as error:
            raise SetupError("Ray's head has not stored the list of adapters.") from error
        return None
