//! The manual's examples, run as they are shown.
//!
//! In a `console` block, each `$ ` line runs, and the lines below it must appear in its output in
//! order. `...` stands for any text. A command must fail exactly if it is shown with an error.

use devagent_tests::*;
use itertools::Itertools;

use crate::mpi::with_mpi;

const END: &str = "@@ status";
pub const APP: &str = "#!/bin/sh\necho $CUDA_VISIBLE_DEVICES\n";

fn page(name: &str) -> String {
    std::fs::read_to_string(checkout().join(name)).unwrap()
}

fn pages() -> Vec<String> {
    let mut pages = Vec::new();
    for entry in std::fs::read_dir(checkout().join("docs")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".md") {
            pages.push(format!("docs/{name}"));
        }
    }
    pages.push("README.md".to_owned());
    pages
}

pub fn blocks(name: &str, language: &str) -> Vec<String> {
    page(name)
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(&format!("{language}\n")))
        .map(str::to_owned)
        .collect()
}

/// The line of a page's `sh` blocks that starts with `program`.
pub fn shown(name: &str, program: &str) -> String {
    blocks(name, "sh")
        .concat()
        .lines()
        .find(|line| line.starts_with(program))
        .unwrap()
        .to_owned()
}

/// Whether a printed line is what the manual shows, in which `...` stands for any text.
fn fits(shown: &str, line: &str) -> bool {
    // Every lease has another id, and every user another uid.
    let shown = shown
        .replace("301c7fcd0d", "...")
        .replace("uid 0", "uid ...");
    let parts = shown.split("...").collect_vec();
    let [first, middle @ .., last] = parts.as_slice() else {
        return line == shown;
    };

    let Some(mut rest) = line.strip_prefix(*first) else {
        return false;
    };
    for part in middle {
        let Some((_, after)) = rest.split_once(*part) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(*last)
}

/// A `$ ` line of a `console` block, and the lines that are shown below it.
struct Step<'a> {
    command: &'a str,
    shown: Vec<&'a str>,
}

impl Step<'_> {
    /// The command, followed by one that prints `END` and its status.
    fn script(&self) -> String {
        // A demo is not the machine that the test's agent serves.
        let prefix = if self.command.contains("--demo") {
            "env -u DEVAGENT_SOCKET "
        } else {
            ""
        };
        format!("{prefix}{}; echo \"{END} $?\"", self.command)
    }

    /// Whether the lines that are shown appear in `output`, in order.
    fn appears_in(&self, output: &str) -> bool {
        let mut lines = output.lines();
        for &shown in &self.shown {
            if shown != "..." && !lines.any(|line| fits(shown, line)) {
                return false;
            }
        }
        true
    }

    fn shows_an_error(&self) -> bool {
        self.shown
            .iter()
            .any(|line| line.starts_with("devagent: error"))
    }
}

fn parse_steps(block: &str) -> Vec<Step<'_>> {
    let mut steps: Vec<Step<'_>> = Vec::new();
    for line in block.lines() {
        if let Some(command) = line.strip_prefix("$ ") {
            steps.push(Step {
                command,
                shown: Vec::new(),
            });
        } else if let Some(step) = steps.last_mut() {
            step.shown.push(line);
        }
    }
    steps
}

/// Runs each `console` block of a page in one shell, and compares what it prints.
fn run_blocks(name: &str, shell: &dyn Shell, socket: &str) {
    let all = blocks(name, "console");
    assert!(!all.is_empty());
    for block in all {
        let steps = parse_steps(&block);
        let script = steps.iter().map(Step::script).join("\n");
        let script = script.replace("/run/devagent/agent.sock", socket);
        let printed = shell.ok(&format!("set +e; exec 2>&1\n{script}"));

        let mut rest = printed.as_str();
        for step in steps {
            let (output, after) = rest.split_once(END).unwrap();
            let (status, next) = after.split_once('\n').unwrap_or((after, ""));
            let has_failed = !status.starts_with(" 0");
            assert!(
                step.appears_in(output) && step.shows_an_error() == has_failed,
                "{name}: $ {}\n{output}{status}",
                step.command
            );
            rest = next;
        }
    }
}

#[test]
fn the_pages_for_one_node() {
    for (name, demo) in [
        ("README.md", "h100"),
        ("docs/quick-start.md", "h100"),
        ("docs/install.md", "trn1.32xlarge"),
        ("docs/operating.md", "h100"),
        ("docs/monitoring.md", "h100"),
        ("docs/jobs.md", "h100"),
        ("docs/usage.md", "h100"),
        ("docs/allocation.md", "h100"),
        ("docs/shared-machines.md", "h100"),
        ("docs/formats.md", "h100"),
    ] {
        let mut node = Node::demo(demo);
        let _agent = node.serve();
        run_blocks(name, &node, "");
    }
    run_blocks("docs/config.md", &Node::empty(), "");
}

#[test]
#[ignore = "needs a rig"]
fn the_pages_for_launchers() {
    let Some(mut node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    let _agent = node.serve();
    node.write(
        "bin/mpirun",
        "#!/bin/sh\nexec mpirun.openmpi --oversubscribe --bind-to none \"$@\"\n",
    );
    node.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(suite NONE)\nenable_testing()\n\
         add_test(NAME test COMMAND mpirun \
         -n 2 ${MPIEXEC_PREFLAGS} printenv CUDA_VISIBLE_DEVICES)\n",
    );
    for name in ["docs/launchers.md", "docs/test-suites.md", "docs/api.md"] {
        run_blocks(name, &node, "agent.sock");
    }
    node.write(
        "launcher.py",
        blocks("docs/api.md", "python")[0].replace("/run/devagent/", ""),
    );
    assert_eq!(node.ok("python3 launcher.py").matches("GPU-").count(), 2);

    node.write("app", APP);
    assert_eq!(
        node.ok(&shown("docs/launchers.md", "mpirun"))
            .lines()
            .unique()
            .count(),
        8
    );
    node.write("test", APP);
    assert_has(
        &node.ok(&shown("docs/test-suites.md", "devagent")),
        &["GPU-"],
    );
    // The GPU that `set_device(LOCAL_RANK)` would take.
    node.write(
        "train.py",
        "from os import environ as e, write\n\
         write(1, (e['CUDA_VISIBLE_DEVICES'].split(',')[int(e['LOCAL_RANK'])] + '\\n').encode())",
    );
    assert_eq!(
        node.ok(&shown("docs/launchers.md", "torchrun"))
            .lines()
            .unique()
            .count(),
        8
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_launches_under_slurm() {
    let Some(node) = with_mpi(Node::new("h100")) else {
        return;
    };
    let Some(rig) = crate::slurm::start(&node, true) else {
        return;
    };
    node.write("app", APP);
    assert_eq!(
        rig.ok(&shown("docs/launchers.md", "srun"))
            .lines()
            .unique()
            .count(),
        8
    );
    node.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(suite NONE)\nenable_testing()\n\
         foreach(n 1 2 4)\nadd_test(NAME test${n} COMMAND ${MPIEXEC_EXECUTABLE} \
         -n ${n} ${MPIEXEC_PREFLAGS} printenv DEVAGENT_LEASE)\nendforeach()\n",
    );
    node.ok(&shown("docs/test-suites.md", "cmake"));
    let log = rig.ok(&format!(
        "SBATCH_WAIT=1 {}; cat slurm-*.out",
        shown("docs/test-suites.md", "sbatch")
    ));
    assert_has(&log, &["0 tests failed out of 3"]);
}

#[test]
#[ignore = "needs a rig"]
fn the_page_for_slurm() {
    let mut node = Node::new("hl205");
    node.use_socket();
    let Some(rig) = crate::slurm::start(&node, true) else {
        return;
    };
    let _agent = rig.serve("");
    run_blocks("docs/slurm.md", &rig, "");
    let shipped = page("packaging/slurm/slurm.conf");
    assert!(
        shipped
            .lines()
            .filter(|line| !line.starts_with('#'))
            .eq(blocks("docs/slurm.md", "text")[0].lines())
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_page_for_containers() {
    let mut node = Node::new("hl205");
    node.set("IMAGE", "localhost/busybox:rig");
    node.write(
        "compose.yaml",
        "name: manual\nservices: {app: {image: 'localhost/busybox:rig', network_mode: none}}",
    );
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    run_blocks("docs/containers.md", &rig, "");
}

#[test]
#[ignore = "needs a rig"]
fn the_page_for_kubernetes() {
    let mut node = Node::new("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    rig.ok("$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar");
    let root = format!("value: /host{}\n", node.path("root").display());
    node.write(
        "packaging/kubernetes/devagent.yaml",
        page("packaging/kubernetes/devagent.yaml").replace("value: /host\n", &root),
    );
    run_blocks("docs/kubernetes.md", &rig, "");
    rig.ok("kubectl delete -f packaging/kubernetes/devagent.yaml; \
            ln -s $CHECKOUT/packaging/helm packaging/");
    assert_has(
        &rig.ok(&shown("docs/kubernetes.md", "helm")),
        &["STATUS: deployed"],
    );
}

#[test]
fn every_config_loads_and_every_other_command_is_understood() {
    let node = Node::demo("h100");
    for name in pages() {
        for config in blocks(&name, "toml") {
            node.configure(&config);
            node.ok("devagent ls");
        }
        node.configure("");
        for script in blocks(&name, "sh") {
            node.write("script", &script);
            node.ok("bash -n script");
            for (_, arguments) in script
                .lines()
                .filter_map(|line| line.split_once("devagent run "))
            {
                let demo = if arguments.contains("npu:") {
                    "gaudi2"
                } else {
                    "h100"
                };
                node.ok(&format!(
                    "devagent --demo {demo} run {} -- true",
                    arguments.split(" -- ").next().unwrap()
                ));
            }
        }
    }
}

/// The anchor that links use for a heading.
fn slug(heading: &str) -> String {
    heading
        .to_lowercase()
        .replace(' ', "-")
        .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
}

fn check_link(name: &str, link: &str) {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let mut target = checkout().join(name);
    if !file.is_empty() {
        target.set_file_name(file);
    }

    let text =
        std::fs::read_to_string(&target).unwrap_or_else(|_| panic!("{name} links to {link}"));
    let mut headings = text.lines().filter_map(|line| line.strip_prefix("## "));
    assert!(
        anchor.is_empty() || headings.any(|heading| slug(heading) == anchor),
        "{name} links to {link}"
    );
}

#[test]
fn links_lead_somewhere_and_the_picture_is_current() {
    for name in pages() {
        for rest in page(&name).split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            check_link(&name, link);
        }
    }
    assert_eq!(
        Node::demo("h100").ok("devagent topo --svg"),
        page("docs/topology.svg").trim_end()
    );
}
