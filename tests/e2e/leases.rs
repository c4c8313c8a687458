//! The ledger. Most tests run twice: with an agent, and without.

use devagent_tests::*;
use itertools::Itertools;
use rustix::process::Signal;

pub fn with_and_without_agent(demo: &str, test: impl Fn(&Node)) {
    test(&Node::demo(demo));
    let mut node = Node::demo(demo);
    let _agent = node.serve();
    test(&node);
}

pub fn waiting(node: &Node) -> usize {
    node.json("devagent leases --json")["waiting"]
        .as_array()
        .unwrap()
        .len()
}

#[test]
fn a_lease_excludes_others_until_it_is_released() {
    with_and_without_agent("h100", |node| {
        let lease = node.alloc("gpu:6");
        assert_eq!(node.device("gpu0")["holders"][0]["id"], lease);
        node.fails(
            "devagent alloc gpu:3",
            4,
            &["2 of 8 GPUs free", "gpu0-5 held by"],
        );
        node.fails("devagent alloc gpu:9", 3, &["only 8 GPUs"]);
        assert_eq!(
            node.json("devagent alloc --json --dry-run gpu:2")["lease"],
            Value::Null
        );
        assert_has(&node.ok("devagent leases"), &[&lease, "gpu0-5 exclusive"]);
        node.ok(&format!("devagent release {lease}"));
        node.fails(&format!("devagent release {lease}"), 1, &["no lease"]);
        node.alloc("gpu:all");
    });
}

#[test]
fn a_lease_ends_with_its_time_or_its_process() {
    with_and_without_agent("h100", |node| {
        node.alloc("gpu0 --ttl 50ms");
        wait_for(0, || node.leases().len());
        let process = node.spawn("exec sleep 600");
        node.alloc(&format!("gpu0 --pid {}", process.pid()));
        let holder = node.hold("", "gpu1");
        assert_eq!(
            column(&json!(node.leases()), "pid"),
            [process.pid().to_string(), holder.pid().to_string()]
        );
        // Neither is reaped, so both stay as zombies.
        process.signal(Signal::KILL);
        holder.signal(Signal::KILL);
        wait_for(0, || node.leases().len());
        node.fails(
            &format!("devagent alloc gpu --pid {}", process.pid()),
            2,
            &["no process"],
        );
    });
}

#[test]
fn a_reused_process_id_keeps_no_lease() {
    let node = Node::demo("h100");
    let _holder = node.hold("", "gpu:all");
    node.ok(r#"sed -i -E 's/"start":[0-9]+/"start":1/' local/*/*/ledger.* local/*.held"#);
    node.alloc("gpu:all");
}

#[test]
fn run_becomes_the_command() {
    with_and_without_agent("h100", |node| {
        assert_eq!(
            node.ok(
                "echo $$ >pid; exec devagent run gpu -- sh -c 'echo $$; echo passed >&7' 7>seven"
            ),
            node.read("pid").trim()
        );
        assert_eq!(node.read("seven"), "passed\n");
        assert_eq!(
            node.ok("devagent run gpu -- grep SigIgn /proc/self/status"),
            node.ok("grep SigIgn /proc/self/status")
        );
        node.fails("devagent run gpu -- sh -c 'exit 3'", 3, &[]);
        node.fails("devagent run gpu:9 -- true", 125, &["only 8"]);
        node.fails(
            "devagent run --shared=0 gpu -- true",
            125,
            &["--shared", "1 or more"],
        );
        node.fails(
            "devagent run gpu -- /etc/passwd",
            126,
            &["Permission denied"],
        );
        node.fails("devagent run gpu -- ./none", 127, &["./none"]);
        assert_eq!(node.leases().len(), 0);
    });
}

#[test]
fn sharing_spreads_holders_and_keeps_to_every_cap() {
    with_and_without_agent("h100", |node| {
        let loads = || {
            node.devices()
                .iter()
                .take(8)
                .map(|device| device["holders"].as_array().unwrap().len())
                .collect_vec()
        };
        node.alloc("gpu7");
        node.ok("for i in $(seq 14); do devagent alloc --shared=2 gpu; done");
        assert_eq!(loads(), [2, 2, 2, 2, 2, 2, 2, 1]);
        node.fails("devagent alloc --shared=5 gpu", 4, &["held by"]);
        node.fails("devagent alloc gpu0", 4, &["held by"]);
    });
    let node = Node::demo("h100");
    node.configure("[[devices]]\nmatch = 'gpu'\nslots = 3\n");
    node.fails(
        "for i in 1 2 3; do devagent alloc --shared=9 gpu0; done; \
         echo three; devagent alloc --shared gpu0",
        4,
        &[],
    );
    assert_eq!(node.leases().len(), 3);
}

#[test]
fn equally_loaded_devices_take_turns_while_any_is_shared() {
    with_and_without_agent("h100", |node| {
        let alloc = |request: &str| {
            node.json(&format!(
                "CUDA_VISIBLE_DEVICES=0,1,2,3 devagent alloc --json {request}"
            ))
        };
        let briefly = |request: &str| {
            let grant = alloc(request);
            node.ok(&format!(
                "devagent release {}",
                grant["lease"].as_str().unwrap()
            ));
            names(&grant)
        };
        let reason = || alloc("--dry-run --shared gpu")["reason"].clone();
        let sharer = node.alloc("--shared gpu7");
        assert_eq!(reason(), "the first that keeps most free groups whole");
        assert_eq!(
            ["--shared gpu"; 5].map(briefly),
            ["gpu0", "gpu1", "gpu2", "gpu3", "gpu0"]
        );
        assert_eq!(
            ["--shared gpu:2"; 2].map(briefly),
            ["gpu1 gpu2", "gpu0 gpu3"]
        );
        assert_eq!(reason(), "the next in turn");
        assert_eq!(briefly("gpu"), "gpu0");
        node.ok(&format!("devagent release {sharer}"));
        assert_eq!(["--shared gpu"; 2].map(briefly), ["gpu0", "gpu0"]);
    });
}

#[test]
fn a_large_request_is_not_starved() {
    with_and_without_agent("h100", |node| {
        let first = node.alloc("gpu:1");
        let large = node.spawn("devagent alloc --json --wait gpu:8");
        large.wait_to_say("waiting for gpu:8: 7 of 8 GPUs free, 8 needed; gpu0 held by");
        wait_for(1, || waiting(node));
        node.fails("devagent alloc gpu:1", 4, &["earlier request"]);
        node.fails("devagent alloc --wait=100ms gpu:1", 4, &["waiting for"]);
        let (small, gone) = (
            node.spawn("devagent alloc --wait gpu:1"),
            node.spawn("exec devagent alloc --wait gpu:2"),
        );
        wait_for(3, || waiting(node));
        gone.signal(Signal::KILL);
        wait_for(2, || waiting(node));
        // What nobody waits for is not held up.
        node.alloc("rdma:1");
        node.ok(&format!("devagent release {first}"));
        let grant: Value = serde_json::from_str(&large.wait().ok()).unwrap();
        node.ok(&format!(
            "devagent release {}",
            grant["lease"].as_str().unwrap()
        ));
        small.wait().ok();
    });
}

#[test]
fn children_divide_their_parents_devices_and_outlive_it() {
    with_and_without_agent("h100", |node| {
        let parent = node.alloc("gpu4 gpu5");
        let inside = format!("DEVAGENT_LEASE={parent}");
        let (_one, _two) = (node.hold(&inside, "gpu"), node.hold(&inside, "gpu"));
        node.fails(&format!("{inside} devagent alloc gpu"), 4, &["0 of 2"]);
        node.fails(
            &format!("{inside} devagent alloc gpu:3"),
            3,
            &["inside lease"],
        );
        assert_eq!(
            node.ok(&format!(
                "{inside} devagent export docker | grep -c 'nvidia[0-9]'"
            )),
            "2"
        );
        node.ok(&format!("devagent release {parent}"));
        node.fails("devagent alloc gpu4", 4, &[]);
        node.ok("DEVAGENT_LEASE=elsewhere devagent run gpu0 -- true");
    });
}

#[test]
fn a_debugger_joins_a_lease_on_a_full_node() {
    with_and_without_agent("h100", |node| {
        let grant = node.json("devagent alloc --json --shared=1 gpu:all");
        let seen = node.ok(&format!(
            "devagent run --join {} -- printenv CUDA_VISIBLE_DEVICES",
            grant["lease"].as_str().unwrap()
        ));
        assert_eq!(seen, grant["env"]["CUDA_VISIBLE_DEVICES"]);
        node.fails("devagent run --join none -- true", 125, &["no lease"]);
    });
}

#[test]
fn racing_ranks_never_share_a_core() {
    with_and_without_agent("trn3", |node| {
        let ranks = node.spawn(
            "for i in $(seq 64); do devagent run neuroncore:1 -- \
             sh -c 'echo $NEURON_RT_VISIBLE_CORES; exec sleep 600' & done; wait",
        );
        wait_for(64, || ranks.stdout().lines().count());
        assert_eq!(ranks.stdout().lines().unique().count(), 64);
        node.fails("devagent alloc neuroncore:1", 4, &[]);
    });
}

#[test]
fn an_unbound_lease_in_a_job_excludes_only_that_job() {
    with_and_without_agent("h100", |node| {
        node.ok("PBS_JOBID=1 devagent alloc gpu:all");
        node.fails("PBS_JOBID=1 devagent alloc gpu", 4, &[]);
        let _other_job = node.hold("PBS_JOBID=2", "gpu:all");
        node.fails("PBS_JOBID=3 devagent alloc gpu", 4, &[]);
    });
}

#[test]
fn without_an_agent_any_user_has_a_private_ledger() {
    if !is_root() {
        return;
    }
    let node = Node::demo("h100");
    node.admit_nobody();
    node.ok("nobody devagent ls; nobody devagent alloc --dry-run gpu; test -z \"$(ls local)\"");
    node.ok("nobody devagent alloc gpu:all");
    node.fails("nobody devagent alloc gpu", 4, &[]);
    assert_eq!(node.ok("stat -c '%a %u' local/devagent-65534"), "700 65534");
    node.fails(
        "mv local/devagent-65534 local/devagent-0; devagent alloc gpu",
        1,
        &["belongs to uid 65534"],
    );
}

#[test]
fn leases_survive_a_killed_agent_but_not_a_reboot() {
    let mut node = Node::new("h100");
    let agent = node.serve();
    let (lease, _holder) = (node.alloc("gpu:4"), node.hold("", "gpu:4"));
    let waiter = node.spawn("devagent alloc --wait gpu:2");
    wait_for(1, || waiting(&node));
    drop(agent);
    let agent = node.serve();
    assert_eq!(node.leases().len(), 2);
    node.ok(&format!("devagent release {lease}"));
    waiter.wait().ok();

    drop(agent);
    node.fails("devagent alloc gpu", 1, &["does not answer"]);
    assert_has(&node.run("devagent ls").stderr, &["scanning instead"]);
    node.write("root/proc/sys/kernel/random/boot_id", "another");
    let _agent = node.serve();
    assert_eq!(node.leases().len(), 0);
}

#[test]
fn a_program_left_in_the_background_keeps_the_lease() {
    with_and_without_agent("h100", |node| {
        node.ok("devagent run gpu:all -- sh -c 'setsid sleep 600 >/dev/null 2>&1 & echo $! >pid'");
        let refusal = node.fails("devagent alloc --json gpu", 4, &[]);
        let heir = format!("\"pid\": {},", node.read("pid").trim());
        assert_has(&refusal.stdout, &[&heir]);
        node.ok("kill $(cat pid)");
        wait_for(0, || node.leases().len());
    });
}

#[test]
fn a_shell_that_takes_the_variables_of_a_lease_runs_inside_it() {
    with_and_without_agent("h100", |node| {
        let same =
            "[ $(devagent run gpu:1 -- printenv CUDA_VISIBLE_DEVICES) = $CUDA_VISIBLE_DEVICES ]";
        let lease = node.ok(&format!(
            "eval \"$(devagent alloc gpu3 --format env)\"; {same}; echo $DEVAGENT_LEASE"
        ));
        node.ok(&format!(
            "eval \"$(devagent export env --lease {lease})\"; {same}"
        ));
        assert!(
            !node
                .ok("devagent alloc gpu --dry-run --format env")
                .contains("DEVAGENT_LEASE")
        );
    });
}

#[test]
fn an_export_for_a_launch_leaves_out_what_others_hold() {
    with_and_without_agent("h100", |node| {
        let of_node = "for format in gres slurm-node cdi labels ctest pod report; do devagent \
                       export $format; done 2>/dev/null | sed 's/\"time\":[^,]*//'";
        let before = node.ok(of_node);
        let _holder = node.hold("", "gpu0-6");
        let [held, free] = ["gpu0", "gpu7"].map(|name| node.device(name));
        for format in [
            "docker",
            "docker-args",
            "docker-api",
            "compose",
            "apptainer",
            "enroot",
            "env",
        ] {
            let output = node.run(&format!("devagent export {format}"));
            assert_has(&output.stderr, &["left out gpu0-6: held by others"]);
            let text = output.ok();
            let has = |device: &Value| {
                [&device["nodes"][0], &device["uuid"]]
                    .iter()
                    .any(|word| text.contains(word.as_str().unwrap()))
            };
            assert_eq!([has(&held), has(&free)], [false, true], "{format}");
        }
        assert_has(
            &node.ok("devagent export docker gpu0"),
            &[held["nodes"][0].as_str().unwrap()],
        );
        assert_eq!(node.ok(of_node), before);
        assert_has(
            &node.ok("devagent run gpu7 -- devagent export docker"),
            &[free["nodes"][0].as_str().unwrap()],
        );
        node.alloc("gpu7");
        assert!(!node.ok("devagent export docker").contains("nvidia"));
        node.fails(
            "devagent export env",
            4,
            &["gpu0-7: held by others", "--lease"],
        );
    });
}

#[test]
fn a_full_disk_refuses_a_lease_and_loses_none() {
    if !is_root() {
        return;
    }
    let node = Node::demo("h100");
    let script = "mount -t tmpfs -o size=64k tmpfs local; \
                      devagent alloc --format env gpu0 2>&1 >/dev/null | tail -n 1 >first
        cat /dev/zero >local/fill; \
            while devagent alloc --shared gpu1 >/dev/null; do echo >>granted; done
        devagent release $(cat first) && devagent leases";
    let output = node.run(&format!("unshare --mount sh -c '{script}'"));
    assert_has(&output.stderr, &["No space left"]);
    let leases = output.ok();
    assert_eq!(
        [
            leases.matches("gpu0").count(),
            leases.matches("gpu1").count()
        ],
        [0, node.read("granted").len()]
    );
}

#[test]
fn a_device_stays_held_when_its_id_changes() {
    let node = Node::new("mi300x");
    let lease = node.alloc("18:00.0");
    node.ok("rm -r root; devagent demo mi300x-cpx root");
    let refusal = node.fails("devagent alloc --json gpu3", 4, &[]);
    assert_has(&refusal.stdout, &[&lease]);
    assert_eq!(node.device("gpu7")["holders"][0]["id"], lease);
    node.alloc("gpu8");

    let node = Node::new("trn1.32xlarge");
    node.ok("devagent alloc neuron0; : >root/sys/class/neuron_device/neuron0/info/serial_number");
    node.fails("devagent alloc neuron0", 4, &["held by"]);
}

#[test]
fn a_process_under_a_jobs_unbound_lease_excludes_everyone() {
    let node = Node::demo("h100");
    let parent = node.json("PBS_JOBID=1 devagent alloc --json gpu0 gpu1")["lease"]
        .as_str()
        .unwrap()
        .to_owned();
    let _child = node.hold(&format!("PBS_JOBID=1 DEVAGENT_LEASE={parent}"), "gpu0");
    node.fails("devagent alloc gpu0", 4, &[]);
    node.alloc("gpu1");
}

#[test]
fn a_waiter_keeps_the_devices_of_all_its_terms() {
    with_and_without_agent("h100", |node| {
        node.alloc("gpu0");
        let _waiter = node.spawn("exec devagent alloc --wait gpu0 gpu1 rdma");
        wait_for(1, || waiting(node));
        node.fails("devagent alloc gpu1", 4, &["earlier request"]);
        node.alloc("gpu2 rdma:all");
    });
}

#[test]
fn a_lack_of_descriptors_ends_no_lease() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    let _holder = node.hold("", "gpu:all");
    let mut open = std::os::unix::net::UnixStream::connect(node.path("agent.sock")).unwrap();
    node.ok(&format!(
        "devagent ping; prlimit --pid {} --nofile=3:",
        agent.pid()
    ));
    std::io::Write::write_all(&mut open, b"GET /v1/leases HTTP/1.0\r\n\r\n").unwrap();
    assert_has(&std::io::read_to_string(open).unwrap(), &["gpu:all"]);
}

#[test]
fn a_stopped_command_holds_up_no_reader() {
    let node = Node::demo("h100");
    let lease = node.alloc("gpu");
    let locker = node.spawn("exec flock local/*/*/lock sh -c 'echo locked; exec sleep 600'");
    locker.wait_to_say("locked");
    assert_has(&node.ok("devagent ls; devagent leases"), &[&lease]);
    node.spawn("devagent alloc gpu")
        .wait_to_say("may be stopped");
}

#[test]
fn the_log_says_why_each_lease_ended() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    node.ok(&format!("devagent release {}", node.alloc("gpu0")));
    node.alloc("gpu1 --ttl 10ms");
    node.ok("devagent run gpu2 -- true");
    for words in [
        "gpu0 has ended: released",
        "gpu1 has ended: expired",
        "gpu2 has ended: process exited",
    ] {
        agent.wait_to_say(words);
    }
}
