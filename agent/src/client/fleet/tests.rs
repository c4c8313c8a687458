//! Which reports and which unreadable nodes are found in each tool's output.

use devagent_catalog::fleet::Report;
use itertools::Itertools;
use serde_json::json;

use crate::base::testing::inventory_of;
use crate::client::fleet::gathered::{Gathered, Label};
use crate::client::fleet::lines;
use crate::client::fleet::roll_call::RollCall;

fn healthy(node: &str) -> String {
    serde_json::to_string(&Report::of(&inventory_of("goya")))
        .unwrap()
        .replace("demo-goya", node)
}

fn faulty(node: &str) -> String {
    healthy(node).replacen("\"healthy\"", "\"unhealthy\"", 1)
}

/// The lines that `ls --json` prints, each behind `prefix`.
fn listing(prefix: &str, node: &str) -> Vec<String> {
    let text = serde_json::to_string_pretty(&inventory_of("goya"))
        .unwrap()
        .replace("demo-goya", node);
    text.lines()
        .map(|line| format!("{prefix}{line}\r\n"))
        .collect()
}

fn try_read(text: &str, expected: &[&str]) -> std::io::Result<RollCall> {
    let mut gathered = Gathered::default();
    lines::read(
        &mut gathered,
        text.as_bytes(),
        "in",
        &Label::Node("file".to_owned()),
    )?;
    Ok(RollCall::new(
        gathered,
        expected.iter().map(ToString::to_string).collect(),
    ))
}

fn read(text: &str) -> RollCall {
    try_read(text, &[]).unwrap()
}

/// The nodes, with `!` after a faulty one, and then the unreadable ones, each with `?`.
fn verdict(roll: &RollCall) -> String {
    let mut words = Vec::new();
    for report in &roll.reports {
        let is_faulty = report.devices.iter().any(|device| device.is_faulty());
        let mark = if is_faulty { "!" } else { "" };
        words.push(format!("{}{mark}", report.node.as_ref().unwrap()));
    }
    for unreadable in &roll.unreadable {
        words.push(format!("{}?", unreadable.node));
    }
    words.join(" ")
}

#[test]
fn a_bad_line_costs_only_its_own_node() {
    let text = [
        format!(
            "\u{feff}{}\r\n\n 12: {}\nWelcome!\n",
            healthy("a"),
            healthy("b")
        ),
        listing("c: ", "c")
            .into_iter()
            .interleave(listing("", "d"))
            .join(""),
        listing("cut: ", "cut")[..9].concat(),
        format!("e: {}\nf: {}\n", &healthy("e")[..90], healthy("localhost")),
        format!(
            "g: {}\n",
            healthy("g").replace("\"schema\":1", "\"schema\":2")
        ),
        format!(
            "h: bash: devagent: command not found\n\
             i: devagent: warning: x\ni: {}\n 3: Killed\n",
            healthy("i")
        ),
    ];
    let roll = read(&text.concat());
    assert_eq!(verdict(&roll), "a b c d f i cut? e? g? h? task3?");
    let reasons = roll
        .unreadable
        .iter()
        .map(|node| &node.reason)
        .collect_vec();
    assert_eq!(
        reasons[1..4],
        [
            "it is cut short",
            "it is from a newer release, with schema 2",
            "bash: devagent: command not found"
        ]
    );
}

#[test]
fn each_of_several_concatenated_files_may_start_with_a_byte_order_mark() {
    let files = [
        format!("a: {}\n", healthy("ubuntu")),
        format!("b: {}\n", healthy("ubuntu")),
        format!("c | CHANGED | rc=0 >>\n{}\n", healthy("ubuntu")),
        listing("", "d").concat(),
    ];
    let roll = read(&files.map(|file| format!("\u{feff}{file}")).concat());
    assert_eq!(verdict(&roll), "a b c d");
    assert_eq!(roll.skipped_count, 0);
}

#[test]
fn a_loss_counts_even_if_no_node_is_named() {
    let report = healthy("b");
    for lost in [
        "bash: line 1: devagent: command not found",
        "ssh: connect to host b port 22: No route to host",
        "Connection closed by 10.0.0.2 port 22",
        "srun: error: b: task 1: Exited with exit code 2",
        "[ERROR]: No inventory",
        "{\"other\": 1}",
        "{",
        &report[..90],
        &report[90..],
        &report.replace("\"b\"", "null"),
        &"x".repeat(2 << 20),
    ] {
        let roll = read(&format!("{}\n{lost}\n", healthy("a")));
        assert_eq!(verdict(&roll), "a in:2?", "{lost:.99}");
    }
    for harmless in [
        "Last login: today",
        "Warning: Permanently added 'a' to the list of known hosts.",
        "devagent: warning: a probe failed",
        "srun: job 5 queued and waiting for resources",
        "Connection to a closed.",
        "--------------------\nWelcome",
    ] {
        let roll = read(&format!("{harmless}\n{}\n", healthy("a")));
        assert_eq!(verdict(&roll), "a", "{harmless}");
    }
}

#[test]
fn no_report_hides_another() {
    let [good, bad] = [healthy("ubuntu"), faulty("ubuntu")];
    for (text, expected) in [
        (
            format!("n1: {bad}\nn2: {good}\nn[3-4]: {good}"),
            "n1! n2 n3 n4",
        ),
        (format!("n1\t{bad}\n[pod/a] {good}"), "n1! [pod/a]"),
        (
            format!("n1: {}\nn2: {}", faulty("n2"), healthy("x")),
            "n1! x",
        ),
        (format!("{bad}\n{good}"), "ubuntu! ubuntu?"),
        (format!("{good}{bad}"), "ubuntu! ubuntu?"),
        (
            format!("n1: {good}\nn1: sh: 1: devagent: not found"),
            "ubuntu n1?",
        ),
        (
            format!("n1: .bashrc: module: command not found\nn1: {good}"),
            "ubuntu",
        ),
        (
            format!("n1: {good}\nn1:\nssh: connect to host n2 port 22: Connection refused"),
            "ubuntu in:3?",
        ),
        (format!("0: {good}\n1: {good}"), "ubuntu"),
        (format!("n1: {good}\nn1: {}", &bad[..90]), "ubuntu n1?"),
    ] {
        assert_eq!(verdict(&read(&text)), expected);
    }
}

#[test]
fn a_report_answers_for_one_of_the_nodes_that_were_asked() {
    let text = format!(
        "10.0.0.1: {}\nroot@b: {}\nc: {}\nalias: {}",
        healthy("a"),
        healthy("x"),
        healthy("d"),
        healthy("E.example")
    );
    let roll = try_read(&text, &["10.0.0.1", "10.0.0.2", "b", "c", "d", "e"]).unwrap();
    assert_eq!(roll.silent, ["10.0.0.2", "d"]);
}

#[test]
fn headers_name_the_nodes_and_are_no_noise() {
    let [good, bad] = [healthy("ubuntu"), faulty("ubuntu")];
    let rule = "-".repeat(15);
    let result =
        serde_json::to_string_pretty(&json!({"changed": true, "rc": 0, "stdout": bad})).unwrap();
    for text in [
        format!(
            "{rule}\nn[1-2] (2)\n{rule}\n{good}\n{rule}\nn3\n{rule}\n{bad}\n\
             clush: n4: exited with exit code 127"
        ),
        format!(
            "[1] 09:13:37 [SUCCESS] n1\n{good}\n\
             [2] 09:13:37 [SUCCESS] root@n2:22\n{good}\n\
             [3] 09:13:37 [FAILURE] n4 Timed out, Killed by signal 9\n\
             [4] 09:13:38 [SUCCESS] n3\n{bad}"
        ),
        format!(
            "n1 | CHANGED | rc=0 >>\n{good}a warning\n\
             [ERROR]: Task failed\nOrigin: <adhoc>\n\n{{'action': 'shell'}}\n\
             n4 | UNREACHABLE! => {{\n    \"msg\": \"no route\",\n    \"unreachable\": true\n}}\n\
             n2 | SUCCESS | rc=0 >>\n{}n3 | CHANGED => {result}",
            listing("", "ubuntu").concat()
        ),
        format!(
            "\x1b[0;33mn1 | CHANGED | rc=0 | (stdout) {good} \
             (stderr) Shared connection closed.\x1b[0m\n\
             n2 | CHANGED | rc=0 | (stdout) {}\n\
             n3 | CHANGED | rc=0 | (stdout) {bad}\n\
             n4 | UNREACHABLE!: no route",
            listing("", "ubuntu").concat().replace("\r\n", "\\n")
        ),
        format!(
            "n1:\n    {good}\nn2:\n{}n3:\n    {bad}\nn4:",
            listing("    ", "ubuntu").concat()
        ),
    ] {
        let roll = read(&text);
        assert_eq!(verdict(&roll), "n1 n2 n3! n4?", "{text:.60}");
        assert_eq!(roll.skipped_count, 0, "{text:.60}");
    }
}

#[test]
fn an_array_may_be_longer_than_a_line_may() {
    let report = healthy("NAME");
    let count = (2 << 20) / report.len();
    let items = (0..count)
        .map(|number| report.replace("NAME", &format!("n{number}")))
        .join(",");
    let compact = format!("[{items}]");
    assert_eq!(read(&compact).reports.len(), count);

    let pair: serde_json::Value =
        serde_json::from_str(&format!("[{},{}]", healthy("a"), faulty("b"))).unwrap();
    let pretty = serde_json::to_string_pretty(&pair).unwrap();
    assert_eq!(
        verdict(&read(&format!("{pretty}\n{}", healthy("c")))),
        "a b! c"
    );
    for (text, cause) in [
        (&pretty[..pretty.len() - 9], "cut short"),
        (&format!("[{report}, null]"), "not a report"),
    ] {
        let error = try_read(text, &[]).err().unwrap();
        assert!(error.to_string().contains(cause));
    }
}

#[test]
fn endless_lines_labels_and_nesting_are_refused() {
    assert!(try_read(&"\n".repeat(2 << 20), &[]).is_err());
    assert!(try_read(&"n[1-200000]: x\n".repeat(99), &[]).is_err());
    assert_eq!(
        verdict(&read(&format!("n1: {}", "{\"a\":".repeat(100_000)))),
        "n1?"
    );
}
