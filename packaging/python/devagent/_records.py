"""The command's JSON, with its fields as attributes."""

from __future__ import annotations

from typing import Any


class Record(dict[str, Any]):
    """A JSON object. A field that a subclass declares reads as None where the JSON leaves it out."""

    def __getattr__(self, name: str) -> Any:
        if name in self or name in getattr(type(self), "__annotations__", ()):
            return self.get(name)
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Device(Record):
    """An accelerator, a partition of one or a NIC, with every field of `devagent ls --json`."""

    id: str
    name: str
    kind: str
    family: str
    vendor: str | None
    model: str | None
    architecture: str | None
    memory_bytes: int | None
    uuid: str | None
    serial: str | None
    compute_capability: str | None
    pci: str | None
    numa_node: int | None
    cpus: str | None
    driver: str | None
    driver_version: str | None
    form: str | None
    units: int | None
    partition: Record | None
    nic: Record | None
    nodes: list[str]
    usable: bool
    health: Record
    faults: list[Record]
    cordon: Record | None
    owner: str
    holders: list[Record]
    warnings: list[Record]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.model or self.kind}>"


class Rank(Record):
    """The fields of `devagent rank --json`. One that the launcher does not give is None."""

    launcher: str | None
    rank: int | None
    size: int | None
    local_rank: int | None
    local_size: int | None
