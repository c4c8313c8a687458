"""The suite runs the installed package against demo machines, as tests/e2e/python.rs sets it up."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

STAND_INS = Path(__file__).parents[1] / "stand-ins"


class Node:
    """A machine with a ledger of its own, and the programs that a test has started on it."""

    def __init__(self):
        self.processes = []

    def command(self, *arguments):
        return subprocess.run(["devagent", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json"))

    def leases(self):
        return self.json("leases")["leases"]

    def waiting(self):
        return self.json("leases")["waiting"]

    def start(self, *arguments):
        pipe = subprocess.PIPE
        self.processes.append(subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
        return self.processes[-1]

    def start_python(self, program):
        return self.start(sys.executable, "-uc", "import os, devagent, pytest\n" + textwrap.dedent(program))

    def python(self, program):
        """Runs a program that must succeed, and returns its lines."""
        process = self.start_python(program)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output.splitlines()

    def serve(self):
        os.environ["DEVAGENT_SOCKET"] = os.path.abspath("agent.sock")
        agent = self.start("devagent", "serve", "--state-dir", "state")
        assert any(" serving " in line for line in agent.stderr)

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    # A socket's path must be short.
    folder = tmp_path_factory.mktemp("n")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DEVAGENT_DEMO", "h100")
    monkeypatch.setenv("DEVAGENT_LOCAL_DIR", str(folder))
    node = Node()
    yield node
    os.environ.pop("DEVAGENT_SOCKET", None)
    for process in node.processes:
        process.kill()
        process.wait()


@pytest.fixture(params=["agent", "no agent"])
def any_node(node, request):
    if request.param == "agent":
        node.serve()
    return node


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A folder with libcuda.so.1, nvml.so, and the module `cuda`, whose `start` returns the names that CUDA sees."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for source, library in [("cuda.c", "libcuda.so.1"), ("nvml.c", "nvml.so")]:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / library, STAND_INS / source], check=True)
    (folder / "cuda.py").write_text(f"""
import ctypes, os
driver = ctypes.CDLL("{folder}/libcuda.so.1")

def start():
    driver.cuInit(0)
    count, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.cuDeviceGetCount(ctypes.byref(count))
    known = os.environ["CUDA_STAND_IN"].replace("GPU", "").replace("-", "").split()
    names = []
    for ordinal in range(count.value):
        driver.cuDeviceGetUuid_v2(uuid, ordinal)
        names.append(f"gpu{{known.index(uuid.raw.hex())}}")
    return names
""")
    return folder


@pytest.fixture
def cuda(node, stand_ins, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(stand_ins), prepend=":")
    monkeypatch.setenv("CUDA_STAND_IN", " ".join(device["uuid"] for device in node.json("ls", "gpu")["devices"]))
