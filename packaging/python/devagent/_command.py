"""Runs the devagent binary."""

from __future__ import annotations

import functools
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable, Mapping

from ._errors import Busy, Error, Never
from ._records import Record

ERROR_PREFIX = "devagent: error: "
ERRORS_BY_STATUS = {3: Never, 4: Busy}


@functools.cache
def binary() -> str:
    """The binary that was installed with this package, whose folder need not be on PATH, or else PATH's."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    prefixes = [packages]  # of `pip install --target`
    if os.path.basename(packages) in ("site-packages", "dist-packages"):
        prefixes.append(os.path.normpath(os.path.join(packages, "../../..")))

    for prefix in prefixes:
        path = os.path.join(prefix, "bin", "devagent")
        if os.access(path, os.X_OK):
            return path
    return "devagent"


def ask(
    arguments: list[str],
    variables: Mapping[str, str] | None = None,
    line: str = "",
    undo: Callable[[Record], None] | None = None,
) -> Record:
    """Runs a command that prints JSON. `undo` is given an answer that an interruption keeps from the caller."""
    output = bytearray()
    try:
        _run(arguments, variables, line, output)
        return parse(output)
    except Error:
        raise
    except BaseException:
        if undo and output.endswith(b"\n}\n"):
            undo(parse(output))
        raise


def run(arguments: list[str], variables: Mapping[str, str] | None = None, folder: str | None = None) -> str:
    """Runs a command, and returns what it has printed."""
    output = bytearray()
    _run(arguments, variables, "", output, folder)
    return output.decode()


def parse(output: bytearray | str) -> Record:
    try:
        answer: Record = json.loads(output, object_hook=Record)
    except ValueError as error:
        raise Error(f"{binary()} has printed no JSON: {error}") from None
    return answer


def _run(
    arguments: list[str], variables: Mapping[str, str] | None, line: str, output: bytearray, folder: str | None = None
) -> None:
    for argument in arguments:
        if not isinstance(argument, str):
            raise TypeError(f'give each term as a string of its own, as in "gpu:2", "rdma:1", and not {argument!r}')

    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            [binary(), *arguments], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=variables, cwd=folder
        )
    except OSError as error:
        raise Error(f"cannot run {binary()}: {error.strerror}; install devagent's wheel, or put it on PATH") from None

    with process:
        try:
            _send(process, line)
            complaint = _read_to_end(process, output)
        except BaseException:
            # A request leaves the queue when its command ends.
            process.kill()
            _read_to_end(process, output)
            raise

    status = process.returncode
    if status != 0 or complaint:
        raise ERRORS_BY_STATUS.get(status, Error)(complaint or f"devagent {arguments[0]} ended with status {status}")


def _send(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    unsent = line.encode()
    try:
        while unsent:
            unsent = unsent[process.stdin.write(unsent) :]
    except BrokenPipeError:
        pass  # The command has failed, and says why.


def _read_to_end(process: subprocess.Popen[bytes], output: bytearray) -> str:
    """Adds stdout to `output`, and returns the error's message. Other lines go to sys.stderr as they come."""
    assert process.stdout and process.stderr
    messages = bytearray()
    buffers = {process.stdout.fileno(): output, process.stderr.fileno(): messages}
    poll = select.poll()
    for descriptor in buffers:
        poll.register(descriptor, select.POLLIN)

    while buffers:
        for descriptor, _ in poll.poll():
            chunk = os.read(descriptor, 1 << 16)
            buffers[descriptor] += chunk
            if not chunk:
                poll.unregister(descriptor)
                del buffers[descriptor]
        _pass_on_notes(messages)

    # The command line's parser follows its error with the usage.
    complaint = messages.decode(errors="replace").partition("\n\n")[0]
    return complaint.removeprefix(ERROR_PREFIX).removeprefix("error: ").strip()


def _pass_on_notes(messages: bytearray) -> None:
    """Takes out the whole lines before an error."""
    while b"\n" in messages and not messages.startswith((ERROR_PREFIX.encode(), b"error: ")):
        note, _, rest = messages.partition(b"\n")
        messages[:] = rest
        if sys.stderr:
            print(note.decode(errors="replace"), file=sys.stderr, flush=True)
