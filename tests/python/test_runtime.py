"""A runtime that has started before the lease. Each case needs a new process."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("cuda")


def test_a_second_lease_is_for_the_gpu_that_cuda_sees(any_node):
    program = """
        import cuda, subprocess
        with devagent.lease("gpu3"):
            print(cuda.start())
        with devagent.lease("gpu:1", "rdma:1") as grant:
            print(grant)
        for request in ["gpu:2", "gpu4"]:
            with pytest.raises(devagent.Never, match="CUDA has already started in this process and sees gpu3"):
                devagent.lease(request)
        subprocess.run(["devagent", "alloc", "gpu3"], stdout=subprocess.DEVNULL, check=True)
        with pytest.raises(devagent.Busy, match="already started"):
            devagent.lease("gpu:1")
        print(devagent.plan("gpu:1", ranks=1), devagent.lease("rdma:1"))
    """
    assert any_node.python(program) == ["['gpu3']", "<Grant gpu3 mlx5_3>", "<Plan gpu0> <Grant mlx5_0>"]


def test_cuda_that_sees_every_gpu_needs_them_all(node):
    program = """
        import cuda
        devagent.lease("gpu:1").release()
        cuda.start()
        with pytest.raises(devagent.Never, match="sees gpu0-7.*before the runtime starts"):
            devagent.lease("gpu:1", wait=True)
        print(len(devagent.lease("gpu:all").devices))
    """
    assert node.python(program) == ["8"]


def test_the_devices_keep_cudas_order_and_later_variables_only_narrow(node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    program = """
        import cuda
        cuda.start()
        with devagent.lease("gpu:2") as grant:
            print(grant)
            assert os.environ["CUDA_VISIBLE_DEVICES"].startswith(grant.devices[0].uuid)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        with pytest.raises(devagent.Never, match="already started"):
            devagent.lease("gpu:2")
    """
    assert node.python(program) == ["<Grant gpu5 gpu2>"]


@pytest.mark.parametrize(
    "demo, first, again, other, start",
    [
        ("mi300x", "gpu5", "gpu:1", "gpu:2", "os.open('root/dev/kfd', os.O_PATH)"),
        ("mi300x", "gpu5", "gpu:1", "gpu:2", "setattr(torch.cuda, 'is_initialized', lambda: True)"),
        ("gaudi2", "accel6", "gaudi:1", "gaudi:2", "os.open('root' + grant.nodes[0], os.O_PATH)"),
        ("trn1.32xlarge", "neuron9", "neuroncore:2", "neuroncore:1", "os.open('root' + grant.nodes[0], os.O_PATH)"),
    ],
)
def test_other_runtimes_see_what_they_were_started_with(node, monkeypatch, demo, first, again, other, start):
    monkeypatch.delenv("DEVAGENT_DEMO")
    node.command("demo", demo, "root")
    monkeypatch.setenv("DEVAGENT_ROOT", "root")
    Path("torch.py").write_text("class cuda: is_initialized = lambda: False")
    program = f"""
        import torch
        with devagent.lease("{first}") as grant:
            {start}
        with devagent.lease("{again}") as grant:
            print(grant)
        with pytest.raises(devagent.Never, match="already started"):
            devagent.lease("{other}")
    """
    assert node.python(program) == [f"<Grant {first}>"]
    assert node.leases() == []


def test_a_process_is_not_kept_from_its_gpu_by_itself_or_by_those_who_wait_for_it(node, stand_ins, monkeypatch):
    monkeypatch.delenv("DEVAGENT_DEMO")
    node.command("demo", "a100-mig", "root")
    Path("nvml").mkdir()
    monkeypatch.setenv("DEVAGENT_ROOT", "root")
    monkeypatch.setenv("NVML_STAND_IN", "nvml")
    monkeypatch.setenv("DEVAGENT_NVML_LIBRARY", str(stand_ins / "nvml.so"))
    notebook = node.start_python("input(); print(devagent.lease('gpu0'))")
    Path("nvml/process0").write_text(str(notebook.pid))
    node.serve()
    node.wait_for(lambda: node.json("ls", "gpu0")["devices"][0]["holders"])

    node.start("devagent", "alloc", "gpu0", "--wait")
    node.wait_for(node.waiting)
    assert notebook.communicate("\n", timeout=60) == ("<Grant gpu0>\n", "")
