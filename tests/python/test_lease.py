import asyncio
import datetime
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import devagent
import pytest


def names(share):
    return [device.name for device in share.devices]


def test_devices_and_the_rank_are_the_commands_json(node, monkeypatch):
    gpus = devagent.devices("gpu")
    assert gpus == node.json("ls", "gpu")["devices"]
    assert (gpus[3].name, gpus[3].health.state, gpus[3].nic) == ("gpu3", "healthy", None)
    assert pickle.loads(pickle.dumps(gpus[3])).uuid == gpus[3].uuid
    assert not hasattr(gpus[3], "nmae")
    assert len(set(devagent.devices())) == 16

    assert devagent.rank().launcher is None
    for name in ["RANK", "LOCAL_RANK"]:
        monkeypatch.setenv(name, "2")
    assert devagent.rank() == node.json("rank")
    assert devagent.rank().local_rank == 2


def test_a_block_has_the_variables_and_restores_them_however_it_ends(any_node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    monkeypatch.setenv("FI_VERBS_DEVICE_NAME", "mlx5")
    before = dict(os.environ)

    with pytest.raises(ZeroDivisionError), devagent.lease("gpu:2", "rdma:2", note="thesis") as grant:
        assert names(grant) == ["gpu6", "gpu7", "mlx5_6", "mlx5_7"]
        assert os.environ["CUDA_VISIBLE_DEVICES"] == f"{grant.devices[0].uuid},{grant.devices[1].uuid}"
        assert os.environ["NVIDIA_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"]
        assert "FI_VERBS_DEVICE_NAME" not in os.environ
        assert grant.environ() == dict(os.environ)
        (lease,) = any_node.leases()
        assert (lease["id"], lease["pid"], lease["note"]) == (os.environ["DEVAGENT_LEASE"], os.getpid(), "thesis")
        raise ZeroDivisionError

    assert dict(os.environ) == before
    assert any_node.leases() == []


def test_each_refusal_has_its_error_and_prints_nothing(any_node, capfd):
    any_node.command("alloc", "gpu:8")
    with pytest.raises(devagent.Busy, match="^gpu:1: "):
        devagent.lease("gpu:1")
    with pytest.raises(devagent.Never, match="^gpu:9: "):
        devagent.lease("gpu:9", wait=True)
    with pytest.raises(devagent.Never):
        devagent.plan("gpu:1", ranks=9)
    for request, options in [([], {}), (["gpus=2"], {}), (["--help"], {}), (["gpu"], {"wait": -1})]:
        with pytest.raises(devagent.Error) as caught:
            devagent.lease(*request, **options)
        assert caught.type is devagent.Error and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")

    with pytest.raises(devagent.Busy):
        devagent.lease("gpu:1", wait=datetime.timedelta(milliseconds=50))
    assert "waiting for gpu:1" in capfd.readouterr().err


def test_sizes_and_times_may_be_numbers_or_text(node):
    for memory, size in [(10**9 + 1, 10**9 + 1), ("10G", 10 << 30)]:
        with devagent.lease("gpu:1", memory=memory, ttl="1h", wait=0.5):
            (lease,) = node.leases()
            assert (lease["memory_bytes"], lease["shared"], bool(lease["expires"])) == (size, True, True)


def test_an_inner_lease_chooses_among_the_outer_ones_devices(any_node):
    with devagent.lease("gpu4", "gpu5") as outer:
        with devagent.lease("gpu:1") as inner:
            assert names(inner) == ["gpu4"]
        assert os.environ["DEVAGENT_LEASE"] == outer.lease
        with pytest.raises(devagent.Never):
            devagent.lease("gpu:3")


def test_a_block_may_outlast_its_lease_and_its_folder(any_node):
    with devagent.lease("gpu:1") as grant:
        any_node.command("release", grant.lease)
    with devagent.lease("gpu:1"):
        os.chdir("/")
    assert any_node.leases() == []
    with pytest.raises(devagent.Error, match="has ended"), grant:
        pass


def test_threads_and_tasks_get_devices_of_their_own(any_node):
    everyone = threading.Barrier(4, timeout=60)

    def work(_):
        with devagent.lease("gpu:1") as grant:
            everyone.wait()
            assert grant.environ()["CUDA_VISIBLE_DEVICES"] == grant.devices[0].uuid
            return grant.devices[0].name

    async def task():
        with devagent.lease("gpu:1") as grant:
            await asyncio.sleep(0)
            return grant.devices[0].name

    async def tasks():
        return await asyncio.gather(task(), task())

    before = dict(os.environ)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(work, range(4))) == ["gpu0", "gpu1", "gpu2", "gpu3"]
        with devagent.lease("gpu4-7"):
            assert sorted(pool.map(work, range(4))) == ["gpu4", "gpu5", "gpu6", "gpu7"]
            assert asyncio.run(tasks()) == ["gpu4", "gpu5"]
    assert dict(os.environ) == before
    assert any_node.leases() == []


def test_a_fork_leaves_its_parents_lease_alone(any_node):
    program = """
        with devagent.lease("gpu6", "gpu7"):
            if os.fork() == 0:
                print(devagent.lease("gpu:1"))
                raise SystemExit
            os.wait()
            print(len(devagent.devices("gpu6")[0].holders))
    """
    assert any_node.python(program) == ["<Grant gpu6>", "1"]


@pytest.mark.parametrize("cell", ["grant = devagent.lease('gpu:8')", "with devagent.lease('gpu:8') as grant: pass"])
def test_a_notebooks_cell_can_run_again_and_again(any_node, cell):
    program = f"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(ipython_dir=os.getcwd(), user_ns={{"devagent": devagent}})
        for _ in range(3):
            shell.run_cell({cell!r}, store_history=True).raise_error()
        shell.run_cell("grant.release()").raise_error()
        print(devagent.devices("gpu0")[0].holders, os.environ.get("CUDA_VISIBLE_DEVICES"))
    """
    assert any_node.python(program) == ["[] None"]


def test_a_lease_ends_with_a_killed_process_and_a_waiter_moves_up(any_node):
    holder = any_node.start_python("devagent.lease('gpu:8'); print(); input()")
    holder.stdout.readline()
    waiter = any_node.start_python("print(devagent.lease('gpu:1', wait=True))")
    any_node.wait_for(any_node.waiting)
    holder.kill()
    assert waiter.communicate(timeout=60)[0] == "<Grant gpu0>\n"


@pytest.mark.parametrize("call", ["lease('gpu:1', wait=True)", "plan('gpu:1', ranks=2, wait=600)"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_waiter_leaves_the_queue(any_node, call, ending):
    any_node.command("alloc", "gpu:8")
    waiter = any_node.start_python(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            devagent.{call}
        input()
    """)
    any_node.wait_for(any_node.waiting)
    waiter.send_signal(ending)
    any_node.wait_for(lambda: not any_node.waiting())
    waiter.communicate("\n", timeout=60)
    assert waiter.returncode == (0 if ending == signal.SIGINT else -ending)


def test_a_plan_is_one_lease_and_leaves_the_variables_alone(any_node):
    before = dict(os.environ)
    with devagent.plan("gpu:1", "rdma:1", ranks=8) as plan:
        assert [names(rank) for rank in plan.ranks] == [[f"gpu{n}", f"mlx5_{n}"] for n in range(8)]
        assert plan.ranks[5].env["NCCL_IB_HCA"] == "=mlx5_5:1"
        assert plan.ranks[5].environ()["DEVAGENT_LEASE"] == plan.lease
        assert [lease["id"] for lease in any_node.leases()] == [plan.lease]
        assert dict(os.environ) == before
    assert any_node.leases() == []


def test_a_second_lease_that_gets_nothing_new_says_so(node):
    with devagent.lease("gpu:2"), devagent.lease("gpu:1") as part, devagent.lease("gpu:1") as same:
        assert part.warnings == []
        assert "has the same devices" in same.warnings[0]


def test_a_block_keeps_its_own_exception_while_the_agent_is_down(node, capsys):
    node.serve()
    with pytest.raises(ValueError, match="mine"), devagent.lease("gpu:1", memory=10e9):
        node.processes[0].kill()
        node.processes[0].wait()
        raise ValueError("mine")
    assert "lasts until this process ends" in capsys.readouterr().err
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_a_plan_with_no_number_of_ranks_takes_no_lease(node):
    with pytest.raises(TypeError):
        devagent.plan("gpu:1", ranks=None)
    assert node.leases() == []
