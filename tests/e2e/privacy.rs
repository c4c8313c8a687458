//! devagent hides what the site hides.

use devagent_tests::*;

use crate::readings::EAGER;
use crate::slurm::start_with;

/// All that a user can ask, refusals included. `$other` is another user's lease.
const QUESTIONS: &str = "
    for command in ls 'ls --json' 'show gpu0' 'show gpu1 --json' 'top --once' 'top --json' \
        history 'history --json' leases 'leases --json' 'export json' doctor \
        'alloc gpu0' 'alloc gpu1' 'alloc --shared --dry-run --json gpu2' \
        'alloc --shared --dry-run --format json gpu2' \"release $other\" \
        \"renew $other --ttl 1h\" \"run --join $other -- true\"
    do devagent $command 2>&1; done
    curl -s --unix-socket $DEVAGENT_SOCKET http://agent/metrics";

fn answers(shell: &dyn Shell, user: &str, lease: &str) -> String {
    shell.ok(&format!("other={lease} {user} ./questions"))
}

fn with_questions(node: &Node) {
    node.admit_nobody();
    node.write("questions", format!("#!/bin/sh{QUESTIONS}"));
}

/// Those of the words that are in the text, and not as part of a longer one.
fn found<'a>(text: &str, words: &[&'a str]) -> Vec<&'a str> {
    let all: Vec<&str> = text
        .split(|letter: char| !letter.is_alphanumeric())
        .collect();
    words
        .iter()
        .copied()
        .filter(|word| all.contains(word))
        .collect()
}

#[test]
fn hidepid_hides_other_users_unless_the_config_says_otherwise() {
    if !is_root() || !has_program("curl") {
        return;
    }
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    with_questions(&node);
    node.ok("touch nvml/whole; cp /bin/sleep trainer");
    node.configure(EAGER);
    let _agent = node.serve();
    node.wait_until("gpu2", "healthy");

    let as_other = "exec setpriv --reuid 61234 --regid 61234 --clear-groups";
    let _holder = node.spawn(&format!(
        "PBS_JOBID=job4711 {as_other} devagent run gpu0 --note thesis -- ./trainer 600"
    ));
    let _stray = node.spawn(&format!(
        "echo $$ | tee nvml/process1 >nvml/process2; {as_other} ./trainer 600"
    ));
    wait_for([1, 1, 1], || {
        ["gpu0", "gpu1", "gpu2"].map(|gpu| node.device(gpu)["holders"].as_array().unwrap().len())
    });
    let _waiter = node.spawn(&format!("{as_other} devagent run gpu0 --wait -- true"));
    wait_for(true, || node.ok("devagent leases").contains("waiting"));

    let lease = node.leases()[0]["id"].as_str().unwrap().to_owned();
    let secrets = ["61234", "job4711", "trainer", "thesis"];
    let seen_by = |user: &str| found(&answers(&node, user, &lease), &secrets);
    assert_eq!(seen_by("nobody"), secrets);

    node.write(
        "root/proc/1/mounts",
        "proc /proc proc rw,relatime,gid=4242,hidepid=invisible 0 0\n",
    );
    wait_for(0, || seen_by("nobody").len());
    let hidden = answers(&node, "nobody", &lease);
    assert_has(
        &hidden,
        &["held by another user for", "held by another user's process"],
    );
    let devices = node.json("nobody devagent ls --json")["devices"].clone();
    assert_eq!(
        [
            &devices[0]["holders"][0]["pid"],
            &devices[1]["holders"][0]["id"]
        ],
        [&Value::Null, &json!("hidden")]
    );
    assert_eq!(
        node.json("nobody devagent top --json gpu1")["devices"][0]["processes"],
        json!([])
    );

    assert_eq!(
        seen_by("setpriv --reuid 65534 --regid 65534 --groups 4242"),
        secrets
    );
    for user in ["", "setpriv --reuid 61234 --regid 61234 --clear-groups"] {
        assert_eq!(
            found(&node.ok(&format!("{user} devagent show gpu0")), &secrets),
            secrets
        );
    }

    node.configure(&format!("privacy.hide_other_users = false\n{EAGER}"));
    wait_for(secrets, || seen_by("nobody"));
    node.configure(&format!("privacy.hide_other_users = true\n{EAGER}"));
    wait_for(0, || seen_by("nobody").len());
    node.ok("rm root/proc/1/mounts");
    wait_for(["61234", "job4711"], || seen_by("nobody"));
}

#[test]
fn the_network_learns_what_the_site_hides_only_if_the_config_says_so() {
    if !has_program("curl") {
        return;
    }
    let mut node = Node::new("h100");
    node.write("root/etc/slurm/slurm.conf", "PrivateData=usage\n");
    node.configure("metrics.listen = '127.0.0.1:0'");
    let agent = node.serve();
    node.ok("PBS_JOBID=job4711 devagent alloc gpu0");
    let log = agent.wait_to_say("serving metrics at ").stderr();
    let address = log
        .split("serving metrics at ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    let scrape = || node.ok(&format!("curl -sf --noproxy '*' http://{address}/metrics"));

    assert!(scrape().contains("devagent_device_holder_info") && !scrape().contains("job4711"));
    node.configure("metrics.listen = '127.0.0.1:0'\nmetrics.name_holders = true");
    wait_for(true, || scrape().contains("job4711"));
}

#[test]
#[ignore = "needs a rig"]
fn slurms_private_jobs_are_hidden_as_squeue_hides_them() {
    let mut node = Node::new("h100");
    node.use_socket();
    with_questions(&node);
    let Some(rig) = start_with(
        &node,
        true,
        "printf 'PrivateData=jobs\\nFirstJobId=7654321\\n' >>node.conf",
    ) else {
        return;
    };
    rig.ok("cp /etc/slurm/slurm.conf root/etc/slurm/");
    let _agent = rig.serve("");
    let secrets = ["7654321", "thesis"];

    let job = rig.spawn(
        "srun -J thesis --gres=gpu:8 devagent run gpu0 -- sh -c 'echo started; exec sleep 600'",
    );
    job.wait_to_say("started");
    wait_for(secrets, || found(&rig.ok("devagent show gpu1"), &secrets));
    let lease = rig.json("devagent leases --json")["leases"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(found(&rig.ok("squeue"), &secrets), secrets);
    assert_eq!(rig.ok("nobody squeue --noheader"), "");
    assert_eq!(found(&answers(&rig, "nobody", &lease), &secrets), [""; 0]);
    assert_has(&rig.ok("nobody devagent ls gpu1"), &["job hidden"]);

    rig.ok("scancel 7654321");
    wait_for(true, || {
        rig.ok("devagent history gpu1").contains("released")
    });
    assert_eq!(rig.ok("nobody devagent history"), "No events.");

    let own = rig.spawn(
        "nobody srun --chdir $PWD -J mine --gres=gpu:1 sh -c 'devagent run gpu -- \
         echo started; sleep 600'",
    );
    own.wait_to_say("started");
    wait_for(true, || {
        rig.ok("nobody devagent ls --json").contains("7654322")
    });
}

#[test]
fn with_no_agent_other_users_are_hidden_too() {
    if !is_root() {
        return;
    }
    let node = Node::new("h100");
    with_questions(&node);
    node.ok("sed -i 's/curl.*/true/' questions");
    let as_other = "PBS_JOBID=job4711 setpriv --reuid 61234 --regid 61234 --clear-groups";
    let holder = node.spawn(&format!(
        "exec env {as_other} devagent run gpu0 -- sh -c 'echo started; exec sleep 600'"
    ));
    holder.wait_to_say("started");
    node.ok(&format!("{as_other} devagent alloc gpu1"));
    assert!(!node.ok("cat local/*.held").contains("job4711"));

    let lease = node.leases()[0]["id"].as_str().unwrap().to_owned();
    let pid = holder.pid().to_string();
    let secrets = ["61234", pid.as_str()];
    assert_eq!(found(&answers(&node, "nobody", &lease), &secrets), secrets);
    node.write("root/proc/1/mounts", "proc /proc proc rw,hidepid=2 0 0\n");
    let hidden = answers(&node, "nobody", &lease);
    assert_eq!(found(&hidden, &secrets), [""; 0], "{hidden}");
    assert_has(&hidden, &["held by another user for"]);
}
