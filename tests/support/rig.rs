//! The scripts in `tests/rigs`: real consumers, installed on first use.

use std::process::{self, Command};
use std::{env, thread};

use serde_json::{Value, json};

use crate::node::Node;
use crate::paths::checkout;
use crate::shell::{Background, Output, Shell};
use crate::skip::skip;
use crate::wait::{BUILD_TIMEOUT, wait_for};

/// A running rig. Lines run inside it, in the node's folder and with the node's variables.
pub struct Rig<'a> {
    name: &'static str,
    pub node: &'a Node,
}

/// The machine itself, with the caller's variables, which say where packages come from.
struct Host;

impl Shell for Host {
    fn command(&self) -> Command {
        Command::new("env")
    }
}

/// Returns the path of a rig's script, for use in a shell line.
fn script(name: &str) -> String {
    format!("{}/tests/rigs/{name}", checkout().display())
}

fn run_on_host(name: &str, verb: &str) -> Output {
    Host.spawn(&format!("{} {verb}", script(name)))
        .wait_within(BUILD_TIMEOUT)
}

/// Whether the caller is a test that `cargo test` runs without `--ignored`. The benchmark is no
/// test, and runs on the main thread.
fn is_plain_test() -> bool {
    let is_test = thread::current().name() != Some("main");
    is_test && !env::args().any(|word| word.ends_with("ignored"))
}

/// Installs a rig. If the rig cannot run here, reports the test as skipped and returns false.
pub fn can_run(name: &str) -> bool {
    assert!(
        !is_plain_test(),
        "plain `cargo test` must install nothing; mark this test #[ignore = \"needs a rig\"]"
    );

    let check = run_on_host(name, "check");
    if check.status != 0 {
        skip(&format!("the {name} rig cannot run here: {}", check.stdout));
        return false;
    }

    run_on_host(name, "install").ok();
    true
}

/// Puts MPI, CTest, Helm, Compose and Python's consumers on the node's `PATH`.
pub fn tools(node: &mut Node) -> bool {
    programs("tools", node)
}

/// Installs a rig that consists only of programs, and puts them on the node's `PATH`.
pub fn programs(rig: &str, node: &mut Node) -> bool {
    if !can_run(rig) {
        return false;
    }
    let folders = node.ok(&format!("{} path", script(rig)));
    node.add_to_path(&folders);
    true
}

impl Shell for Rig<'_> {
    fn command(&self) -> Command {
        let mut command = self.node.command();
        command
            .arg(script(self.name))
            .arg("exec")
            .arg(self.node.path("rig"));
        command
    }
}

impl<'a> Rig<'a> {
    /// A line that prints the device nodes that came from a demo machine. They all have one major.
    pub const LIST_NODES: &'static str =
        r#"sh -c 'find /dev -type c | xargs stat -c "%t %n" | sed -n "s/^78 //p" | sort -V'"#;

    /// A line that mounts a file system on `shared` that nobody serves. Every access to it then
    /// hangs, for as long as the line's process lives.
    pub const HANG_SHARED: &'static str = "mknod /dev/fuse c 10 229; exec 3<>/dev/fuse; \
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other hung shared";

    /// Starts a rig, and returns it with what `up` printed.
    pub fn up_with(
        name: &'static str,
        node: &'a Node,
        variables: &str,
        arguments: &str,
    ) -> (Self, String) {
        // The value is made first, so that its drop cleans up after an `up` that fails.
        let rig = Self { name, node };
        let printed = node.ok(&format!(
            "{variables} RIG_OWNER={} {} up $PWD/rig {arguments}",
            process::id(),
            script(name)
        ));
        (rig, printed)
    }

    /// Starts a rig whose `/dev` has the node's devices.
    pub fn up(name: &'static str, node: &'a Node) -> Option<Self> {
        if !can_run(name) {
            return None;
        }
        let (rig, _) = Self::up_with(name, node, "", "");
        rig.ok("cp -a root/dev/. /dev/");
        Some(rig)
    }

    /// Starts an agent inside the rig. Call [`Node::use_socket`] first.
    pub fn serve(&self, options: &str) -> Background {
        let agent = self.spawn(&format!(
            "echo $$ >agent.pid; NODE_NAME=rig exec devagent serve --state-dir state {options}"
        ));
        agent.wait_to_say(" serving ");
        agent
    }

    pub fn restart_kubelet(&self) {
        self.node
            .ok(&format!("{} restart-kubelet $PWD/rig", script(self.name)));
    }

    /// Starts Slurm beside Kubernetes, and returns the node's name, state and reason.
    pub fn add_slurm(&self, gres_conf: &str, fragment: &str) -> String {
        self.node.ok(&format!(
            "{} add-slurm $PWD/rig {gres_conf} {fragment}",
            script(self.name)
        ))
    }

    pub fn apply(&self, manifest: &Value) {
        self.node.write("manifest.json", manifest.to_string());
        self.ok("kubectl apply -f manifest.json");
    }

    /// Submits a pod that sleeps, with these limits.
    pub fn submit(&self, name: &str, limits: Value) {
        let container = json!({
            "name": "main",
            "image": "localhost/busybox:rig",
            "resources": {"limits": limits},
        });
        let spec = json!({
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        });
        self.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        );
    }

    #[track_caller]
    pub fn wait_for_pod(&self, name: &str, phase: &str) {
        wait_for(phase, || {
            let status = self.json(&format!("kubectl get pod {name} -o json"))["status"].clone();
            assert!(phase == "Failed" || status["phase"] != "Failed", "{status}");
            if status["phase"] == phase {
                phase.to_owned()
            } else {
                status.to_string()
            }
        });
    }

    /// Starts a pod, and returns the names of the device nodes that it sees beyond the usual ones.
    #[track_caller]
    pub fn start_pod(&self, name: &str, limits: Value) -> Vec<String> {
        self.submit(name, limits);
        self.nodes_in(name)
    }

    /// Waits until a pod runs, and returns the demo machine's device nodes that it sees.
    #[track_caller]
    pub fn nodes_in(&self, pod: &str) -> Vec<String> {
        self.wait_for_pod(pod, "Running");
        let listed = self.ok(&format!("kubectl exec {pod} -- {}", Self::LIST_NODES));
        listed.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn wait_for_allocatable(&self, resource: &str, count: u32) {
        wait_for(count.to_string(), || {
            let node = self.json("kubectl get node rig -o json");
            node["status"]["allocatable"][resource].clone()
        });
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let down = self
            .node
            .run(&format!("{} down $PWD/rig", script(self.name)));
        assert!(down.status == 0 || thread::panicking(), "{down}");
    }
}
