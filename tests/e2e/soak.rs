//! Everything at once: launchers, killed clients, hotplug, config reloads and `kill -9` of the
//! agent.
//!
//! `SOAK_ROUNDS` sets its length, and `SOAK_SEED` its choices. Each round ends with a killed agent;
//! the last agent then serves as many rounds again, over which it must not grow.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use devagent_tests::*;
use fastrand::Rng;
use itertools::Itertools;

const GRANTS_PER_ROUND: usize = 40;
/// The allocator keeps some of what a burst has used.
const MEMORY_SLACK_KIB: u64 = 2048;

struct Soak<'a> {
    node: &'a Node,
    is_over: AtomicBool,
    grants: AtomicUsize,
    /// The accelerators that a client has been granted, and has not begun to give up.
    held: Mutex<Vec<String>>,
}

/// Ends the others when one thread fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

impl Soak<'_> {
    fn repeat(&self, mut step: impl FnMut()) {
        let _stop = Stop(&self.is_over);
        while !self.is_over.load(SeqCst) {
            step();
        }
    }

    /// The agent may be away, so this asks until one answers.
    fn lease_list(&self) -> Vec<Value> {
        let mut answer = None;
        wait_for(true, || {
            answer = self.node.http().try_call("GET", "/v1/leases", "");
            answer.is_some()
        });
        answer.unwrap().1["leases"].as_array().unwrap().clone()
    }

    fn check_while_held(&self, lease: &str) {
        let leases = self.lease_list();
        let own = leases
            .iter()
            .find(|other| other["id"] == lease)
            .unwrap_or_else(|| panic!("lease {lease} was acknowledged and is lost"));
        let gpus = own["devices"]
            .as_array()
            .unwrap()
            .iter()
            .map(ToString::to_string)
            .filter(|id| id.contains("gpu"))
            .collect_vec();
        {
            let mut held = self.held.lock().unwrap();
            assert!(
                gpus.iter().all(|gpu| !held.contains(gpu)),
                "{gpus:?} are granted twice"
            );
            held.extend(gpus.clone());
        }
        assert!(
            self.lease_list().iter().any(|other| other["id"] == lease),
            "lease {lease} is lost"
        );
        self.held.lock().unwrap().retain(|gpu| !gpus.contains(gpu));
        self.grants.fetch_add(1, SeqCst);
    }

    fn launch(&self, rng: &mut Rng) {
        let count = rng.u32(1..=3);
        let nic = ["", "rdma"][rng.usize(..2)];
        let wait = ["", "--wait=2s"][rng.usize(..2)];
        let request = format!("gpu:{count} {nic} {wait}");
        let mut client = self.node.spawn(&format!(
            "exec devagent run {request} -- sh -c 'echo $DEVAGENT_LEASE; exec sleep 600'"
        ));
        // One in four is killed wherever it happens to be.
        if rng.usize(..4) == 0 {
            self.lease_list();
            return;
        }
        wait_for(true, || {
            client.stdout().ends_with('\n') || !client.is_running()
        });
        match client.stdout().trim() {
            "" => assert!(
                ["free", "waiting"]
                    .iter()
                    .any(|word| client.stderr().contains(word)),
                "{}",
                client.stderr()
            ),
            lease => self.check_while_held(lease),
        }
    }

    fn allocate(&self) {
        let output = self.node.run("devagent alloc --json gpu");
        assert!([0, 4].contains(&output.status), "{output}");
        if output.status == 0 {
            let grant: Value = serde_json::from_str(&output.stdout).unwrap();
            let lease = grant["lease"].as_str().unwrap();
            self.check_while_held(lease);
            // An agent that is killed just after a release leaves the retry nothing to find.
            let release = self.node.run(&format!("devagent release {lease}"));
            assert!(
                release.status == 0 || release.stderr.contains("no lease"),
                "{release}"
            );
        }
    }

    fn disturb(&self, rng: &mut Rng) {
        let minor = rng.u32(..8);
        self.node.configure(&match rng.u32(..4) {
            0 => "not toml".to_owned(),
            slots => {
                format!(
                    "{FAST}[[devices]]\nmatch = 'gpu'\nslots = {slots}\n\
                     [[export]]\nformat = 'cdi'\npath = 'cdi'\n"
                )
            }
        });
        self.node.ok(&format!(
            "mv root/dev/nvidia{minor} unplugged; devagent ls; mv unplugged root/dev/nvidia{minor}"
        ));
    }

    fn wait_a_round(&self) {
        let goal = self.grants.load(SeqCst) + GRANTS_PER_ROUND;
        wait_for(true, || {
            self.grants.load(SeqCst) >= goal || self.is_over.load(SeqCst)
        });
    }
}

#[test]
fn nothing_is_granted_twice_lost_or_leaked() {
    let (rounds, seed) = (setting("SOAK_ROUNDS", 6), setting("SOAK_SEED", 1));
    let mut node = Node::new("h100");
    node.use_socket();
    // The agent starts beside a job that knows nothing of it, and no later agent may give that
    // job's GPU away.
    let early = node.hold("", "gpu7");
    let early_gpu = node.device("gpu7")["id"].to_string();
    let first = node.serve();
    let (idle_threads, idle_files) = (first.count("task"), first.count("fd"));
    let soak = Soak {
        node: &node,
        is_over: AtomicBool::new(false),
        grants: AtomicUsize::new(0),
        held: Mutex::new(vec![early_gpu]),
    };
    let reloading = Mutex::new(());
    let (agent, settled_kib) = thread::scope(|scope| {
        let (soak, reloading, _stop) = (&soak, &reloading, Stop(&soak.is_over));
        for mut rng in (0..4).map(|client| Rng::with_seed(seed * 10 + client)) {
            scope.spawn(move || soak.repeat(|| soak.launch(&mut rng)));
        }
        scope.spawn(|| soak.repeat(|| soak.allocate()));
        let mut rng = Rng::with_seed(seed);
        scope.spawn(move || {
            soak.repeat(|| {
                soak.lease_list();
                let _not_starting = reloading.lock().unwrap();
                soak.disturb(&mut rng);
                soak.node.configure(FAST);
            });
        });
        let mut agent = first;
        for _ in 0..rounds {
            soak.wait_a_round();
            // No agent starts with an invalid config.
            let _valid = reloading.lock().unwrap();
            drop(agent);
            agent = soak.node.spawn("exec devagent serve --state-dir state");
            agent.wait_to_say(" serving ");
        }
        soak.wait_a_round();
        let settled_kib = agent.resident_kib();
        for _ in 0..rounds {
            soak.wait_a_round();
        }
        (agent, settled_kib)
    });
    drop(early);
    wait_for(0, || node.leases().len());
    wait_for(true, || {
        agent.count("task") <= idle_threads && agent.count("fd") <= idle_files
    });
    assert!(
        agent.resident_kib() < settled_kib + MEMORY_SLACK_KIB,
        "from {settled_kib} to {} KiB",
        agent.resident_kib()
    );
    println!(
        "{} grants; resident from {settled_kib} to {} KiB",
        soak.grants.load(SeqCst),
        agent.resident_kib()
    );
}

#[test]
fn nothing_is_granted_twice_while_an_agent_starts_beside_jobs() {
    for _ in 0..setting("SOAK_ROUNDS", 6).div_ceil(2) {
        let mut node = Node::demo("h100");
        node.use_socket();
        // A second holder of a GPU would fail to make its folder.
        node.write(
            "hold",
            "#!/bin/sh\nset -e; IFS=,; mkdir $CUDA_VISIBLE_DEVICES; echo >>ran; \
             sleep 0.05; rmdir $CUDA_VISIBLE_DEVICES\n",
        );
        let jobs = [1, 2, 3, 3, 4].map(|count| {
            node.spawn(&format!(
                "until [ -e stop ]; do devagent run --wait gpu:{count} -- ./hold; done"
            ))
        });
        wait_for(true, || node.read("ran").len() >= 10);
        let _agent = node.serve();
        let before = node.read("ran").len();
        wait_for(true, || node.read("ran").len() >= before + 20);
        node.write("stop", "");
        for job in jobs {
            job.wait().ok();
        }
    }
}
