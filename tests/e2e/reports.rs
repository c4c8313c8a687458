//! An agent that writes reports into a shared folder, also when that folder is in trouble.

use devagent_tests::*;
use rustix::process::Signal;

use crate::readings::EAGER;

const COUNT_REPORTS: &str = "find shared/ -name '*.json' | wc -l";

fn node_with_folder(config: &str) -> Node {
    let node = Node::demo("h100");
    node.ok("mkdir -m 755 shared");
    let folder = node.path("shared");
    node.configure(&format!("jobs.reports = {folder:?}\n{config}\n{EAGER}"));
    node
}

/// Takes a lease and ends it, and returns its id.
fn run_lease(shell: &impl Shell, prefix: &str) -> String {
    let id = shell.ok(&format!(
        "{prefix} devagent run gpu:2 -- printenv DEVAGENT_LEASE"
    ));
    wait_for(true, || !shell.ok("devagent leases").contains(&id));
    id
}

fn wait_for_doctor(shell: &impl Shell, words: &str) {
    wait_for_text(words, || {
        let findings = shell.run("devagent doctor").stdout;
        findings.split_whitespace().collect::<Vec<_>>().join(" ")
    });
}

#[test]
fn the_folder_and_the_history_give_the_same_sums() {
    let mut node = node_with_folder("");
    let _agent = node.serve();
    let lease = node.alloc("gpu:2 rdma:1");
    wait_for_text("devagent_user_idle_device_seconds_total{user=", || {
        node.http().get("/metrics").as_str().unwrap().to_owned()
    });
    assert_eq!(node.json("devagent usage --json")["reports"], 1);
    node.ok(&format!("devagent release {lease}"));
    wait_for("1", || node.ok(COUNT_REPORTS));

    let of_history = node.ok("devagent usage --by model --csv");
    assert_eq!(of_history.lines().count(), 2, "{of_history}");
    assert_eq!(
        node.ok("devagent usage shared --by model --csv"),
        of_history
    );

    let on_node = node.json(&format!("devagent job {lease} --json"));
    let login = "env -u DEVAGENT_SOCKET -u DEVAGENT_DEMO";
    assert_eq!(
        node.json(&format!("{login} devagent job {lease} --json")),
        on_node
    );
}

#[test]
fn a_report_waits_for_the_folder_through_a_restart() {
    let mut node = node_with_folder("");
    node.ok("rmdir shared");
    let agent = node.serve();
    run_lease(&node, "");
    wait_for_doctor(&node, "mount it, or make it");
    agent.signal(Signal::TERM);
    agent.wait();
    node.ok("test ! -e shared");

    let _agent = node.serve();
    node.ok("mkdir -m 755 shared");
    wait_for("1", || node.ok(COUNT_REPORTS));
    wait_for_doctor(&node, " 0 errors");
}

#[test]
fn reports_are_removed_only_once_the_site_sets_a_time() {
    let mut node = node_with_folder("");
    let old = MadeUpReport {
        start: 1_600_000_000,
        ..MadeUpReport::EXAMPLE
    };
    node.write(
        &format!("shared/{}/{}", old.month(), old.file_name()),
        old.content(),
    );
    node.ok("chmod 755 shared/*");
    let _agent = node.serve();
    run_lease(&node, "");
    wait_for("2", || node.ok(COUNT_REPORTS));

    node.configure(&format!("jobs.keep = '3s'\n{}", node.read("config.toml")));
    wait_for("0", || node.ok(COUNT_REPORTS));
}

#[test]
fn a_user_reads_only_its_own_reports_where_the_site_hides_the_others() {
    if !is_root() {
        return;
    }
    let mut node = node_with_folder("privacy.hide_other_users = true");
    node.admit_nobody();
    let _agent = node.serve();
    let [roots, own] = ["", "nobody"].map(|prefix| run_lease(&node, prefix));
    wait_for("2", || node.ok(COUNT_REPORTS));

    // The files decide, and not the reader's config.
    node.ok("grep jobs.reports config.toml >login.toml");
    let login = "env -u DEVAGENT_SOCKET devagent --config login.toml";
    let usage = node.json(&format!("nobody {login} usage --json"));
    assert_eq!(column(&usage["rows"], "name"), ["nobody"]);
    assert_eq!(
        (&usage["own_only"], &usage["unreadable_count"]),
        (&json!(true), &json!(0))
    );
    node.ok(&format!(
        "nobody {login} job {own}; {login} job {own}; {login} job {roots}"
    ));
    node.fails(&format!("nobody {login} job {roots}"), 1, &["your own"]);
    assert_eq!(node.json(&format!("{login} usage --json"))["reports"], 2);

    let readable = "for file in $(find shared -type f); do \
                    if nobody test -w $file; then echo writable; fi; \
                    if nobody test -r $file; then basename $file; fi; done";
    let readable = node.ok(readable);
    assert!(
        readable.starts_with(&own) && readable.lines().count() == 1,
        "{readable}"
    );
    assert!(!node.run("nobody find shared").stdout.contains(&roots));
}

#[test]
fn root_follows_no_users_link_and_writes_into_no_users_folder() {
    if !is_root() {
        return;
    }
    let mut node = node_with_folder("");
    node.admit_nobody();
    node.ok("chmod 1777 shared; mkdir target; nobody ln -s $PWD/target shared/$(date -u +%Y-%m)");
    let _agent = node.serve();
    run_lease(&node, "");
    wait_for_doctor(&node, "Not a directory");
    wait_for_doctor(&node, "every user may write into");

    node.ok("rm shared/*; nobody mkdir shared/$(date -u +%Y-%m)");
    wait_for_doctor(&node, "belongs to uid 65534");
    assert_eq!(node.ok(COUNT_REPORTS), "0");

    node.ok("rm -r shared; nobody ln -s $PWD/target local/link; ln -s local/link shared");
    wait_for_doctor(&node, "is a link that uid 65534 has made");
    assert_eq!(node.ok("ls -A target"), "");

    node.ok("ln -sfn target shared");
    wait_for("1", || node.ok(COUNT_REPORTS));
}

#[test]
fn the_epilog_succeeds_whatever_becomes_of_the_agent() {
    let mut node = node_with_folder("");
    node.use_socket();
    node.fails(
        "SLURM_JOB_ID=1 devagent slurm epilog",
        0,
        &["needs the agent"],
    );
    node.fails("SLURM_JOB_ID=x devagent slurm epilog", 0, &["names no job"]);

    let agent = node.serve();
    assert_eq!(node.ok("SLURM_JOB_ID=1 devagent slurm epilog 2>&1"), "");
    agent.signal(Signal::STOP);
    node.fails(
        "SLURM_JOB_ID=1 devagent slurm epilog",
        0,
        &["does not wait"],
    );
}
