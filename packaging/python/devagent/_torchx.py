"""The named resource `devagent`, which TorchX finds through an entry point."""

from __future__ import annotations

from typing import Any

from . import _command


def this_node() -> Any:
    """This node as a `torchx.specs.Resource`, as `devagent export torchx` describes it now."""
    module: dict[str, Any] = {}
    exec(_command.run(["export", "torchx"]), module)  # noqa: S102 (the export is a Python module)
    (describe,) = module["NAMED_RESOURCES"].values()
    return describe()
