"""The connector's settings, from `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Any

from .._errors import InvalidError
from .._kv import BUCKET_SETTINGS, KvBucket, namespace_folder
from ._blocks import STAGING_BYTES

OWN_SETTINGS = ("namespace", "lookup_wait", "staging_mib")


class Settings:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if unknown := sorted(given.keys() - {*OWN_SETTINGS, *BUCKET_SETTINGS}):
            known = ", ".join([*OWN_SETTINGS, *BUCKET_SETTINGS])
            raise InvalidError(f"HeadraceConnector has no setting {unknown[0]!r}; it has {known}")
        self.namespace = namespace_folder(given["namespace"]) if "namespace" in given else None
        self.lookup_wait_seconds = _positive(given, "lookup_wait", 0.5)
        self.staging_bytes = int(_positive(given, "staging_mib", STAGING_BYTES >> 20) * (1 << 20))
        self._store_settings = {name: given[name] for name in BUCKET_SETTINGS if name in given}

    def connect(self) -> KvBucket:
        return KvBucket(**self._store_settings)


def _positive(given: Mapping[str, Any], name: str, default: float) -> float:
    value = given.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise InvalidError(f"HeadraceConnector's {name} must be a number above 0, not {value!r}")
    return value
