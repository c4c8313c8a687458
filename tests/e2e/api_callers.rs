//! The limits that the agent finds for a caller of the API.

use devagent_tests::*;

use crate::slurm;

/// A line that sends a request with curl, and prints the answer.
fn curl(node: &Node, name: &str, body: &Value) -> String {
    node.write(name, body.to_string());
    format!("curl -s --unix-socket agent.sock http://agent/v1/leases -d @{name}")
}

/// The answer to a dry run from a process that `prefix` has started.
fn ask(node: &Node, prefix: &str, mut body: Value) -> Value {
    body["dry_run"] = json!(true);
    node.json(&format!("{prefix} {}", curl(node, "body", &body)))
}

#[test]
fn a_plain_request_gets_what_alloc_would() {
    if !has_program("curl") {
        return;
    }
    for (demo, prefix, term) in [
        ("h100", "CUDA_VISIBLE_DEVICES=6,7", "gpu:2"),
        ("h100", "CUDA_VISIBLE_DEVICES=5", "rdma:1"),
        ("h100", "NCCL_IB_HCA=^mlx5_0", "rdma:all"),
        ("h100", "devagent run gpu3-4 --", "gpu:all"),
        ("trn1.32xlarge", "NEURON_RT_VISIBLE_CORES=5-9", "neuroncore"),
        ("trn1.32xlarge", "NEURON_VISIBLE_DEVICES=4-7", "neuroncore"),
    ] {
        let mut node = Node::demo(demo);
        let _agent = node.serve();
        let grant = ask(&node, prefix, json!({"request": [term]}));
        let expected = node.json(&format!("{prefix} devagent alloc --dry-run --json {term}"));
        assert_eq!(grant["env"], expected["env"], "{prefix}: {grant}");
        assert_eq!(names(&grant), names(&expected), "{prefix}");
    }
}

#[test]
fn a_request_may_say_its_limits_and_a_refusal_names_them() {
    if !has_program("curl") {
        return;
    }
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let started_with = "CUDA_VISIBLE_DEVICES=6,7";
    let ids = column(&json!(node.devices()), "id");
    let changed = json!({"CUDA_VISIBLE_DEVICES": "1,2"});

    for (body, expected) in [
        (json!({"variables": changed}), "gpu1 gpu2"),
        (json!({"within": ids[..2]}), "gpu0 gpu1"),
        (json!({"within": ids[..2], "variables": changed}), "gpu1"),
    ] {
        let mut body = body;
        body["request"] = json!(["gpu:all"]);
        assert_eq!(names(&ask(&node, started_with, body)), expected);
    }

    let refusal = ask(&node, started_with, json!({"request": ["gpu:3"]}));
    assert_eq!(refusal["code"], "never");
    assert_has(
        refusal["message"].as_str().unwrap(),
        &["gpu0-5: hidden by CUDA_VISIBLE_DEVICES=6,7"],
    );
}

#[test]
fn a_caller_that_the_agent_cannot_see_is_told_what_to_send() {
    if !is_root() || !has_program("curl") {
        return;
    }
    let mut node = Node::demo("h100");
    node.use_socket();
    let agent =
        node.spawn("exec unshare --pid --kill-child --mount-proc devagent serve --state-dir state");
    agent.wait_to_say(" serving ");

    let refusal = ask(&node, "", json!({"request": ["gpu"]}));
    assert_eq!(refusal["code"], "usage");
    assert_has(&refusal.to_string(), &["`variables`", "`within`"]);

    let body = json!({"request": ["gpu"], "variables": {"CUDA_VISIBLE_DEVICES": "4"}});
    assert_eq!(names(&ask(&node, "", body)), "gpu4");
    node.alloc("gpu");
}

#[test]
#[ignore = "needs a rig"]
fn a_caller_keeps_to_its_device_cgroup() {
    let mut node = Node::new("h100");
    node.use_socket();
    let Some(rig) = slurm::start(&node, true) else {
        return;
    };
    node.configure("[[devices]]\nmatch = 'gpu'\nowner = 'local'\n");
    rig.ok("mv root/etc/slurm/gres.conf moved.conf; : >/etc/slurm/gres.conf");
    let _agent = rig.serve("");

    let request = curl(
        &node,
        "body",
        &json!({"request": ["gpu:all"], "dry_run": true}),
    );
    let number = |name: &str| format!("$(stat -c '%Hr:%Lr' {})", node.device(name)["nodes"][0]);
    let denying = format!("echo c {} rwm >devices.deny", number("gpu0"));
    let allowing = format!(
        "echo a >devices.deny; echo c '1:*' rwm >devices.allow; echo c {} rw >devices.allow",
        number("gpu5")
    );
    for (name, rules, expected) in [("a", denying, "gpu1"), ("b", allowing, "gpu5")] {
        let grant = rig.json(&format!(
            "(cd /sys/fs/cgroup/devices; mkdir {name}; cd {name}; {rules}; echo $$ >tasks); \
             CUDA_VISIBLE_DEVICES=0 {request}"
        ));
        assert_eq!(names(&grant), expected, "{grant}");
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_caller_in_a_slurm_job_gets_that_jobs_devices() {
    // The service may not write to the cgroups, and so cannot try the files in a job's.
    let read_only =
        "unshare -m sh -c 'mount -o remount,bind,ro /sys/fs/cgroup/devices; exec \"$@\"' -";
    for (constrain, prefix) in [(true, ""), (true, read_only), (false, "")] {
        let mut node = Node::new("h100");
        node.use_socket();
        let Some(rig) = slurm::start(&node, constrain) else {
            return;
        };
        node.configure("[slurm]\ngres_conf = '/etc/slurm/gres.conf'\n");
        let agent = rig.spawn(&format!("exec {prefix} devagent serve --state-dir state"));
        agent.wait_to_say(" serving ");
        let other = rig.spawn("srun -c2 --gres=gpu:3 sh -c 'echo started; exec sleep 600'");
        other.wait_to_say("started");

        let request = curl(
            &node,
            "body",
            &json!({"request": ["gpu:all"], "dry_run": true}),
        );
        node.write(
            "task",
            format!(
                "#!/bin/sh -e\n$1 {request} >api.$SLURM_PROCID\n\
                 $1 $BINARY alloc --json --dry-run gpu:all >cli.$SLURM_PROCID\n"
            ),
        );
        for (line, tasks, count) in [
            ("--gres=gpu:2 ./task", 1, 2),
            ("-n2 --gpus-per-task=1 ./task", 2, 1),
            (
                "--gres=gpu:2 ./task 'env -u SLURM_JOB_ID -u SLURM_STEP_GPUS'",
                1,
                2,
            ),
        ] {
            rig.ok(&format!("srun -c2 {line}"));
            for task in 0..tasks {
                let api = node.json(&format!("cat api.{task}"));
                if prefix == read_only && tasks > 1 {
                    assert_has(&api.to_string(), &["only the task's cgroup", "`within`"]);
                    continue;
                }
                let cli = node.json(&format!("cat cli.{task}"));
                assert_eq!(api["env"], cli["env"], "{constrain} {prefix} {line}: {api}");
                assert_eq!(column(&api["devices"], "id").len(), count);
            }
        }
        assert_eq!(rig.json(&format!("srun -c2 {request}"))["code"], "never");
        assert_eq!(rig.json(&request)["code"], "never");
    }
}
