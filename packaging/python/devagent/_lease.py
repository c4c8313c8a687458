"""`lease` and `plan`."""

from __future__ import annotations

import math
import operator
import os
import sys
from types import FrameType
from typing import TYPE_CHECKING, Literal, TypeVar

from . import _command, _environ, _runtime
from ._errors import Error
from ._records import Device, Record

if TYPE_CHECKING:
    from datetime import timedelta

    Time = float | str | timedelta

HeldT = TypeVar("HeldT", bound="Held")

# The leases that top-level statements have taken, each with that run of its statement.
_top_level: dict[Held, FrameType] = {}
# The live leases of `lease`, by their ids.
_grants: dict[str, Grant] = {}


class Caller:
    """A process's variables and folder when it asks, which decide whom it asks."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.variables = _environ.for_request()
        self.folder = os.readlink("/proc/self/cwd")

    def release(self, answer: Record) -> None:
        # A fork's copy of a block ends too, but the lease is the parent's.
        if os.getpid() != self.pid or "lease" not in answer:
            return

        folder = self.folder if os.access(self.folder, os.X_OK) else None
        try:
            _command.run(["release", answer.lease], self.variables, folder)
        except Error:
            # It is no failure if the lease has expired, or if somebody else has released it.
            listing = _command.parse(_command.run(["leases", "--json"], self.variables, folder))
            if any(held.id == answer.lease for held in listing.leases):
                raise


class Share:
    """Some devices, and the variables that keep a process to them."""

    def __init__(self, answer: Record, caller: Caller) -> None:
        self.devices: list[Device] = [Device(fields) for fields in answer.devices]
        self.env: dict[str, str] = dict(answer.env)
        """The variables to set."""
        self.unset: list[str] = answer.unset
        """The variables to remove."""
        self.cpus: str | None = answer.cpus
        """The CPUs to run on, as in `0-7,16-23`."""
        self.nodes: list[str] = answer.nodes
        """The device files."""
        self.units: dict[str, list[int]] = dict(answer.get("units", {}))
        """The NeuronCores of each device that is held by the core, under the device's id."""
        self._caller = caller

    def environ(self) -> dict[str, str]:
        """A whole environment for a program that is to use these devices, as for `subprocess.run(env=...)`."""
        variables = dict(self._caller.variables)
        _environ.apply(self._changes(), variables)
        return variables

    def _changes(self) -> dict[str, str | None]:
        return {**dict.fromkeys(self.unset), **self.env}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {' '.join(device.name for device in self.devices)}>"


class Held(Share):
    """A lease of this process. It lasts until its `with` block ends, until `release`, or until the process ends."""

    def __init__(self, answer: Record, caller: Caller) -> None:
        super().__init__(answer, caller)
        self.lease: str = answer.lease
        """The lease's id."""
        self.reason: str = answer.reason
        """Why these devices were chosen."""
        self.warnings: list[str] = answer.warnings
        self._unreleased: Record | None = answer

    def release(self) -> None:
        """Ends the lease. A second call does nothing."""
        _top_level.pop(self, None)
        if self._unreleased:
            self._caller.release(self._unreleased)
            self._unreleased = None

    def __enter__(self: HeldT) -> HeldT:  # noqa: PYI019 (Python 3.9 has no Self)
        if not self._unreleased:
            raise Error(f"lease {self.lease} has ended; take a new one")
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.release()
        except Error as error:
            # The block's own result matters more, whether that is an exception or hours of work.
            _warn(f"lease {self.lease} lasts until this process ends: {error}")


class Grant(Held):
    """What `lease` returns. Its variables are in os.environ until it ends."""

    def __init__(self, answer: Record, caller: Caller) -> None:
        super().__init__(answer, caller)
        self._layer = _environ.Layer(self._changes())

    def release(self) -> None:
        """Restores os.environ, and ends the lease. A second call does nothing."""
        _grants.pop(self.lease, None)
        _environ.remove(self._layer)
        super().release()


class PlannedRank(Share):
    """One rank's part of a plan."""

    def __init__(self, answer: Record, caller: Caller) -> None:
        super().__init__(answer, caller)
        self.numa_nodes: list[int] = answer.numa_nodes
        """The NUMA nodes whose memory is near its CPUs."""


class Plan(Held):
    """What `plan` returns: one lease for all of a job's ranks on this node."""

    def __init__(self, answer: Record, caller: Caller) -> None:
        super().__init__(answer, caller)
        self.ranks: list[PlannedRank] = [PlannedRank(rank, caller) for rank in answer.ranks]
        """In the order of their local ranks."""
        for share in (self, *self.ranks):
            share.env["DEVAGENT_LEASE"] = self.lease


def lease(
    *request: str,
    wait: bool | Time | None = False,
    shared: bool | int | None = False,
    memory: float | str | None = None,
    ttl: Time | None = None,
    note: str | None = None,
    indices: bool = False,
    visible: Literal["rank", "job"] | None = None,
    local_size: int | None = None,
    gang: bool = True,
) -> Grant:
    """Leases devices, as in `lease("gpu:2", "rdma:1")`, and puts their variables into os.environ.

    The options are those of `devagent alloc`. `wait` is True, or the most seconds to queue for.
    If a runtime such as CUDA has already started in this process, only the devices that it sees will do.
    Raises Busy if the request cannot be met now, and Never if it cannot be met at all.
    """
    frame = sys._getframe(1)
    _release_last_run(frame)
    options = _options(
        wait=wait or None,
        shared=shared or None,
        memory=memory,
        ttl=ttl,
        note=note,
        indices=indices,
        visible=visible,
        local_size=local_size,
        no_gang=not gang,
    )
    caller = Caller()
    arguments = ["internal-lease", *options, "--", *request]
    grant = Grant(_command.ask(arguments, caller.variables, _runtime.report(), caller.release), caller)
    try:
        _environ.push(grant._layer)
    except BaseException:
        grant.release()
        raise
    _remember(grant, frame)
    _grants[grant.lease] = grant
    _warn_if_nothing_new(grant, _grants.get(caller.variables.get("DEVAGENT_LEASE", "")))
    return grant


def plan(
    *request: str,
    ranks: int,
    wait: bool | Time | None = False,
    shared: bool | int | None = False,
    memory: float | str | None = None,
    ttl: Time | None = None,
    note: str | None = None,
    indices: bool = False,
    visible: Literal["rank", "job"] | None = None,
) -> Plan:
    """Leases `request` for each of so many ranks, which the caller then starts. os.environ stays as it is.

    The options and the errors are those of `lease`.
    """
    frame = sys._getframe(1)
    _release_last_run(frame)
    options = _options(
        ranks=operator.index(ranks),
        wait=wait or None,
        shared=shared or None,
        memory=memory,
        ttl=ttl,
        note=note,
        indices=indices,
        visible=visible,
    )
    caller = Caller()
    held = Plan(_command.ask(["alloc", *options, "--", *request], caller.variables, undo=caller.release), caller)
    _remember(held, frame)
    return held


def _options(**values: bool | Time | None) -> list[str]:
    options = ["--json", f"--pid={os.getpid()}"]
    for name, value in values.items():
        option = "--" + name.replace("_", "-")
        if value is True or (name == "wait" and value == math.inf):
            options.append(option)
        elif name == "memory" and isinstance(value, (int, float)):
            options.append(f"{option}={value / 1024}K")  # The command takes no size without a unit.
        elif value is not None and value is not False:
            options.append(f"{option}={value.total_seconds() if hasattr(value, 'total_seconds') else value}")
    return options


def _warn_if_nothing_new(grant: Grant, outer: Grant | None) -> None:
    """Whoever takes a second lease beside the first may expect other devices."""
    if outer and outer.env == {**grant.env, "DEVAGENT_LEASE": outer.lease}:
        message = f"this lease lies inside lease {outer.lease}, and has the same devices; for others, use `plan`"
        grant.warnings.append(message)
        _warn(message)


def _warn(message: str) -> None:
    if sys.stderr:
        print(f"devagent: warning: {message}", file=sys.stderr, flush=True)


def _remember(held: Held, frame: FrameType) -> None:
    if frame.f_code.co_name == "<module>":
        _top_level[held] = frame


def _release_last_run(frame: FrameType) -> None:
    """A notebook's cell that takes a lease with no `with` gives up that of its last run. A loop is one run."""
    for held, earlier in list(_top_level.items()):
        if earlier is not frame and earlier.f_code == frame.f_code and earlier.f_globals is frame.f_globals:
            held.release()
