//! `run --jobserver`, with real make, ninja and CTest.

use devagent_tests::*;

/// It fails if no GPU is free, and ends once `$WIDTH` jobs have run at once.
const JOB: &str = "#!/bin/sh
exec devagent run gpu:1 -- sh -c 'touch $STARTED/$$; \
    until [ $(ls $STARTED | wc -l) -ge $WIDTH ]; do sleep 0.01; done; sleep 0.05'
";

fn suite(width: u32) -> Node {
    let mut node = Node::demo("h100");
    node.set("CUDA_VISIBLE_DEVICES", "0,1,2");
    node.set("WIDTH", width);
    node.set("STARTED", node.path("started").display());
    node.write("bin/job", JOB);
    node.write("Makefile", "check: a b c d e f g\na b c d e f g:\n\t@job\n");
    node
}

#[track_caller]
fn check(node: &Node, line: &str) -> Output {
    let output = node.run(&format!(
        "rm -rf started; mkdir started; devagent run gpu:1 {line}"
    ));
    assert_eq!(
        (output.status, node.ok("ls started | wc -l").as_str()),
        (0, "7"),
        "{output}"
    );
    output
}

#[test]
fn the_pool_has_a_job_for_each_time_that_the_request_fits() {
    let node = Node::demo("h100");
    let jobs = |arguments: &str| {
        node.ok(&format!(
            "devagent run --jobserver {arguments} -- printenv CTEST_PARALLEL_LEVEL"
        ))
    };
    assert_eq!(
        [
            "gpu:1",
            "gpu:3 rdma:1",
            "gpu:1 --shared=3",
            "gpu:1 --memory 30G"
        ]
        .map(jobs),
        ["8", "2", "24", "16"]
    );
    node.alloc("gpu:6");
    assert_eq!(["gpu:1", "gpu:4"].map(jobs), ["2", "1"]);
    assert_eq!(node.leases().len(), 1);
    node.fails(
        "devagent run --jobserver gpu:9 -- true",
        125,
        &["only 8 GPUs"],
    );
    node.fails(
        "devagent run --jobserver --shared gpu:1 -- true",
        125,
        &["--shared=N"],
    );
}

#[test]
fn make_keeps_the_gpus_busy_and_a_killed_run_costs_the_next_nothing() {
    if !has_program("make") {
        return;
    }
    let node = suite(3);
    node.write(
        "killed.mk",
        "all: a b c\na b c:\n\t@devagent run gpu:1 -- sh -c 'kill -9 $$$$'; kill -9 $$PPID\n",
    );
    assert_ne!(
        node.run("devagent run --jobserver gpu:1 -- make -f killed.mk")
            .status,
        0
    );
    wait_for(0, || node.leases().len());
    check(&node, "--jobserver -- make check");
    assert_has(
        &node
            .run("devagent run --jobserver gpu:1 -- make -j9 -n")
            .stderr,
        &["ignores the jobserver"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn newer_make_ninja_and_ctest_follow_the_pool() {
    let mut node = suite(3);
    if !programs("hpc", &mut node) {
        return;
    }
    node.write(
        "build.ninja",
        "rule job\n  command = job\n".to_owned()
            + &["a", "b", "c", "d", "e", "f", "g"]
                .map(|name| format!("build {name}: job\n"))
                .concat(),
    );
    node.ok(
        "for name in a b c d e f g; do echo \"add_test($name job)\"; done >CTestTestfile.cmake",
    );
    for line in [
        "--jobserver -- make",
        "--jobserver=fifo -- make",
        "--jobserver -- ninja",
        "--jobserver -- ctest",
        "--jobserver -- ctest -j 99",
        "--jobserver=fifo -- ctest -j 99",
    ] {
        check(&node, line);
    }
}
