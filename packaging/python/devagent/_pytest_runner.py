"""The process in which the pytest plugin runs marked tests. It takes the lease, and then starts pytest.

Each way, a message is a line of JSON. It is sent its task, then one message for each test, then an empty one.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from . import Error, Never, lease

PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        self.lines = self.socket.makefile(encoding="utf-8")
        self.pid = os.getpid()

    def send(self, **message: object) -> None:
        # A test's fork may run on to the end of the test too.
        if os.getpid() == self.pid:
            self.socket.sendall(json.dumps(message, default=str).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        return dict(json.loads(self.lines.readline() or "{}"))


class Notes(io.StringIO):
    """What `lease` says, such as why it waits. It is kept for the test's report, and shown at once."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self.channel = channel

    def write(self, text: str) -> int:
        if text.strip():
            self.channel.send(note=text.strip())
        return super().write(text)


class Plugin:
    """Has pytest collect one file and run the tests that it is sent, and leaves all reporting to the parent."""

    __name__ = "devagent-runner"

    def __init__(self, channel: Channel, task: dict[str, Any], notes: str) -> None:
        self.channel = channel
        self.task = task
        self.notes = notes
        self.collection_errors: list[str] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        config.args = [self.task["file"]]
        options = vars(config.option)
        # The parent has chosen the tests, and writes the files.
        options.update(numprocesses=0, dist="no", distload=False, tx=[], pyargs=False, maxfail=0)
        options.update(lf=False, stepwise=False, stepwise_skip=False, cacheclear=False, xmlpath=None, htmlpath=None)
        options.update(report_log=None, cov_append=True, cov_report={}, cov_fail_under=0)

        options.update(basetemp=self.task["basetemp"], log_file=self.task["log_file"])
        if self.task["workerinput"] is not None:
            vars(config).update(workerinput=self.task["workerinput"], workeroutput={})
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config
        if reporter := config.pluginmanager.unregister(name="terminalreporter"):
            config.pluginmanager.register(type(reporter)(config, io.StringIO()), "terminalreporter")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        while order := self.channel.receive():
            item = find(items, order["test"])
            if item is None:
                why = "\n".join(self.collection_errors) or "its id must be the same in every process"
                self.channel.send(error=f"the test was not found under its lease: {why}", is_never=False)
                break
            if self.notes:
                item.add_report_section("setup", "stderr", self.notes)
                self.notes = ""
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=find(items, order["next"] or ""))
            except pytest.exit.Exception as reason:
                self.channel.send(exit=[reason.msg, reason.returncode])
                break
            self.channel.send()
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.channel.send(report=self.config.hook.pytest_report_to_serializable(config=self.config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            warning = {
                "text": str(warning_message.message),
                "category": warning_message.category.__name__,
                "file": warning_message.filename,
                "line": warning_message.lineno,
            }
            self.channel.send(warning=warning)


def find(items: dict[str, pytest.Item], nodeid: str) -> pytest.Item | None:
    """Under `--dist loadgroup`, a worker adds `@GROUP` to an id."""
    return items.get(nodeid) or items.get(nodeid.rpartition("@")[0])


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    task = channel.receive()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != task.get("parent"):
        return

    notes = Notes(channel)
    try:
        # The lease is never released. It ends with this process, when the runtime has left the devices too.
        with contextlib.redirect_stderr(notes):
            lease(*task["request"], **task["options"])
    except (Error, TypeError) as error:
        channel.send(error=str(error), is_never=isinstance(error, Never))
        return
    except KeyboardInterrupt:
        return

    sys.argv[:] = ["pytest", *task["arguments"]]
    sys.exit(pytest.main(task["arguments"], plugins=[Plugin(channel, task, notes.getvalue())]))
