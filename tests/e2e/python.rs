//! The Python package, installed from its wheel. Its own suite is in `tests/python`.

use devagent_tests::*;
use itertools::Itertools;

use crate::manual::blocks;

const PAGE: &str = "docs/python.md";

fn with_python(mut node: Node) -> Option<Node> {
    python(&mut node).then_some(node)
}

/// Also lets the package's Python import TorchX and Ray, and puts torchrun on the `PATH`.
fn with_frameworks(mut node: Node) -> Option<Node> {
    if !tools(&mut node) {
        return None;
    }
    let packages = node.ok("python -c 'import site; print(site.getsitepackages()[0])'");
    node.set("PYTHONPATH", packages);
    with_python(node)
}

/// The page's Python block that has these words.
fn example(words: &str) -> String {
    let mut examples = blocks(PAGE, "python").into_iter();
    examples.find(|block| block.contains(words)).unwrap()
}

fn run_suite(file: &str) {
    let Some(node) = with_python(Node::demo("h100")) else {
        return;
    };
    let line = format!(
        "python -B -m pytest -q -p no:cacheprovider --basetemp temporary \
         $CHECKOUT/tests/python/{file}"
    );
    node.spawn(&line).wait_within(BUILD_TIMEOUT).ok();
}

#[test]
#[ignore = "needs a rig"]
fn the_suite_for_leases() {
    run_suite("test_lease.py");
}

#[test]
#[ignore = "needs a rig"]
fn the_suite_for_started_runtimes() {
    run_suite("test_runtime.py");
}

#[test]
#[ignore = "needs a rig"]
fn the_suite_for_the_pytest_plugin() {
    run_suite("test_plugin.py");
}

#[test]
#[ignore = "needs a rig"]
fn the_wheel_needs_nothing_but_python_and_glibc() {
    let Some(node) = with_python(Node::demo("h100")) else {
        return;
    };
    let libraries = node.ok("objdump -p $VIRTUAL_ENV/bin/devagent | awk '/NEEDED/ { print $2 }'");
    for library in libraries.lines() {
        let name = library.split(".so").next().unwrap();
        let is_allowed = ["libc", "libm", "libgcc_s", "libdl", "libpthread"].contains(&name);
        assert!(is_allowed || name.starts_with("ld-linux"), "{library}");
    }

    node.ok("ls $VIRTUAL_ENV/wheel/devagent-*-py3-none-manylinux_2_*_$(uname -m).whl");
    node.ok(
        "cd $VIRTUAL_ENV/lib/*/site-packages; test -e devagent/py.typed; \
             test $(grep -c Requires-Dist devagent-*/METADATA) = 0",
    );
    // These two bytes of an ELF file name its architecture.
    node.ok(
        r"cp /bin/true arm; printf '\xb7\x00' | dd of=arm bs=1 seek=18 conv=notrunc
              $CHECKOUT/packaging/wheel arm out; ls out/*-manylinux_2_*_aarch64.whl",
    );

    let program = "'import devagent; print(devagent.lease(\"gpu:2\"))'";
    for python in [
        "PATH= $VIRTUAL_ENV/bin/python",
        // A checkout has no binary of its own.
        "PYTHONPATH=$CHECKOUT/packaging/python PATH=$PWD/bin $VIRTUAL_ENV/bin/python -B",
    ] {
        let printed = node.ok(&format!("{python} -c {program}"));
        assert_eq!(printed, "<Grant gpu0 gpu1>");
    }
}

#[test]
#[ignore = "needs a rig"]
fn the_manuals_examples_run() {
    let Some(mut node) = with_frameworks(Node::demo("h100")) else {
        return;
    };
    node.write("app", crate::manual::APP);
    let examples = [blocks("README.md", "python"), blocks(PAGE, "python")].concat();
    let run_all = |node: &Node| {
        for example in &examples {
            node.write("test_example.py", example);
            let is_test = example.contains("def test_");
            let printed = node.ok(if is_test {
                "python -m pytest -n 2 test_example.py"
            } else {
                "python test_example.py"
            });
            // What a line prints is shown in a comment behind it.
            for line in example.lines().filter(|line| line.contains("print(")) {
                if let Some((_, expected)) = line.split_once("  # ") {
                    assert_has(&printed, &[expected]);
                }
            }
            assert!(node.leases().is_empty());
        }
    };

    run_all(&node);
    let _agent = node.serve();
    run_all(&node);
}

#[test]
#[ignore = "needs a rig"]
fn torchx_finds_the_node_and_its_devices() {
    let Some(node) = with_frameworks(Node::demo("trn1.32xlarge")) else {
        return;
    };
    let dry_run = r#"
from torchx import specs
from torchx.schedulers.docker_scheduler import create_scheduler
role = specs.Role("main", "image", entrypoint="true", resource=specs.resource(h="devagent"))
request = create_scheduler("test").submit_dryrun(specs.AppDef("app", [role]), {}).request
print(*request.containers[0].kwargs["devices"], sep="\n")
"#;
    node.write("dry_run.py", dry_run);
    assert_eq!(
        node.ok("python dry_run.py"),
        node.ok("devagent export docker")
    );
}

#[test]
#[ignore = "needs a rig"]
fn each_rank_under_torchrun_finds_its_own_gpu_at_its_local_rank() {
    let Some(node) = with_frameworks(Node::demo("h100")) else {
        return;
    };
    let train = r#"
import os, devagent
with devagent.lease("gpu:1") as grant:
    seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    rank = devagent.rank()
    assert (rank.launcher, len(seen)) == ("torchrun", 4)
    assert seen[rank.local_rank] == grant.devices[0].uuid
    os.write(1, f"{grant.devices[0].name}\n".encode())
"#;
    node.write("train.py", train);
    let printed = node.ok("torchrun --standalone --nproc-per-node 4 --no-python python train.py");
    assert_eq!(printed.lines().unique().count(), 4, "{printed}");
}

#[test]
#[ignore = "needs a rig"]
fn rays_tasks_get_the_leased_gpus() {
    let Some(node) = with_frameworks(Node::demo("h100")) else {
        return;
    };
    let program = r#"
import os, devagent, ray
with devagent.lease("gpu2", "gpu5") as grant:
    ray.init(num_cpus=1, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20,
             _node_ip_address="127.0.0.1", _temp_dir=os.path.abspath("ray"))
    task = ray.remote(num_gpus=2)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert sorted(ray.get(task.remote()).split(",")) == sorted(gpu.uuid for gpu in grant.devices)
    ray.shutdown()
"#;
    node.write("tasks.py", program);
    // Ray looks for a cloud around it, so it gets a network with nothing but a loopback interface.
    node.ok("unshare --net sh -c 'ip link set lo up && exec python tasks.py'");
}

#[test]
#[ignore = "needs a rig"]
fn a_slurm_job_leases_among_its_own_gpus() {
    let Some(mut node) = with_python(Node::new("h100")) else {
        return;
    };
    node.use_socket();
    let Some(rig) = crate::slurm::start(&node, true) else {
        return;
    };
    let job = r#"
import devagent, pytest
with devagent.lease("gpu:all") as grant:
    print(*[device.name for device in grant.devices])
with devagent.plan("gpu:1", ranks=2) as plan:
    print(*[rank.devices[0].name for rank in plan.ranks])
with pytest.raises(devagent.Never):
    devagent.lease("gpu:3")
"#;
    node.write("job.py", job);
    node.write("first.py", example("grant.devices"));
    let other_job = rig.spawn(
        "srun --gres=gpu:6 sh -c \
         'devagent alloc gpu:6 --dry-run --json >other.json; echo started; sleep 600'",
    );
    other_job.wait_to_say("started");
    let taken = column(&node.json("cat other.json")["devices"], "name");
    let left = (0..8)
        .map(|number| format!("gpu{number}"))
        .filter(|name| !taken.contains(name))
        .collect_vec();

    let expected = format!("{0}\n{0}", left.join(" "));
    assert_eq!(rig.ok("srun --gres=gpu:2 python job.py"), expected);
    let _agent = rig.serve("");
    assert_eq!(rig.ok("srun --gres=gpu:2 python job.py"), expected);
    let printed = rig.ok("sbatch --wait --gres=gpu:2 -o out --wrap 'python first.py'; cat out");
    assert_has(&printed, &[&left[0], &left[1]]);
    rig.fails("python job.py", 1, &["devagent.Never", "slurm"]);
}
