"""The marker `devices`, as in `@pytest.mark.devices("gpu:1", shared=3)`.

A runtime such as CUDA reads its variables once, and stays on its devices until its process ends. A marked test
therefore runs in a runner: a new process that takes the lease before it imports anything of the suite's.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import pytest

from . import Error, Never, _command, lease

# The runner registers its own plugin under this name.
RUNNER_PLUGIN = "devagent-runner"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("devagent").addoption(
        "--devices-in-process",
        action="store_true",
        help="run tests with the marker `devices` in pytest's own process, as --pdb and --trace do",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "devices(*request, **options): lease devices for the test, with the arguments of devagent.lease; "
        "wait for them, and skip the test if this machine can never meet the request",
    )
    if config.pluginmanager.has_plugin(RUNNER_PLUGIN):
        return
    is_in_process = any(config.getoption(name, False) for name in ("devices_in_process", "usepdb", "trace"))
    config.pluginmanager.register(InProcess() if is_in_process else InRunners(), "devagent-leases")


def request_of(item: pytest.Item | None) -> dict[str, Any] | None:
    """The arguments for `lease`. None for a test that has no marker, or that is sure not to run."""
    marker = item.get_closest_marker("devices") if item else None
    if item is None or marker is None or item.get_closest_marker("skip") or item.config.getoption("setupplan", False):
        return None
    if any(condition is True for mark in item.iter_markers("skipif") for condition in mark.args):
        return None

    # The markers of one function add up, and replace those of its class or module.
    markers = list(item.iter_markers_with_node("devices"))
    request: list[str] = []
    options: dict[str, Any] = {"wait": True}
    for node, mark in reversed(markers):
        if node is markers[0][0]:
            request += mark.args
            options.update(mark.kwargs)
    return {"request": tuple(request), "options": options}


def refuse(message: str, is_never: bool) -> None:
    """Skips a test or fails it, with the reason."""
    if is_never:
        # Without this argument, the summary would name this line in place of the test's.
        raise pytest.skip.Exception(f"devagent: {message}", _use_item_location=True)
    pytest.fail(f"devagent: {message}", pytrace=False)


class InProcess:
    """Leases around a test and its own fixtures, in this process."""

    release: Callable[[], None]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        wanted = request_of(item)
        if wanted is None:
            return
        try:
            self.release = lease(*wanted["request"], **wanted["options"]).release
        except Error as error:
            refuse(str(error), isinstance(error, Never) and "has already started" not in str(error))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self.release = lambda: None
        yield
        self.release()


class Runner:
    """A process that holds a lease, and runs tests of one file for as long as it is sent their ids."""

    def __init__(self, item: pytest.Item, wanted: dict[str, Any]) -> None:
        invocation = item.config.invocation_params
        self.logging = item.config.pluginmanager.get_plugin("logging-plugin")
        self.log = tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # The package may have been found by a path that the new process would not have.
            start = "import sys; sys.path[:] = sys.argv[2:]; from devagent._pytest_runner import main; main()"
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), *sys.path],
                cwd=invocation.dir,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
            self.channel = ours.makefile("rw", encoding="utf-8")

        self.send(
            {
                **wanted,
                "parent": os.getpid(),
                "arguments": invocation.args,
                "file": str(item.path),
                "basetemp": new_basetemp(item.config),
                "log_file": self.log.name,
                "workerinput": getattr(item.config, "workerinput", None),
            }
        )

    def send(self, message: dict[str, Any]) -> None:
        try:
            print(json.dumps(message, default=plain), file=self.channel, flush=True)
        except ConnectionError:
            pass  # `receive` finds that the process has ended.

    def receive(self) -> dict[str, Any]:
        try:
            line = self.channel.readline()
        except ConnectionError:
            line = ""
        if line.endswith("\n"):
            return dict(json.loads(line))
        status = self.process.wait()
        end = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        return {"error": f"the test's process ended with {end}", "is_never": False}

    def stop(self) -> None:
        """Returns once the process has ended, and with it the lease."""
        try:
            self.send({})
            self.process.wait()
        finally:
            self.process.kill()
            with self.log:
                if self.logging:
                    print(self.log.read(), end="", file=self.logging.log_file_handler.stream, flush=True)
            try:
                self.channel.close()
            except ConnectionError:
                pass  # Nobody is left to read the rest.


def new_basetemp(config: pytest.Config) -> str | None:
    """pytest empties this folder when it starts, so each runner has its own. Those of xdist's workers share a parent."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        return None
    base = factory.getbasetemp()
    return tempfile.mkdtemp(prefix="devices-", dir=base.parent if hasattr(config, "workerinput") else base)


def plain(value: object) -> object:
    return value.total_seconds() if hasattr(value, "total_seconds") else str(value)


class InRunners:
    """Has runners run the marked tests, and reports their results as this process's own."""

    def __init__(self) -> None:
        self.runner: Runner | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        wanted = request_of(item)
        if wanted is None:
            return None
        next_alike = nextitem if nextitem and nextitem.path == item.path and request_of(nextitem) == wanted else None

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self.runner = self.runner or Runner(item, wanted)
        self.runner.send({"test": item.nodeid, "next": next_alike.nodeid if next_alike else None})
        has_finished = relay_reports(self.runner, item, nextitem)
        if not has_finished or next_alike is None or "ttl" in wanted["options"] or is_anybody_waiting():
            self.pytest_sessionfinish()
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """pytest-timeout times the test in the runner. Here it would count the wait too."""
        return True if request_of(item) else None

    def pytest_keyboard_interrupt(self) -> None:
        if self.runner:
            self.runner.process.terminate()

    def pytest_sessionfinish(self) -> None:
        runner, self.runner = self.runner, None
        if runner:
            runner.stop()


def relay_reports(runner: Runner, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    """Logs the reports of one test, and returns whether the runner got to its end."""
    config = item.config
    phase: Literal["setup", "call", "teardown"] = "setup"
    while True:
        message = runner.receive()
        if "report" in message:
            report = config.hook.pytest_report_from_serializable(config=config, data=message["report"])
            report.location = item.location
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            item.ihook.pytest_runtest_logreport(report=report)
            phase = "call" if report.when == "setup" and report.passed else "teardown"
        elif "warning" in message:
            relay_warning(item, message["warning"])
        elif "note" in message:
            if reporter := config.pluginmanager.get_plugin("terminalreporter"):
                reporter.write_line(message["note"])
                reporter.flush()
        elif "exit" in message:
            pytest.exit(*message["exit"])
        else:
            break

    if "error" in message:
        item.ihook.pytest_runtest_logreport(
            report=report_of(item, phase, lambda: refuse(message["error"], message["is_never"]))
        )
    # Earlier tests may have left fixtures in this process that the next one does not share.
    teardown = report_of(item, "teardown", lambda: item.session._setupstate.teardown_exact(nextitem))
    if teardown.failed or ("error" in message and phase != "teardown"):
        item.ihook.pytest_runtest_logreport(report=teardown)
    return "error" not in message


def report_of(
    item: pytest.Item, phase: Literal["setup", "call", "teardown"], action: Callable[[], None]
) -> pytest.TestReport:
    return pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(action, phase))


def relay_warning(item: pytest.Item, warning: dict[str, Any]) -> None:
    # Importing the real class could start a runtime here, and only its name is shown.
    category = type(warning["category"], (Warning,), {"__module__": "builtins"})
    message = warnings.WarningMessage(warning["text"], category, warning["file"], warning["line"])
    arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def is_anybody_waiting() -> bool:
    try:
        return bool(_command.ask(["leases", "--json"]).waiting)
    except Error:
        return True  # The next test then asks anew, and reports what is wrong.
