//! A device goes to a new owner only once the old holder has gone, under real Slurm and a real
//! kubelet.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_plugin::machine;
use crate::slurm::{start, state};

const GPU: &str = "nvidia.com/gpu";
const NEURON: &str = "aws.amazon.com/neuron";

fn give(node: &Node, owners: &[(&str, &str)]) {
    let rules = owners
        .iter()
        .map(|(devices, owner)| format!("[[devices]]\nmatch = '{devices}'\nowner = '{owner}'\n"));
    node.configure(&format!("{FAST}{}", rules.format("")));
}

/// A device's owner by the config that the agent has read, even if the change has not yet taken
/// effect.
fn configured_owner(node: &Node, name: &str) -> Value {
    let device = node.device(name);
    match &device["next_owner"] {
        Value::Null => device["owner"].clone(),
        next_owner => next_owner.clone(),
    }
}

#[test]
fn any_gres_conf_makes_slurm_the_owner() {
    for folder in [
        "etc/slurm",
        "run/slurm/conf",
        "var/spool/slurmd/conf-cache",
        "usr/local/etc",
    ] {
        let node = Node::new("h100");
        node.ok(&format!(
            "devagent export gres >gres.conf; mkdir -p root/{folder}; mv gres.conf root/{folder}"
        ));
        node.fails("devagent alloc gpu", 3, &["is slurm"]);
    }
}

#[test]
fn doctor_fails_for_an_accelerator_of_gres_conf_that_has_another_owner() {
    let node = Node::new("h100");
    node.ok("mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf");
    node.ok("echo Name=nic File=/dev/infiniband/uverbs0 >>root/etc/slurm/gres.conf");
    give(&node, &[("rdma", "local")]);
    assert!(
        !node
            .run("devagent doctor")
            .stdout
            .contains("give it back to Slurm")
    );
    give(&node, &[("gpu7", "local")]);
    assert_has(
        &node.fails("devagent doctor", 1, &[]).stdout,
        &["gpu7", "give it back to Slurm"],
    );
}

#[test]
fn a_config_that_goes_away_gives_no_device_away() {
    let mut node = Node::new("h100");
    give(&node, &[("gpu", "none")]);
    node.ok("mv config.toml site.toml; ln -s site.toml config.toml");
    let agent = node.serve();
    node.ok("rm site.toml");
    agent.wait_to_say("config.toml");
    assert_eq!(
        node.http().get("/v1/devices")["devices"][0]["owner"],
        "none"
    );
}

#[test]
#[ignore = "needs a rig"]
fn a_slurm_job_keeps_its_gpus_from_a_new_owner_while_the_controller_is_silent() {
    let mut node = Node::new("h100");
    node.use_socket();
    let Some(rig) = start(&node, true) else {
        return;
    };
    let agent = rig.serve("");
    let job = rig.ok("sbatch --parsable --gres=gpu:2 --wrap 'sleep 600'");
    wait_for(job.as_str(), || {
        node.device("gpu1")["holders"][0]["id"].clone()
    });

    rig.ok("kill -STOP $(</run/rig/slurmctld.pid)");
    give(&node, &[("gpu", "local")]);
    wait_for("local", || configured_owner(&node, "gpu7"));
    rig.fails("devagent alloc gpu", 4, &[]);
    drop(agent);
    let _agent = rig.serve("");
    rig.fails("devagent alloc gpu", 4, &[]);

    rig.ok("kill -CONT $(</run/rig/slurmctld.pid)");
    let lease = rig.json("devagent alloc --json --wait gpu:6");
    assert_eq!(names(&lease), "gpu2 gpu3 gpu4 gpu5 gpu6 gpu7");
    assert_has(
        &state(&rig),
        &["drng devagent: gpu0-7 in gres.conf, but the owner is local"],
    );
    rig.fails("devagent alloc gpu0", 4, &[&format!("held by job {job}")]);
    rig.ok(&format!("scancel {job}; devagent run --wait gpu0 -- true"));

    // And back.
    give(&node, &[]);
    wait_for(
        "drain devagent: gpu2-7 still in use under the last owner, local",
        || state(&rig),
    );
    rig.ok(&format!(
        "devagent release {}; srun --gres=gpu:8 true",
        lease["lease"]
    ));
}

#[test]
#[ignore = "needs a rig"]
fn a_job_on_a_node_that_was_resumed_by_hand_is_told_of_the_other_holder() {
    let mut node = Node::new("h100");
    node.use_socket();
    let Some(rig) = start(&node, false) else {
        return;
    };
    let _agent = rig.serve("");
    give(&node, &[("gpu0", "local")]);
    wait_for("local", || configured_owner(&node, "gpu0"));
    rig.ok("devagent alloc --wait gpu0");

    rig.ok("touch job.out; sbatch -o job.out --gres=gpu:8 --wrap true");
    // The node may be drained again before the job starts.
    wait_for(true, || {
        let output = rig.ok("scontrol update nodename=n1 state=resume || true; cat job.out");
        output.contains("this job shares gpu0 with a holder outside Slurm")
    });
}

#[test]
#[ignore = "needs a rig"]
fn the_health_check_resumes_nothing_without_the_agent_or_before_a_reboot() {
    let mut node = Node::new("h100");
    node.use_socket();
    let edit = "echo RebootProgram=/bin/true >>node.conf";
    let Some(rig) = crate::slurm::start_with(&node, false, edit) else {
        return;
    };
    let check = "SLURMD_NODENAME=n1 devagent slurm health-check";
    let agent = rig.serve("");
    rig.ok("sbatch --wrap 'sleep 600'");
    wait_for("RUNNING", || rig.ok("squeue -h -o %T"));
    rig.ok("devagent cordon gpu3");
    wait_for(true, || state(&rig).starts_with("drng devagent: gpu3"));

    rig.ok("kill $(<agent.pid)");
    agent.wait();
    rig.run(check);
    assert_has(
        &rig.ok(&format!("env -u DEVAGENT_SOCKET {check}")),
        &["no agent is running"],
    );
    assert_has(&state(&rig), &["drng devagent: gpu3"]);

    let _agent = rig.serve("");
    rig.ok("scontrol reboot ASAP n1; devagent uncordon gpu3");
    assert_has(&rig.ok(check), &["until it has rebooted"]);
    assert_has(
        &rig.ok("scontrol show node n1"),
        &["DRAIN", "REBOOT_REQUESTED"],
    );
}

/// Starts a pod of a Deployment, again and again if the kubelet refuses it.
fn submit_rival(rig: &Rig<'_>, limits: Value) {
    let labels = json!({"app": "rival"});
    let container =
        json!({"name": "main", "image": "localhost/busybox:rig", "resources": {"limits": limits}});
    let pod =
        json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]});
    let spec = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    rig.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "rival"},
        "spec": spec,
    }));
}

/// The pods that are running, each with its container's id, which a restart would change.
fn running_pods(rig: &Rig<'_>) -> String {
    let columns = "custom-columns=:.metadata.name,:.status.containerStatuses[0].containerID";
    rig.ok(&format!(
        "kubectl get pods --field-selector status.phase=Running --no-headers -o {columns}"
    ))
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_keeps_its_devices_when_the_kubelet_restarts_and_the_agent_changes_its_mode() {
    let node = machine("trn1.32xlarge", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(NEURON, 16);
    rig.start_pod("all", json!({NEURON: 16}));
    let before = running_pods(&rig);

    node.configure(&format!("{FAST}[kubernetes]\nneuron_cores = true\n"));
    rig.wait_for_allocatable("aws.amazon.com/neuroncore", 0);
    submit_rival(&rig, json!({"aws.amazon.com/neuroncore": 1}));
    for restart in 1..=3 {
        rig.restart_kubelet();
        wait_for(true, || {
            agent
                .stderr()
                .matches("registered aws.amazon.com/neuroncore with")
                .count()
                > restart
        });
        assert_eq!(node.device("neuron0")["holders"][0]["id"], "default/all");
    }
    assert_eq!(running_pods(&rig), before);

    rig.ok("kubectl delete deployment rival");
    drop(agent);
    node.configure(FAST);
    let agent = rig.serve("");
    node.fails("devagent alloc neuron", 4, &["pod default/all"]);

    // With no record of the pod, the kubelet is asked.
    rig.ok("kill $(<agent.pid)");
    agent.wait();
    node.ok("rm state/holders.json agent.sock");
    rig.fails("devagent alloc neuron", 1, &["list of pods is missing"]);
    let _agent = rig.serve("");
    node.fails("devagent alloc neuron", 4, &[]);
    rig.ok("kubectl delete pod all; devagent run --wait neuron:16 -- true");
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_that_asks_for_a_group_waits_for_one_and_outlives_the_kubelet() {
    const GROUP: &str = "devagent.io/neuron-group-4";
    let node = machine("trn1.32xlarge", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve("--kubernetes plugin");
    node.ok("for index in 4 8 12; do devagent cordon neuron$index; done");
    rig.wait_for_allocatable(GROUP, 1);
    rig.wait_for_allocatable(NEURON, 13);
    crate::kubernetes_plugin::assert_aligned_four(
        &rig.start_pod("first", json!({NEURON: 4, GROUP: 1})),
    );
    let before = running_pods(&rig);

    // Nine devices are free, and no four of them are a group.
    rig.submit("second", json!({NEURON: 4, GROUP: 1}));
    wait_for(true, || {
        rig.ok("kubectl get pod second -o json")
            .contains(&format!("Insufficient {GROUP}"))
    });
    rig.restart_kubelet();
    wait_for(2, || {
        agent
            .stderr()
            .matches(&format!("registered {GROUP} with"))
            .count()
    });
    assert_eq!(running_pods(&rig), before);

    node.ok("devagent uncordon neuron8");
    assert_eq!(
        rig.nodes_in("second"),
        [
            "/dev/neuron8",
            "/dev/neuron9",
            "/dev/neuron10",
            "/dev/neuron11"
        ]
    );
    assert_has(
        &running_pods(&rig).split_whitespace().join(" "),
        &[&before.split_whitespace().join(" ")],
    );
}

/// The machine is the tree that `DEVAGENT_TEST_TREE` names, if any. It needs six NVIDIA GPUs.
#[test]
#[ignore = "needs a rig"]
fn a_job_a_pod_and_a_run_keep_their_gpus_through_changes_of_owner_and_restarts() {
    const PAIRS: [&str; 3] = ["gpu0-1", "gpu2-3", "gpu4-5"];
    const OWNERS: [&str; 3] = ["slurm", "kubernetes", "local"];
    let node = machine("h100", "");
    if let Ok(tree) = std::env::var("DEVAGENT_TEST_TREE") {
        node.ok(&format!("rm -r root; cp -a {tree} root"));
    }
    let give_pairs = |owners: [&str; 3]| {
        give(
            &node,
            &[
                ("gpu", "none"),
                (PAIRS[0], owners[0]),
                (PAIRS[1], owners[1]),
                (PAIRS[2], owners[2]),
            ],
        );
    };
    give_pairs(["slurm"; 3]);
    node.ok("unset DEVAGENT_SOCKET; mkdir -p root/etc/slurm; \
                 devagent export gres -o root/etc/slurm/gres.conf
             devagent export slurm-node --node-name rig >node.conf; \
                 echo PrologFlags=contain >>node.conf");
    if !can_run("slurm") {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    assert_has(
        &rig.add_slurm("root/etc/slurm/gres.conf", "node.conf"),
        &["rig idle"],
    );
    let mut agent = rig.serve("--kubernetes plugin");

    let job = rig.ok("sbatch --parsable --gres=gpu:2 --wrap 'sleep 3600'");
    wait_for(job.as_str(), || {
        node.device("gpu1")["holders"][0]["id"].clone()
    });
    give_pairs(OWNERS);
    rig.wait_for_allocatable(GPU, 2);
    rig.start_pod("holder", json!({GPU: 2}));
    let pods = running_pods(&rig);
    let mut run = rig.spawn(
        "exec devagent run --wait gpu:2 -- sh -c 'echo $$ >run.pid; echo started; exec sleep 3600'",
    );
    run.wait_to_say("started");
    let holders = || {
        let of = |device: &Value| column(&device["holders"], "type").join("+");
        node.devices()
            .iter()
            .filter(|device| device["kind"] == "gpu")
            .take(6)
            .map(of)
            .join(" ")
    };
    wait_for("job job pod pod lease lease", holders);

    // Every GPU is held, so a rival that starts is a second holder. Each leaves a mark of its own.
    rig.ok("sbatch --gres=gpu:1 --wrap 'touch rival-job'");
    submit_rival(&rig, json!({GPU: 1}));
    let rival_run =
        rig.spawn("until devagent run gpu -- touch rival-run 2>/dev/null; do sleep 0.1; done");
    for round in 1..=20 {
        let owners = match round % 4 {
            3 => [OWNERS[round / 4 % 3]; 3],
            shift => [0, 1, 2].map(|pair| OWNERS[(pair + shift) % 3]),
        };
        // The change meets an agent that runs, or one that starts. So does the kubelet.
        if round % 3 != 0 {
            give_pairs(owners);
            wait_for(owners[2], || configured_owner(&node, "gpu5"));
        }
        if round % 2 == 0 {
            rig.restart_kubelet();
        }
        rig.ok(&format!(
            "kill -{} $(<agent.pid)",
            if round % 5 < 3 { "KILL" } else { "TERM" }
        ));
        agent.wait();
        give_pairs(owners);
        if round % 2 == 1 {
            rig.restart_kubelet();
        }
        agent = rig.serve("--kubernetes plugin");
        assert_eq!(holders(), "job job pod pod lease lease", "round {round}");
        if owners.contains(&"kubernetes") {
            agent.wait_to_say(&format!("registered {GPU} with"));
        }
        rig.wait_for_allocatable(GPU, if owners[1] == "kubernetes" { 2 } else { 0 });
        assert_eq!(running_pods(&rig), pods, "round {round}");
        assert_eq!(
            node.ok("find . -maxdepth 1 -name 'rival-*'"),
            "",
            "round {round}"
        );
    }
    assert!(run.is_running());
    assert_eq!(rig.ok(&format!("squeue -h -j {job} -o %T")), "RUNNING");

    // Each rival starts once a holder of another owner has gone.
    give_pairs(["kubernetes", "local", "slurm"]);
    rig.ok("kubectl delete pod holder");
    rival_run.wait().ok();
    assert_eq!(running_pods(&rig), "");
    rig.ok(&format!("scancel {job}"));
    wait_for(true, || running_pods(&rig).contains("rival"));
    rig.ok("kubectl delete deployment rival; kill $(<run.pid)");
    give_pairs(["slurm"; 3]);
    wait_for(true, || node.path("rival-job").exists());
}
