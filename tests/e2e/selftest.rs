//! `devagent test`, against a stand-in library that runs the real PTX on the CPU, and with the
//! site's own tests.

use devagent_tests::*;
use rustix::process::Signal;

const PTX: &str = "$CHECKOUT/catalog/src/family/nvidia/selftest/kernels.ptx";

fn build_stand_in(node: &mut Node, options: &str) {
    node.ok(&format!(
        "$CHECKOUT/tests/stand-ins/ptx-to-c <{PTX} >kernels.inc
         cc -shared -fPIC -O1 -Wall -Werror -I. {options} -o gpu.so \
             $CHECKOUT/tests/stand-ins/gpu_library.c -lm"
    ));
    for name in ["DEVAGENT_CUDA_LIBRARY", "DEVAGENT_HIP_LIBRARY"] {
        node.set(name, node.path("gpu.so").display());
    }
}

fn machine(demo: &str) -> Node {
    let mut node = Node::new(demo);
    build_stand_in(&mut node, "");
    node
}

/// Gives each of these devices a fault of the stand-in's.
fn break_devices(node: &mut Node, faults: &[(&str, &str)]) {
    let entries: Vec<String> = faults
        .iter()
        .map(|(name, fault)| format!("{}={fault}", node.device(name)["pci"].as_str().unwrap()))
        .collect();
    node.set("GPU_STAND_IN", entries.join(" "));
}

struct Run {
    status: i32,
    results: Vec<Value>,
}

fn test(node: &Node, line: &str) -> Run {
    let output = node.run(&format!("{line} --json"));
    let answer: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    Run {
        status: output.status,
        results: answer["results"].as_array().unwrap().clone(),
    }
}

impl Run {
    /// `DEVICE TEST: REASON`, for each result with this outcome.
    fn with(&self, outcome: &str) -> Vec<String> {
        let results = self.results.iter().filter(|it| it["outcome"] == outcome);
        results
            .map(|it| {
                let [device, test, reason] =
                    ["device", "test", "reason"].map(|key| it[key].as_str().unwrap_or_default());
                format!("{device} {test}: {reason}")
            })
            .collect()
    }

    fn of(&self, device: &str, test: &str) -> &Value {
        let mut results = self.results.iter();
        let found = results.find(|it| it["device"] == device && it["test"] == test);
        found.unwrap_or_else(|| panic!("no {test} of {device} in {:#?}", self.results))
    }
}

#[test]
fn each_wrong_value_fails_its_own_gpu_until_that_passes_again() {
    let mut node = machine("h100");
    let _agent = node.serve();
    let faults = [
        ("gpu1", "flip"),
        ("gpu2", "sm"),
        ("gpu3", "link"),
        ("gpu4", "peer"),
        ("gpu5", "ecc"),
    ];
    break_devices(&mut node, &faults);

    let run = test(&node, "devagent test gpu");
    assert_eq!(
        run.with("failed"),
        [
            "gpu1 memory: 1 word of its memory was wrong",
            "gpu2 compute: SM 1 gave wrong answers",
            "gpu3 host-copy: 1 word copied to it and back was wrong",
            "gpu4 peer-copy: with gpu0, 1 word copied between them was wrong",
            "gpu5 memory: cannot finish the work: an uncorrectable ECC error (error 214)",
        ]
    );
    assert_eq!(run.status, 1);
    assert_eq!(run.of("gpu0", "peer-copy")["figures"]["peers"], 2.0);

    let fault = &node.device("gpu1")["faults"][0];
    assert_eq!(
        json!([fault["code"], fault["source"], fault["remedy"]]),
        json!(["test-failed", "test", "reset"])
    );
    assert_eq!(
        names(&node.json("devagent alloc gpu:3 --dry-run --json")),
        "gpu0 gpu6 gpu7"
    );
    assert_eq!(node.device("gpu4")["faults"][0]["remedy"], "inspect");
    assert!(node.leases().is_empty());
    assert_has(
        &node.ok("devagent history gpu2 --type tested"),
        &["failed compute: SM 1"],
    );

    node.set("GPU_STAND_IN", "");
    assert_has(
        &node.ok("devagent test gpu1"),
        &["passed: memory 2.0 MiB, compute 2 SMs", "1 passed"],
    );
    assert_eq!(node.device("gpu1")["usable"], true);
    assert_eq!(node.device("gpu2")["usable"], false);
}

#[test]
fn a_failure_of_our_own_is_skipped_and_a_hang_fails() {
    let mut node = machine("h100");
    let _agent = node.serve();
    let faults = [
        ("gpu0", "crash"),
        ("gpu1", "full"),
        ("gpu2", "hang"),
        ("gpu3", "apart"),
        ("gpu5", "early"),
    ];
    break_devices(&mut node, &faults);

    let run = test(&node, "devagent test gpu0-3 gpu5");
    assert_eq!(run.with("failed"), ["gpu2 memory: it did no work for 15 s"]);
    assert_has(
        &run.with("skipped").join("\n"),
        &[
            "gpu0 memory: the test crashed (signal: 6",
            "gpu1 compute: not enough of its memory is free",
            "gpu3 peer-copy: with gpu0, the two have no direct way",
        ],
    );
    assert_eq!(run.of("gpu5", "memory")["unready"], true);
    assert_eq!(run.of("gpu0", "compute")["outcome"], "passed");

    let run = test(&node, "devagent test gpu4 --cuda-library /no/libcuda.so");
    assert_eq!(run.status, 4);
    assert_has(&run.with("skipped")[0], &["cannot load /no/libcuda.so"]);
    for name in ["gpu0", "gpu1", "gpu3", "gpu4"] {
        assert_eq!(node.device(name)["usable"], true, "{name}");
    }
}

#[test]
fn a_slow_gpu_gets_a_warning_with_both_figures_and_stays_usable() {
    let mut node = machine("h100");
    let _agent = node.serve();
    break_devices(&mut node, &[("gpu1", "slow")]);

    let run = test(&node, "devagent test gpu0-1");
    assert_eq!(run.status, 0);
    let warning = run.of("gpu1", "bandwidth")["warning"].as_str().unwrap();
    assert_has(warning, &["bandwidth gave 0.", "where like devices give"]);

    let device = node.device("gpu1");
    assert_eq!(device["usable"], true);
    assert_has(&device["warnings"].to_string(), &["slow", warning]);
}

#[test]
fn an_amd_gpu_and_a_partition_are_tested_too() {
    let mut node = machine("mi300x");
    break_devices(&mut node, &[("gpu2", "link")]);
    let run = test(&node, "devagent test gpu0-2");
    assert_eq!(
        run.with("failed"),
        ["gpu2 memory: 1 word of its memory was wrong"]
    );
    assert_eq!(run.with("passed").len(), 8);

    let mut node = machine("a100-mig");
    node.set("GPU_STAND_IN", "only=flip");
    let _agent = node.serve();
    let devices = node.devices();
    let partition = devices.iter().find(|it| it["partition"].is_object());
    let name = partition.unwrap()["name"].as_str().unwrap();
    assert_eq!(test(&node, &format!("devagent test {name}")).status, 1);
    let broken = node
        .devices()
        .into_iter()
        .filter(|it| it["faults"] != json!([]));
    assert_eq!(column(&broken.collect(), "name"), [name]);
}

/// A test that notes the device that it sees, and does what the file `verdict` says.
const SITE_TEST: &str = r#"
[[tests]]
name = "burn"
match = "gpu"
run = ["/bin/sh", "-c", "echo $DEVAGENT_TEST_DEVICE $CUDA_VISIBLE_DEVICES >>local/ran; . ./verdict"]
"#;

fn with_site_test(more_config: &str) -> Node {
    let node = Node::new("h100");
    node.configure(&format!("{SITE_TEST}{more_config}"));
    node.write("verdict", "exit 0");
    node
}

#[test]
fn a_sites_test_runs_as_run_would_and_never_on_a_device_that_has_a_holder() {
    let mut node = with_site_test("");
    let _agent = node.serve();
    let _holder = node.hold("", "gpu0");
    let _sharer = node.hold("", "gpu1 --shared");
    node.ok("devagent cordon gpu1-2");

    let run = test(&node, "devagent test gpu0-2");
    assert_eq!(run.with("passed"), ["gpu2 burn: "]);
    assert_has(&run.of("gpu0", "burn").to_string(), &["lease", "holds it"]);
    assert_eq!(
        run.of("gpu2", "memory")["reason"],
        "this is a recording of a machine"
    );
    let uuid = node.device("gpu2")["uuid"].as_str().unwrap().to_owned();
    assert_eq!(node.read("local/ran"), format!("gpu2 {uuid}\n"));
    assert_eq!(node.device("gpu2")["health"]["state"], "cordoned");

    for (verdict, status) in [("exit 77", 4), ("no-such-tool", 4), ("kill -9 $$", 4)] {
        node.write("verdict", verdict);
        assert_eq!(
            test(&node, "devagent test gpu3").status,
            status,
            "{verdict}"
        );
    }
    node.write("verdict", "printf 'too \\033[1mhot\\n' >&2; exit 3");
    let failure = test(&node, "devagent test gpu3").with("failed").remove(0);
    assert_has(&failure, &["exit status: 3; it printed: too", "hot"]);
    assert!(!failure.contains('\x1b'));
    assert_eq!(
        node.device("gpu3")["health"]["reason"],
        "the test burn failed: exit status: 3"
    );
}

#[test]
fn the_lease_keeps_jobs_off_and_an_interrupted_test_changes_nothing() {
    let mut node = with_site_test("");
    let _agent = node.serve();
    node.write("verdict", "sleep 600");
    node.ok("devagent cordon gpu0");

    let running = node.spawn("exec devagent test gpu0");
    wait_for_text("gpu0", || node.read("local/ran"));
    node.ok("devagent uncordon gpu0");
    assert_eq!(node.run("devagent alloc gpu0").status, 4);
    assert_eq!(test(&node, "devagent test gpu0").status, 4);

    running.signal(Signal::INT);
    assert_eq!(running.wait().status, 130);
    assert_eq!(node.device("gpu0")["usable"], true);
    assert!(node.leases().is_empty());
}

#[test]
fn a_users_test_changes_no_health_and_takes_no_cordoned_device() {
    if !is_root() {
        return;
    }
    let mut node = with_site_test("");
    node.admit_nobody();
    let _agent = node.serve();
    node.write("verdict", "exit 1");
    node.ok("devagent cordon gpu1");

    let run = test(&node, "nobody devagent test gpu0-1");
    assert_eq!(run.with("failed"), ["gpu0 burn: exit status: 1"]);
    assert_has(&run.of("gpu1", "burn").to_string(), &["only root"]);
    assert_eq!(node.device("gpu0")["usable"], true);
}

#[test]
fn a_schedulers_device_is_tested_only_once_the_scheduler_cannot_hand_it_out() {
    let mut node = with_site_test(
        "[[devices]]\nmatch = 'gpu0'\nowner = 'kubernetes'\n\
         [[devices]]\nmatch = 'gpu1'\nowner = 'slurm'\n\
         [[export]]\nformat = 'gres'\npath = 'gres.conf'\n",
    );
    node.write("bin/sinfo", "#!/bin/sh\ncat slurm-state\n");
    node.write("bin/squeue", "#!/bin/sh\n");
    node.write("slurm-state", "idle none\n");
    let _agent = node.serve();

    let run = test(&node, "devagent test gpu0-1");
    assert_eq!(run.status, 4);
    assert_has(&run.of("gpu0", "burn").to_string(), &["cordon it first"]);
    assert_has(&run.of("gpu1", "burn").to_string(), &["drain the node"]);

    node.ok("devagent cordon gpu0");
    node.write("slurm-state", "idle+drain fans\n");
    // Slurm's file keeps the device while it is tested.
    node.write(
        "verdict",
        "devagent uncordon gpu7; devagent export gres | grep -q File= && grep -q File= gres.conf",
    );
    let run = test(&node, "devagent test gpu0-1");
    assert_eq!(run.with("passed"), ["gpu0 burn: ", "gpu1 burn: "]);
}

#[test]
fn a_person_sees_a_progress_bar() {
    let node = with_site_test("");
    node.write("verdict", "until [ -e go ]; do sleep 0.05; done");
    let terminal = Terminal::start(&node, "devagent test gpu0; sleep 600", 80, 24);
    terminal.wait_to_show(&["[####################....] 6 of 6: burn"]);
    node.write("go", "");
    assert!(!terminal.wait_to_show(&["1 passed"]).contains('#'));
}

#[test]
#[ignore = "needs a rig"]
fn nvidias_own_assembler_and_header_accept_the_ptx_and_the_calls() {
    let mut node = Node::new("h100");
    if !tools(&mut node) {
        return;
    }
    let triton =
        node.ok("python -c 'import importlib.util as u; print(u.find_spec(\"triton\").origin)'");
    let folder = triton.trim().replace("__init__.py", "backends/nvidia");
    for target in ["sm_50", "sm_75", "sm_90", "sm_120"] {
        node.ok(&format!(
            "{folder}/bin/ptxas -arch {target} \
             -o kernels.cubin {PTX}"
        ));
    }

    build_stand_in(&mut node, &format!("-DWITH_HEADER -I{folder}/include"));
    assert_eq!(test(&node, "devagent test gpu0-1").with("passed").len(), 10);
}
