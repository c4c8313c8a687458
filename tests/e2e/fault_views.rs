//! Faults, their remedies and cordons, in each view of a node and of a fleet.

use devagent_tests::*;

use crate::degraded::NARROW_GPU3;

const RESET: &str = "root/sys/class/neuron_device/neuron3/reset";
const ECC_COUNTER: &str = "root/sys/class/neuron_device/neuron3/stats/hardware/mem_ecc_uncorrected";
const ECC: &str = "(ecc; remedy: replace)";
const FAILED_RESET: &str = "unhealthy: its last reset failed (reset-failed; remedy: reboot)";

/// A node whose neuron3 has two faults under a cordon.
fn with_two_faults_under_a_cordon() -> (Node, Background) {
    let mut node = Node::new("trn1.32xlarge");
    node.configure(FAST);
    node.write(ECC_COUNTER, "1");
    node.write(RESET, "2");
    let agent = node.serve();
    node.wait_until("neuron3", "unhealthy");

    assert_has(
        &node.ok("devagent cordon neuron3 --reason 'ticket 7'"),
        &[
            "neuron3 is cordoned: ticket 7; also unhealthy:",
            ECC,
            FAILED_RESET,
        ],
    );
    (node, agent)
}

#[test]
fn a_cordon_hides_no_fault_from_an_operator() {
    let (node, _agent) = with_two_faults_under_a_cordon();

    let list = node.ok("devagent ls");
    assert_has(
        &list,
        &[
            "cordoned+fault",
            "neuron3 cordoned: ticket 7",
            ECC,
            FAILED_RESET,
        ],
    );
    assert!(list.lines().all(|line| line.len() <= 80), "{list}");

    let user = node.device("neuron3")["cordon"]["by"].clone();
    assert_has(
        &node.ok("devagent show neuron3"),
        &[
            &format!("cordon ticket 7 by {} since 2", user.as_str().unwrap()),
            "fault ecc reason",
            "remedy replace: have the card replaced clears when the counters return to 0",
            "fault reset-failed reason its last reset failed source sysfs since 2",
        ],
    );

    assert_has(
        &node.ok("devagent top --once neuron3"),
        &["cordoned, ecc+reset-failed: replace"],
    );
    assert_has(
        &node.ok("devagent history --type fault"),
        &[ECC, FAILED_RESET],
    );

    assert_has(
        &node.run("devagent doctor").stdout,
        &[
            &format!("{ECC} next: have the card replaced; it clears when"),
            &format!("{FAILED_RESET} next: end the node's jobs, and reboot it"),
            "neuron3: cordoned: ticket 7",
        ],
    );
    let findings = node.json("devagent doctor --json || true");
    let remedies = column(&findings["findings"], "remedy");
    assert_has(&remedies.join(" "), &["replace reboot"]);
}

#[test]
fn each_fault_is_one_series_until_it_ends() {
    let (node, _agent) = with_two_faults_under_a_cordon();
    let id = node.device("neuron3")["id"].clone();
    let series = |code: &str, remedy: &str| {
        format!(
            "devagent_device_fault_info{{device=\"neuron3\",id={id},kind=\"neuron\",\
             code=\"{code}\",remedy=\"{remedy}\"}} 1"
        )
    };

    assert_eq!(
        fault_series(&node),
        [series("ecc", "replace"), series("reset-failed", "reboot")]
    );
    node.write(RESET, "1");
    node.write(ECC_COUNTER, "0");
    wait_for(0, || fault_series(&node).len());
}

fn fault_series(node: &Node) -> Vec<String> {
    let metrics = node.http().get("/metrics");
    let lines = metrics.as_str().unwrap().lines();
    lines
        .filter(|line| line.starts_with("devagent_device_fault_info"))
        .map(str::to_owned)
        .collect()
}

#[test]
fn the_fleet_shows_faults_under_a_cordon_beside_a_report_that_has_no_codes() {
    let (node, _agent) = with_two_faults_under_a_cordon();
    let report = node.json("devagent export report --node-name n1");
    let mut older = report.clone();
    older["node"] = json!("n2");
    let device = older["devices"][3].as_object_mut().unwrap();
    device.remove("faults").unwrap();
    device.insert("state".to_owned(), json!("unhealthy"));
    device.insert("reason".to_owned(), json!("it is dead"));
    node.write("reports", format!("{report}\n{older}\n"));

    assert_has(
        &node.ok("devagent fleet reports -o page.html"),
        &[
            ECC,
            &format!("n1 neuron3 {FAILED_RESET}"),
            "n2 neuron3 unhealthy: it is dead cordoned n1 neuron3 cordoned: ticket 7",
            "2 faulty, 1 cordoned",
        ],
    );
    assert_has(&node.read("page.html"), &[ECC, FAILED_RESET]);

    let faults = &node.json("devagent fleet --json reports")["faults"];
    assert_eq!(
        column(faults, "code"),
        ["ecc", "reset-failed", "null", "null"]
    );
    assert_eq!(
        column(faults, "remedy"),
        ["replace", "reboot", "null", "null"]
    );
    let of_listing = node.json("devagent ls --json | devagent fleet --json");
    assert_eq!(
        column(&of_listing["faults"], "state"),
        ["unhealthy", "unhealthy", "cordoned"]
    );
}

#[test]
fn a_card_that_is_out_for_repeats_is_an_error_with_its_serial_in_the_history() {
    let mut node = Node::new("trn1.32xlarge");
    node.configure(&format!("{FAST}repeats = 2\n"));
    let _agent = node.serve();
    for faults_left in [vec![], vec!["repeats"]] {
        node.write(RESET, "2");
        node.wait_until("neuron3", "unhealthy");
        node.write(RESET, "1");
        wait_for(faults_left, || {
            column(&node.device("neuron3")["faults"], "code")
        });
    }

    assert_has(
        &node.fails("devagent doctor", 1, &[]).stdout,
        &[
            "error neuron3: unhealthy: 2 faults",
            "(repeats; remedy: replace) next: have the card replaced",
            "devagent forget",
        ],
    );
    let serial = node.device("neuron3")["serial"].clone();
    let serial = format!("serial {}", serial.as_str().unwrap());
    assert_has(&node.ok("devagent show neuron3"), &[&serial]);
    assert_has(
        &node.ok("devagent history neuron3"),
        &[&format!("{FAILED_RESET}; {serial}")],
    );
}

#[test]
fn top_names_the_warning_of_a_degraded_gpu() {
    let node = Node::new("h100");
    node.ok(NARROW_GPU3);
    assert_has(
        &node.ok("devagent top --once gpu3"),
        &["degraded: pcie_link"],
    );
}

#[test]
fn a_user_sees_who_has_cordoned_a_device_just_as_in_the_history() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.configure("[privacy]\nhide_other_users = true\n");
    node.admit_nobody();
    let _agent = node.serve();
    node.ok("devagent cordon gpu0");

    let device = &node.json("nobody devagent show --json gpu0")["device"];
    let history = node.json("nobody devagent history --json --type cordoned");
    let actor = &history["events"][0]["by"];
    let name = actor["login"].as_str().or(actor["user"].as_str());
    assert_eq!(device["cordon"]["by"], name.unwrap());
}
