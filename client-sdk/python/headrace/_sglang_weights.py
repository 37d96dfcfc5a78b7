"""Which weights an SGLang scheduler serves. SGLang does not tell its storage of an update, so a plugin watches.

After an update, pages are neither read nor stored until two things hold. The weights have a `weight_version` that
this engine has not used for others, and the engine's own cache holds nothing from before the update's end, which it
would otherwise store under the new version.
"""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_serving
from sglang.version import __version__

from ._errors import InvalidError
from ._sglang_flags import engine_digest

# Another release may have ways to change its weights that the hooks below would miss.
SUPPORTED_RELEASES = "1.0."
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

UPDATING = "SGLang is updating its weights"
UNNAMED = "SGLang's weights changed; give them a new weight_version, in the update or with /update_weight_version"
UNFLUSHED = "SGLang's cache may still hold pages of its old weights; call /flush_cache"
NOT_WATCHING = (
    "SGLang has not loaded Headrace's plugin, without which pages would outlive an update of the weights; "
    "install headrace with pip beside SGLang, and if SGLANG_PLUGINS is set, add headrace to it"
)


class ServedWeights:
    """The scheduler's thread reports what happens, and the storage threads ask for the name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._name: str | None = None
        self._spent_versions: set[str] = set()
        self._is_updating = False
        self._has_old_pages = False
        # The count of forward passes at the last flush, or None once pages were read into the cache after it.
        self._empty_at: int | None = 0

    def name(self, *, is_for_read: bool = False) -> str:
        """The part of a key that stands for the weights and flags. Raises while pages must not be shared."""
        with self._lock:
            if self._is_updating:
                raise InvalidError(UPDATING)
            if self._has_old_pages:
                raise InvalidError(UNFLUSHED)
            if self._name is None:
                raise InvalidError(UNNAMED)
            if is_for_read:
                self._empty_at = None
            return self._name

    def settle(self) -> None:
        """Gives unnamed weights the present version, if it is new. Named weights keep their name until an update."""
        with self._lock:
            version = get_serving().weight_version
            if self._name is None and not self._is_updating and version not in self._spent_versions:
                self._name = engine_digest()
                self._spent_versions.add(version)

    def on_update_started(self) -> None:
        with self._lock:
            self._is_updating, self._name = True, None
            self._spent_versions.add(get_serving().weight_version)

    def on_step_failed(self) -> None:
        """An earlier step may have set the new version, but these are not the weights that it means."""
        with self._lock:
            if self._is_updating:
                self._spent_versions.add(get_serving().weight_version)

    def on_update_ended(self, forward_passes: int) -> None:
        with self._lock:
            if self._is_updating:
                self._is_updating, self._has_old_pages = False, self._empty_at != forward_passes
        self.settle()

    def on_flushed(self, forward_passes: int) -> None:
        with self._lock:
            self._empty_at, self._has_old_pages = forward_passes, False


served = ServedWeights()
_is_registered = False


def _step(step: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    """One call of an update, which goes on for as long as SGLang has a session open for it."""
    succeeded = False
    try:
        reply = step(updater, recv_req)
        succeeded = reply.success
        return reply
    finally:
        if not succeeded:
            served.on_step_failed()
        if updater._session is None:
            served.on_update_ended(updater.scheduler.forward_ct)


def _first_step(step: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    served.on_update_started()
    return _step(step, updater, recv_req)


def _set_version(set_version: Callable[..., None], scheduler: Any, new_version: str | None) -> None:
    # A version that is announced ahead of its update must not name the old weights.
    served.settle()
    set_version(scheduler, new_version)
    served.settle()


def _flush(flush: Callable[..., bool], scheduler: Any, *arguments: Any, **options: Any) -> bool:
    if is_flushed := flush(scheduler, *arguments, **options):
        served.on_flushed(scheduler.forward_ct)
    return is_flushed


HOOKS: dict[str, Callable[..., Any]] = {
    f"{UPDATER}.update_weights_from_disk": _first_step,
    f"{UPDATER}.update_weights_from_ipc": _first_step,
    f"{UPDATER}.begin_weight_update": _first_step,
    f"{UPDATER}.update_weights_from_tensor": _step,
    f"{UPDATER}.update_weights_from_distributed": _step,
    f"{UPDATER}.plugin_weight_update": _step,
    f"{UPDATER}.end_weight_update": _step,
    f"{SCHEDULER}.record_weight_version_change": _set_version,
    f"{SCHEDULER}.flush_cache": _flush,
}


def register_hooks() -> None:
    """The entry point in `sglang.srt.plugins`. The hooks only watch, so an engine without Headrace is unaffected."""
    global _is_registered
    if not _is_supported():
        return
    for target, hook in HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    _is_registered = True


def check_hooks() -> None:
    """SGLang only logs a hook that it could not apply, and goes on."""
    if not _is_supported():
        raise InvalidError(f"Headrace needs SGLang {SUPPORTED_RELEASES}x to see weight updates, not {__version__}")
    if not _is_registered:
        raise InvalidError(NOT_WATCHING)
    for target in HOOKS:
        owner, method = target.rsplit(".", 1)
        if not hasattr(getattr(pkgutil.resolve_name(owner), method, None), "__wrapped__"):
            raise InvalidError(f"Headrace could not hook {target} to see weight updates; SGLang has logged why")


def _is_supported() -> bool:
    return bool(__version__.startswith(SUPPORTED_RELEASES))
