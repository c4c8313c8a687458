"""Suites with the marker, run by the real pytest and xdist."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("cuda")

HEAD = """
import json, os, subprocess, pytest, cuda

def leased():
    leases = json.loads(subprocess.check_output(["devagent", "leases", "--json"]))["leases"]
    (own,) = [lease for lease in leases if lease["id"] == os.environ["DEVAGENT_LEASE"]]
    return own["names"]
"""


def start(node, suite, *options):
    Path("test_suite.py").write_text(HEAD + textwrap.dedent(suite))
    return node.start(sys.executable, "-m", "pytest", "-q", "-rs", "--strict-markers", *options)


def run(node, suite, *options):
    output, errors = start(node, suite, *options).communicate(timeout=240)
    assert errors == ""
    assert node.leases() == []
    return output


@pytest.mark.parametrize("options", [[], ["-n", "3"]])
def test_cuda_sees_just_each_tests_devices_though_it_starts_at_import(node, monkeypatch, options):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    suite = """
        assert cuda.start()

        @pytest.mark.parametrize("n", range(4))
        @pytest.mark.devices("gpu:1")
        def test_one(n, tmp_path, worker_id):
            assert cuda.start() == leased() and len(leased()) == 1
            assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")

        @pytest.mark.devices("gpu:2", shared=3)
        def test_two():
            assert cuda.start() == leased() == ["gpu2", "gpu3"]

        @pytest.mark.devices("gpu:3")
        def test_three():
            assert False

        def test_none():
            assert "DEVAGENT_LEASE" not in os.environ
    """
    output = run(node, suite, *options)
    assert "6 passed, 1 skipped" in output
    assert "test_suite.py" in output.split("devagent: gpu:3")[0].splitlines()[-1]


def test_results_are_reported_as_usual_and_a_crash_costs_one_test(node):
    suite = """
        import warnings
        gpu = pytest.mark.devices("gpu:1")

        @pytest.fixture(scope="module")
        def resource():
            yield
            print("torn down", file=open("log", "a"))

        def test_unmarked(resource): pass
        @gpu
        def test_crash(): os._exit(7)
        @gpu
        def test_failure(resource): print("said"); assert 1 + 1 == 3
        @gpu
        def test_skip(resource): pytest.skip("not today")
        @gpu
        @pytest.mark.xfail
        def test_xfail(resource): warnings.warn("careful"); assert False
        @pytest.mark.devices("gpus=2")
        def test_bad_request(): pass
        @pytest.mark.devices("gpu:1", shard=2)
        def test_bad_option(): pass
    """
    Path("test_then.py").write_text("def test_in_another_file(): pass")
    output = run(node, suite, "--junitxml=out.xml", "--tb=short")
    assert "2 failed, 2 passed, 1 skipped, 1 xfailed, 1 warning, 2 errors" in output
    for words in ["status 7", "assert (1 + 1) == 3", "said", "not today", "UserWarning: careful", '"gpu:2"', "shard"]:
        assert words in output
    assert Path("out.xml").read_text().count("<testcase") == 8
    assert Path("log").read_text().count("torn down") == 2


def test_a_test_waits_its_turn_and_gives_way_to_a_waiter(node):
    lease = node.json("alloc", "gpu0")["lease"]
    suite = """
        pytestmark = pytest.mark.devices("gpu0")
        def test_first(): pass
        def test_second(): assert os.path.exists("served")
    """
    tests = start(node, suite)
    node.wait_for(node.waiting)
    node.start("devagent", "run", "gpu0", "--wait", "--", "touch", "served")
    node.wait_for(lambda: len(node.waiting()) == 2)
    node.command("release", lease)
    assert "2 passed" in tests.communicate(timeout=120)[0]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_pytest_leaves_the_queue(node, ending):
    node.command("alloc", "gpu0")
    Path("conftest.py").write_text("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    tests = start(node, "@pytest.mark.devices('gpu0')\ndef test(): pass")
    node.wait_for(node.waiting)
    os.kill(tests.pid, ending)
    tests.wait(timeout=60)
    node.wait_for(lambda: not node.waiting())


def test_a_waiting_test_says_why(node):
    node.command("alloc", "gpu0")
    tests = start(node, "@pytest.mark.devices('gpu0')\ndef test(): pass")
    assert "waiting" in tests.stdout.readline()


@pytest.mark.parametrize("options", [[], ["-n", "1"]])
def test_each_tests_files_are_kept(node, options):
    suite = """
        @pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.devices(f"gpu:{n}")) for n in range(1, 6)])
        def test(n, tmp_path): (tmp_path / "checkpoint").touch()
    """
    assert "5 passed" in run(node, suite, "--basetemp=kept", *options)
    assert len({path.resolve() for path in Path("kept").rglob("checkpoint")}) == 5


def test_the_log_file_has_each_tests_lines_in_order(node):
    suite = """
        import logging
        def test_0(): logging.warning("a")
        @pytest.mark.devices("gpu:1")
        def test_1(): logging.warning("b")
        def test_2(): logging.warning("c")
    """
    run(node, suite, "--log-file=log", "--log-file-format=%(message)s")
    assert Path("log").read_text().split() == ["a", "b", "c"]


def test_a_timeout_counts_the_test_and_not_its_wait(node):
    node.command("alloc", "gpu0", "--ttl", "4s")
    suite = """
        pytestmark = pytest.mark.devices("gpu0")
        def test_quick(): pass
        def test_endless(): os.read(os.pipe()[0], 1)
    """
    assert "1 failed, 1 passed" in run(node, suite, "--timeout=2")


def test_coverage_counts_the_marked_tests(node):
    Path("kernel.py").write_text("def launch():\n    return 1\n")
    suite = "import kernel\n@pytest.mark.devices('gpu:1')\ndef test(): kernel.launch()"
    for options in [[], ["-n", "1"]]:
        assert "Total coverage: 100.00%" in run(node, suite, "--cov=kernel", "--cov-fail-under=100", *options)


def test_in_process_a_started_runtime_keeps_its_devices(node):
    suite = """
        seen = []
        @pytest.mark.devices("gpu4")
        def test_first(): seen.extend(cuda.start())
        @pytest.mark.devices("gpu:1")
        def test_second(): assert leased() == seen == ["gpu4"]
        @pytest.mark.devices("gpu:2")
        def test_more(): pass
        @pytest.mark.devices("tpu:1")
        def test_never(): pass
        def test_none(): assert "DEVAGENT_LEASE" not in os.environ
    """
    output = run(node, suite, "--devices-in-process")
    assert "3 passed, 1 skipped, 1 error" in output and "already started" in output


def test_the_markers_of_one_function_add_up_and_replace_its_modules(node):
    suite = """
        pytestmark = pytest.mark.devices("gpu:4")
        @pytest.mark.devices("gpu:1")
        @pytest.mark.devices("rdma:1")
        def test_both(): assert leased() == ["gpu0", "mlx5_0"]
    """
    assert "1 passed" in run(node, suite)
