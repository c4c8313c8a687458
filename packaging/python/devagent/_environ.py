"""The leases' changes to os.environ, which threads may make and take back in any order."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Iterable, Mapping, MutableMapping

from . import _runtime


class Layer:
    """One lease's changes. None stands for a variable that is removed."""

    def __init__(self, changes: Mapping[str, str | None]) -> None:
        self.changes = changes
        self.is_main_threads = _is_main_thread()


_lock = threading.RLock()
# Oldest first. Of those that have a variable, the last decides.
_layers: list[Layer] = []
# The values from before the first layer that has the variable.
_originals: dict[str, str | None] = {}
# The layers that the current thread or asyncio task is inside.
_entered: contextvars.ContextVar[tuple[Layer, ...]] = contextvars.ContextVar("devagent", default=())


def push(layer: Layer) -> None:
    with _lock:
        _runtime.look()
        for name in layer.changes:
            _originals.setdefault(name, os.environ.get(name))
        _layers.append(layer)
        _entered.set((*(outer for outer in _entered.get() if outer in _layers), layer))
        apply(layer.changes, os.environ)


def remove(layer: Layer) -> None:
    with _lock:
        if layer not in _layers:
            return
        _runtime.look()
        _layers.remove(layer)
        apply(_values(layer.changes, _layers), os.environ)
        for name in layer.changes:
            if not any(name in other.changes for other in _layers):
                del _originals[name]


def for_request() -> dict[str, str]:
    """os.environ without the changes of other threads' leases, inside which a request would otherwise lie.

    A thread inherits no context, so it counts as inside the main thread's leases.
    """
    with _lock:
        _runtime.look()
        variables = dict(os.environ)
        is_other_thread = not _is_main_thread()
        own = [layer for layer in _layers if layer in _entered.get() or (is_other_thread and layer.is_main_threads)]
        for layer in _layers:
            if layer not in own:
                apply(_values(layer.changes, own), variables)
        return variables


def apply(changes: Mapping[str, str | None], variables: MutableMapping[str, str]) -> None:
    for name, value in changes.items():
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value


def _values(names: Iterable[str], layers: list[Layer]) -> dict[str, str | None]:
    values = {name: _originals[name] for name in names}
    for layer in layers:
        values.update((name, value) for name, value in layer.changes.items() if name in values)
    return values


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# A fork must not copy the lock while another thread has it. The child's one thread then holds its copy.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
