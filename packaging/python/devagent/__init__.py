"""Lists and leases this node's accelerators and RDMA NICs.

    with devagent.lease("gpu:1", wait=True) as grant:
        ...

Each call runs the `devagent` command, which makes every decision.
"""

from __future__ import annotations

from . import _command
from ._errors import Busy, Error, Never
from ._lease import Grant, Plan, PlannedRank, lease, plan
from ._records import Device, Rank

__all__ = [
    "Busy",
    "Device",
    "Error",
    "Grant",
    "Never",
    "Plan",
    "PlannedRank",
    "Rank",
    "devices",
    "lease",
    "plan",
    "rank",
]


def devices(*selectors: str) -> list[Device]:
    """The node's devices that match any of the selectors, or all of them, as `devagent ls` lists them."""
    return [Device(fields) for fields in _command.ask(["ls", "--json", "--", *selectors]).devices]


def rank() -> Rank:
    """What this process's launcher says about its rank, as `devagent rank` finds it."""
    return Rank(_command.ask(["rank", "--json"]))
