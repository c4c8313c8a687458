//! The reports of Slurm's jobs and of pods, against the real schedulers.

use devagent_tests::*;

use crate::jobs::{gpu_node, number};
use crate::slurm::start_with;

/// The report, or `null` while there is none.
fn report(node: &Node, id: &str) -> Value {
    let output = node.run(&format!("devagent job --json '{id}'"));
    serde_json::from_str(&output.stdout).unwrap_or_default()
}

fn holders(node: &Node) -> Vec<String> {
    let devices = node.json("devagent top --json gpu")["devices"].clone();
    let mut ids = Vec::new();
    for device in devices.as_array().unwrap() {
        ids.extend(column(&device["holders"], "id"));
    }
    ids.sort();
    ids
}

#[test]
#[ignore = "needs a rig"]
fn slurms_jobs_go_by_the_ids_that_squeue_shows() {
    let mut node = gpu_node();
    node.use_socket();
    node.admit_nobody();
    node.ok("mkdir -m 1777 out");
    let Some(rig) = start_with(&node, true, "true") else {
        return;
    };
    let _agent = rig.serve("");
    let submit = |options: &str| rig.ok(&format!("nobody sbatch --parsable -o out/%j {options}"));
    let squeue = || rig.ok("squeue --noheader --array --format %i | LC_ALL=C sort | xargs");
    let cancel = || {
        rig.ok("scancel --user nobody");
        wait_for("", squeue);
        wait_for(0, || holders(&node).len());
    };

    let array = submit("--gres=gpu:1 --array=1-2 --account=lab --wrap 'sleep 600'");
    wait_for(format!("{array}_1 {array}_2"), || holders(&node).join(" "));
    assert_eq!(report(&node, &format!("{array}_1"))["account"], "lab");
    cancel();
    assert_eq!(
        column(&report(&node, &array)["devices"], "job"),
        [1, 2].map(|task| format!("{array}_{task}"))
    );
    for (id, count) in [(format!("{array}_1"), 2), (array.clone(), 4)] {
        let events = node.json(&format!("devagent history --json --job {id}"))["events"].clone();
        assert_eq!(events.as_array().unwrap().len(), count, "{events}");
    }

    // A job that a task submits inherits the task's variables.
    let heir = rig.ok(&format!(
        "SLURM_ARRAY_JOB_ID={array} SLURM_ARRAY_TASK_ID=1 \
         nobody sbatch --parsable -o out/%j --gres=gpu:1 --wrap 'sleep 600'"
    ));
    wait_for(heir.as_str(), || holders(&node).join(" "));
    cancel();
}

#[test]
#[ignore = "needs a rig"]
fn each_component_of_a_heterogeneous_job_has_its_own_id() {
    let mut node = gpu_node();
    node.use_socket();
    // Slurm gives each component a node of its own. The one agent sees the steps of both.
    let second_node = "sed -n 's/^NodeName=n1\\(.*\\)/NodeName=n2\\1 NodeHostname=n1 Port=6819/p' \
                       node.conf >n2.conf; cat n2.conf >>node.conf; sed -i /^HealthCheck/d node.conf";
    let Some(rig) = start_with(&node, false, second_node) else {
        return;
    };
    let _agent = rig.serve("");
    let slurmd = rig.spawn(
        "mkdir -p /var/lib/slurmd/n2; \
         HWLOC_SYNTHETIC='pack:2 [numa] core:16 pu:2(indexes=2*32:1*2)' exec slurmd -D -N n2",
    );
    slurmd.wait_to_say("started on");

    node.write(
        "het",
        "#!/bin/sh\n#SBATCH -w n1 --gres=gpu:1\n#SBATCH hetjob\n#SBATCH -w n2 --gres=gpu:1\n\
         srun --het-group=1 sleep 600\n",
    );
    let het = rig.ok("sbatch --parsable -o /dev/null het");
    let ids = [0, 1].map(|offset| format!("{het}+{offset}"));
    wait_for_text("RUNNING", || {
        rig.ok("squeue --format '%i %T %R'; sinfo -N --format '%N %t %E'")
    });
    wait_for(ids.clone(), || holders(&node));
    assert_eq!(column(&report(&node, &het)["devices"], "job"), ids);
    assert_eq!(report(&node, &ids[1])["job"], ids[1]);
    rig.ok(&format!("scancel {het}"));
}

#[test]
#[ignore = "needs a rig"]
fn a_slurm_job_has_its_report_in_its_output_and_each_of_its_runs() {
    let mut node = gpu_node();
    node.use_socket();
    node.admit_nobody();
    node.ok("mkdir -m 1777 out");
    let Some(rig) = start_with(&node, true, "true") else {
        return;
    };
    let _agent = rig.serve("");

    let job = rig.ok(
        "nobody sbatch --parsable --requeue --open-mode=append -o out/%j --gres=gpu:4 \
         --wrap 'devagent run gpu:1 -- sleep 6; devagent job; sleep 600'",
    );
    wait_for_text("never used", || node.read(&format!("out/{job}")));
    println!("{}", node.read(&format!("out/{job}")));

    let (status, closed) = node
        .http()
        .call("POST", &format!("/v1/jobs/{job}/close"), "");
    assert_eq!(
        (status, closed["parts"].as_array().unwrap().len()),
        (200, 1),
        "{closed}"
    );
    let first = report(&node, &job);
    assert_eq!(
        json!([first["running"], first["user"]]),
        json!([false, "nobody"])
    );
    assert_eq!(first["devices"][0]["mean_busy"], 0.9);
    for device in first["devices"].as_array().unwrap() {
        assert!(
            (number(&device["held_seconds"]) - number(&first["seconds"])).abs() < 0.01,
            "{first}"
        );
    }

    rig.ok(&format!("scontrol requeue {job}"));
    wait_for("PENDING", || rig.ok("squeue --noheader --format %T"));
    rig.ok(&format!("scontrol update job {job} StartTime=now"));
    wait_for("0 0 0 0 1 1 1 1", || {
        column(&report(&node, &job)["devices"], "run").join(" ")
    });
    rig.ok(&format!("scancel {job}"));
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_gets_one_event_and_only_if_there_is_a_remark() {
    let mut node = gpu_node();
    node.use_socket();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("nvidia.com/gpu", 4);

    for (pod, load) in [("busy", 90), ("wasteful", 0)] {
        node.ok(&format!(
            "cd nvml; echo {load} | tee busy1 busy2 busy3; echo 90 >busy0"
        ));
        let container = json!({
            "name": "main", "image": "localhost/busybox:rig", "command": ["sleep", "8"],
            "resources": {"limits": {"nvidia.com/gpu": 4}},
        });
        let spec =
            json!({"hostNetwork": true, "restartPolicy": "Never", "containers": [container]});
        rig.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod}, "spec": spec}),
        );
        wait_for(false, || {
            report(&node, &format!("default/{pod}"))["running"].clone()
        });
    }

    let events = || {
        rig.json("kubectl get events --field-selector reason=DeviceUse -o json")["items"].clone()
    };
    wait_for("gpu1-3 were never used.", || {
        column(&events(), "message").join("|")
    });
    assert_eq!(events()[0]["involvedObject"]["name"], "wasteful");
    assert_eq!(report(&node, "default/busy")["account"], "default");
}
