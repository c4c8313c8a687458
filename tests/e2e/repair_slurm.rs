//! Repairs under real Slurm. The machine's files lie over a real sysfs, so the agent takes them for
//! a live node's; nvidia-smi and the `RebootProgram` are scripts.

use devagent_tests::*;
use itertools::Itertools;
use serde_json::json;

use crate::repair::{log_xid, outcomes, raise, with_test};
use crate::slurm::{start_with, state};

const LIVE: &str = "[nvidia]\nnvml = false\nmodprobe = false\nchar_links = false\n";
const ALLOW: &str = "[repair]\nallow = ['reset', 'reboot']\n";

/// Notes each reset in `resets`, and waits while `hold-reset` exists.
const NVIDIA_SMI: &str = "#!/bin/sh
cd FOLDER
case $* in
*--gpu-reset*)
    echo \"$(hostname) $*\" >>resets
    while [ -e hold-reset ]; do sleep 0.05; done
    [ ! -e reset-cures ] || rm -f broken
    ;;
*persistence_mode*) echo Enabled ;;
*) echo \"$*\" >>persistence ;;
esac
";

/// Gives the node a new boot, and starts slurmd as after one. The test restarts the agent.
const REBOOT: &str = "#!/bin/sh
cd FOLDER
export PATH=/usr/bin:/usr/sbin
kill -9 $(cat agent.pid)
date +%N >root/proc/sys/kernel/random/boot_id
: >root/dev/kmsg
[ ! -e reboot-cures ] || rm -f broken
echo rebooted >>reboots
setsid --fork sh -c '
    slurmd=$(cat /run/slurmd-n1.pid); kill $slurmd
    while [ -e hold-boot ] || [ -e /proc/$slurmd/exe ]; do sleep 0.1; done
    # Slurm compares the times of the request and of the boot in whole seconds.
    sleep 1; slurmd -b' >/dev/null 2>&1
";

fn node_of(demo: &str, repair: &str) -> Node {
    let mut node = Node::new(demo);
    node.use_socket();
    node.write("root/dev/kmsg", "");
    node.write("root/proc/sys/kernel/hostname", "n1");
    node.write("root/proc/sys/kernel/random/boot_id", "first");
    node.configure(&with_test(&node, &format!("{LIVE}{repair}")));
    for (name, script) in [("bin/nvidia-smi", NVIDIA_SMI), ("reboot", REBOOT)] {
        node.write(
            name,
            script.replace("FOLDER", &node.path("").to_string_lossy()),
        );
    }
    node
}

fn start<'a>(node: &'a Node, settings: &str) -> Option<Rig<'a>> {
    let edit = format!(
        "sed -i '/^HealthCheck/d; /Prolog/d' node.conf; \
         printf '%s\\n' RebootProgram=$PWD/reboot {settings} >>node.conf"
    );
    let rig = start_with(node, true, &edit)?;
    rig.ok(
        "rm root/probes.json; mv root/sys files; mkdir root/sys; mount --bind /sys root/sys
         for name in bus class devices module; do mount --bind files/$name root/sys/$name; done",
    );
    Some(rig)
}

fn count_lines(node: &Node, file: &str) -> usize {
    node.read(file).lines().count()
}

fn wait_for_plan(node: &Node, words: &str) {
    wait_for_text(words, || {
        node.json("devagent repair --dry-run --json").to_string()
    });
}

fn reservations(rig: &Rig<'_>) -> String {
    rig.ok("scontrol -o show reservation | sed -n 's/^ReservationName=\\([^ ]*\\).*/\\1/p' | xargs")
}

/// Waits for Slurm to reboot the node, and starts the agent of the new boot.
fn serve_after_reboot(rig: &Rig<'_>, agent: Background) -> Background {
    wait_for(1, || count_lines(rig.node, "reboots"));
    drop(agent);
    rig.serve("")
}

#[test]
#[ignore = "needs a rig"]
fn a_fault_under_a_job_ends_with_the_node_reset_rebooted_tested_and_idle() {
    let node = node_of("h100", ALLOW);
    let Some(rig) = start(&node, "ResumeTimeout=2") else {
        return;
    };
    let agent = rig.serve("");
    let job = rig.spawn("srun --gres=gpu:8 sh -c 'until [ -e done ]; do sleep 0.1; done'");
    wait_for("job", || node.device("gpu2")["holders"][0]["type"].clone());

    node.ok("touch broken reboot-cures hold-boot");
    raise(&node, "gpu2", 48);
    wait_for_text("drng devagent: gpu2", || state(&rig));
    wait_for_plan(&node, "it waits: job 1 holds gpu2");
    assert_eq!(node.read("resets") + &reservations(&rig), "");

    node.write("done", "");
    job.wait().ok();
    wait_for(1, || count_lines(&node, "reboots"));
    assert_eq!(reservations(&rig), "devagent-repair-1");
    let _agent = serve_after_reboot(&rig, agent);

    // A real node takes longer than the default `ResumeTimeout`, and its slurmd may start late.
    wait_for("resetting rebooting repaired", || outcomes(&node));
    wait_for(false, || {
        let state = rig.ok("sinfo -h -O StateComplete:80");
        state.contains("reboot") || state.contains("drain")
    });
    node.ok("rm hold-boot");
    wait_for("idle none", || state(&rig));
    assert_eq!(reservations(&rig), "");

    let pci = node.device("gpu2")["pci"].as_str().unwrap().to_owned();
    assert_eq!(node.read("resets"), format!("n1 --gpu-reset -i {pci}\n"));
    assert_eq!(
        node.read("persistence"),
        format!("-i {pci} -pm 0\n-i {pci} -pm 1\n")
    );
    rig.ok("srun --gres=gpu:8 true");
}

#[test]
#[ignore = "needs a rig"]
fn a_card_that_nothing_cures_stays_out_and_no_kill_repeats_its_reset() {
    let node = node_of("h100", ALLOW);
    let Some(rig) = start(&node, "") else { return };
    // Unlike a demo's device file, /dev/full has a driver.
    node.ok("rm root/dev/nvidia0; mknod root/dev/nvidia0 c 1 7");
    let mut agent = rig.serve("");
    let opener =
        rig.spawn("exec 3<root/dev/nvidia0; echo open; until [ -e done ]; do sleep 0.1; done");
    opener.wait_to_say("open");

    node.ok("touch broken hold-reset");
    let mut gpus = node.devices().into_iter();
    let gpu = gpus.find(|it| it["nodes"][0] == "/dev/nvidia0").unwrap();
    let name = gpu["name"].as_str().unwrap();
    raise(&node, name, 48);
    for step in ["waits: pid", "being reset"] {
        wait_for_plan(&node, step);
        rig.ok("kill -9 $(cat agent.pid)");
        agent = rig.serve("");
        assert_eq!(node.device(name)["usable"], false);
        node.write("done", "");
    }
    node.ok("rm hold-reset");

    let agent = serve_after_reboot(&rig, agent);
    agent.wait_to_say("a person is needed");
    wait_for("devagent-failed-n1", || reservations(&rig));
    assert_has(
        &node.ok(&format!("devagent show {name}")),
        &["not cured by a reset and a reboot", "repair-failed"],
    );
    assert_has(&state(&rig), &["devagent: gpu"]);
    assert_eq!(
        (count_lines(&node, "resets"), count_lines(&node, "reboots")),
        (1, 1)
    );

    // A person has mended it, and asks for one more try.
    node.ok("rm broken");
    let repairs = &node.json("devagent repair --json")["repairs"];
    assert_eq!(repairs[0]["steps"], json!(["reset", "test"]));
    assert_eq!(repairs[0]["outcome"], "repaired");
    wait_for("idle none", || state(&rig));
    rig.ok("srun --gres=gpu:8 true");
}

#[test]
#[ignore = "needs a rig"]
fn an_administrators_drain_and_a_job_with_no_process_are_respected() {
    let node = node_of("h100", ALLOW);
    let Some(rig) = start(&node, "") else { return };
    let agent = rig.serve("");

    rig.ok("salloc --no-shell --gres=gpu:8; scontrol update nodename=n1 state=drain reason=fans");
    raise(&node, "gpu1", 48);
    wait_for_plan(&node, "waits: job 1");
    rig.ok("scancel 1");
    wait_for("resetting repaired", || outcomes(&node));

    raise(&node, "gpu1", 79);
    wait_for_plan(&node, "an administrator has drained");
    let by_hand = rig.spawn("devagent repair");
    let _agent = serve_after_reboot(&rig, agent);
    drop(by_hand);
    wait_for("resetting repaired rebooting repaired", || outcomes(&node));
    wait_for("", || reservations(&rig));
    wait_for_text("drain fans", || state(&rig));
}

/// Each of the nodes has its own name, log, state and agent. They share the rest of their files.
const START_FLEET: &str = r#"
for number in $(seq 50); do
    mkdir -p f$number/root/sys
    cp -a root/dev root/proc root/etc f$number/root/
    mount --rbind root/sys f$number/root/sys
    DEVAGENT_ROOT=$PWD/f$number/root DEVAGENT_SOCKET=$PWD/f$number/agent.sock unshare --uts sh -c "
        hostname f$number; exec devagent serve --state-dir f$number/state 2>f$number/log" &
done
until [ $(cat f*/log | grep -c ' serving ') = 50 ]; do sleep 0.2; done
echo started; wait
"#;

/// Waits for a moment beside the other nodes' resets, and notes how many nodes are in one.
const COUNTING_SMI: &str = "#!/bin/sh
cd FOLDER
[ \"$1\" = --gpu-reset ] || exit 0
touch resetting/$(hostname); sleep 0.3
echo $(hostname) $(ls resetting | wc -l) >>resets
rm resetting/$(hostname)
";

#[test]
#[ignore = "needs a rig"]
fn fifty_nodes_that_fail_at_once_take_turns_and_all_stop_after_a_few_failures() {
    let node = node_of("gh200", "");
    let config = with_test(
        &node,
        &format!("{LIVE}[repair]\nallow = ['reset']\nmax_nodes = 4"),
    );
    node.configure(&config.replace(FAST, "[health]\n"));
    let folder = node.path("");
    node.write(
        "bin/nvidia-smi",
        COUNTING_SMI.replace("FOLDER", &folder.to_string_lossy()),
    );
    let pci = node.device("gpu0")["pci"].clone();
    let settings = "'NodeName=f[1-50] NodeAddr=127.0.0.9 CPUs=1' SlurmdTimeout=0";
    let Some(rig) = start(&node, settings) else {
        return;
    };
    let fleet = rig.spawn(START_FLEET);
    fleet.wait_to_say("started");
    let count_in_logs = |words: &str| -> usize {
        let logs = (1..=50).map(|number| node.read(&format!("f{number}/log")));
        logs.filter(|log| log.contains(words)).count()
    };

    node.ok("mkdir resetting; touch broken");
    for number in 1..=50 {
        log_xid(&node, &format!("f{number}/root/dev/kmsg"), &pci, 48);
    }
    wait_for(50, || {
        count_in_logs("all have stopped") + count_in_logs("a person is needed")
    });
    let failed = count_lines(&node, "resets");
    // Those that have their turn at the third failure finish it.
    assert!((3..=6).contains(&failed), "{failed}");
    wait_for(failed, || {
        reservations(&rig).matches("devagent-failed-").count()
    });

    node.ok("rm broken");
    rig.ok("DEVAGENT_SOCKET=$PWD/f1/agent.sock devagent repair --resume");
    for done in [20, 35, 50] {
        wait_for(true, || count_in_logs("gpu0 is repaired") + failed >= done);
    }
    wait_for("", || reservations(&rig));

    let resets = node.read("resets");
    let (nodes, at_once): (Vec<_>, Vec<_>) = resets
        .lines()
        .map(|line| line.split_once(' ').unwrap())
        .unzip();
    assert_eq!((nodes.len(), nodes.iter().unique().count()), (50, 50));
    assert!(
        at_once
            .iter()
            .all(|count| count.parse::<u8>().unwrap() <= 4),
        "{resets}"
    );
    wait_for(failed.to_string(), || {
        rig.ok("sinfo -hN -t drain -o %N | wc -l")
    });
}
