"""The package's exceptions."""


class Error(Exception):
    """devagent has refused or failed. The message says why."""

    __module__ = "devagent"


class Busy(Error):
    """The request cannot be met now, but may be later."""

    __module__ = "devagent"


class Never(Error):
    """The request would fail even if every device that this process may use were free and healthy."""

    __module__ = "devagent"
