//! Damaged state frees nothing.

use devagent_tests::*;

/// Each changes the file `$f`.
const DAMAGES: [&str; 6] = [
    ": >$f",
    "rm $f",
    "head -c $(stat -c %s $f) /dev/zero >zeros; mv zeros $f",
    "truncate -s $(($(stat -c %s $f) / 2)) $f",
    "printf x | dd of=$f bs=1 seek=3 conv=notrunc",
    "sed -i s/0000-18/0000-19/g $f",
];

#[test]
fn one_damaged_file_loses_no_lease_and_no_cordon() {
    let mut node = Node::demo("h100");
    let mut agent = node.serve();
    let lease = node.alloc("gpu0-3 --note kept");
    node.ok("devagent cordon gpu0 gpu4");
    for file in [
        "ledger.journal",
        "ledger.json",
        "ledger.copy.json",
        "devices.json",
        "devices.copy.json",
        "holders.json",
    ] {
        for damage in DAMAGES {
            drop(agent);
            node.ok(&format!("f=state/{file}; {damage}"));
            agent = node.serve();
            let leases = json!(node.leases());
            assert_eq!(
                [column(&leases, "id"), column(&leases, "note")],
                [[lease.as_str()], ["kept"]],
                "{file}: {damage}"
            );
            assert_eq!(
                names(&node.json("devagent alloc --json --dry-run gpu:3")),
                "gpu5 gpu6 gpu7",
                "{file}: {damage}"
            );
            assert_eq!(
                node.device("gpu0")["health"]["state"],
                "cordoned",
                "{file}: {damage}"
            );
        }
    }
}

#[test]
fn state_that_cannot_be_read_stops_grants_until_root_goes_on() {
    for (files, lost) in [
        ("ledger.*", "the leases have ended"),
        ("devices.*", "the cordons and faults are lost"),
    ] {
        let mut node = Node::demo("h100");
        let agent = node.serve();
        node.alloc("gpu0");
        node.ok("devagent cordon gpu1");
        drop(agent);
        node.ok(&format!("for f in state/{files}; do echo '{{' >$f; done"));

        // A restart must not look like a way out.
        drop(node.serve());
        let _agent = node.serve();
        node.fails("devagent alloc gpu7", 1, &["damaged", "`devagent recover`"]);
        node.fails("devagent export env", 1, &["damaged", "`devagent recover`"]);
        assert_has(&node.ok("devagent ls"), &["8 GPUs", "`devagent recover`"]);
        assert_has(
            &node.fails("devagent doctor", 1, &[]).stdout,
            &["`devagent recover`"],
        );
        assert_has(&node.ok("devagent recover"), &[lost, ".damaged-1"]);
        assert_eq!(node.ok("cat state/*.damaged-1 | sort -u"), "{");
        node.alloc("gpu7");
        wait_for(0, || node.http().metric("devagent_problems"));
        assert_has(&node.ok("devagent recover"), &["nothing was changed"]);
        assert_eq!(node.leases().last().unwrap()["request"], "gpu7");
    }
}

#[test]
fn a_running_agent_writes_damaged_cordons_again() {
    let mut node = Node::demo("h100");
    node.configure(FAST);
    let _agent = node.serve();
    node.ok("devagent cordon gpu1 --reason fan; echo junk | tee state/devices.*");
    wait_for([true; 2], || {
        ["state/devices.json", "state/devices.copy.json"]
            .map(|file| node.read(file).contains("fan"))
    });
}

#[test]
fn a_torn_last_write_and_an_earlier_boots_ledger_are_no_damage() {
    let mut node = Node::new("h100");
    let agent = node.serve();
    node.alloc("gpu0");
    drop(agent);
    node.ok(r#"printf '{"lease 12' | tee -a state/ledger.journal >>state/ledger.copy.journal"#);
    let agent = node.serve();
    assert_eq!(
        (node.leases().len(), node.http().metric("devagent_problems")),
        (1, 0)
    );

    drop(agent);
    node.ok("truncate -s 0 state/ledger.* state/holders.json");
    node.write("root/proc/sys/kernel/random/boot_id", "another");
    let _agent = node.serve();
    node.alloc("gpu:8");
    assert_eq!(node.http().metric("devagent_problems"), 0);
}

#[test]
fn a_users_own_ledger_is_restored_or_stops_that_user() {
    let node = Node::demo("h100");
    node.alloc("gpu:8");
    for damage in DAMAGES {
        node.ok(&format!("f=$(echo local/*/*/ledger.journal); {damage}"));
        node.fails("devagent alloc gpu", 4, &["held by"]);
    }
    node.ok("truncate -s 9 local/*/*/ledger.json local/*.held");
    node.fails(
        "devagent alloc gpu",
        1,
        &["its user can run `devagent recover`"],
    );
    node.ok("devagent recover; devagent alloc gpu");
}

#[test]
fn an_enforcing_agent_comes_back_from_a_crash_with_its_last_good_config() {
    let mut node = Node::demo("h100");
    node.configure(&format!(
        "{FAST}[[devices]]\nmatch = 'gpu0'\nowner = 'none'\n\
         [leases]\nenforce = true\nexempt_uids = [7]\n"
    ));
    // Nobody but root may load a device program, and this agent must not close the host's devices.
    let serve = |node: &mut Node| {
        node.use_socket();
        let agent = node
            .spawn("exec setpriv --bounding-set -bpf,-sys_admin devagent serve --state-dir state");
        agent.wait_to_say(" serving ");
        agent
    };
    if !is_root() {
        return;
    }
    let agent = serve(&mut node);
    node.configure("[leases]\nenforce = tru\n");
    drop(agent);
    let agent = serve(&mut node);
    agent.wait_to_say("the last good config stays in force");
    assert_eq!(node.device("gpu0")["owner"], "none");

    agent.signal(rustix::process::Signal::TERM);
    agent.wait().ok();
    node.fails("devagent serve --state-dir state", 2, &["config.toml:2"]);
}
