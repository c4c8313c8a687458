//! `usage` and `job` on a login node, which has the shared folder and nothing else.

use devagent_tests::*;

const EXAMPLE: MadeUpReport<'_> = MadeUpReport::EXAMPLE;

fn login_node(reports: &[MadeUpReport<'_>]) -> Node {
    let node = Node::empty();
    node.configure(&format!("jobs.reports = {:?}", node.path("shared")));
    for report in reports {
        node.write(&path_of(report), report.content());
    }
    node
}

fn path_of(report: &MadeUpReport<'_>) -> String {
    format!("shared/{}/{}", report.month(), report.file_name())
}

fn rows(node: &Node, options: &str) -> Vec<String> {
    let answer = node.json(&format!("devagent usage --json {options}"));
    let rows = answer["rows"].as_array().unwrap().iter();
    rows.map(|row| {
        let name = row["name"].as_str().unwrap();
        format!(
            "{name} {} {} {}",
            row["held_hours"], row["busy_hours"], row["idle_hours"]
        )
    })
    .collect()
}

#[test]
fn the_sums_go_by_user_account_node_and_model_and_by_time() {
    let bobs = MadeUpReport {
        job: "8",
        uid: 1001,
        user: "bob",
        gpus: 8,
        ..EXAMPLE
    };
    let node = login_node(&[
        EXAMPLE,
        MadeUpReport {
            node: "n2",
            ..EXAMPLE
        },
        bobs,
    ]);

    assert_eq!(rows(&node, ""), ["bob 8.0 6.0 2.0", "ada 4.0 3.0 1.0"]);
    assert_eq!(rows(&node, "--by account"), ["physics 12.0 9.0 3.0"]);
    assert_eq!(
        rows(&node, "--by node"),
        ["n1 10.0 7.5 2.5", "n2 2.0 1.5 0.5"]
    );
    node.ok("cp -r shared copy");
    assert_eq!(rows(&node, "shared copy --by model"), ["H100 12.0 9.0 3.0"]);

    let range = "--since 2026-03-01T00:15:00Z --until 2026-03-01T00:45:00Z";
    assert_eq!(rows(&node, range), ["bob 4.0 3.0 1.0", "ada 2.0 1.5 0.5"]);
    assert_eq!(
        node.ok("devagent usage --since 2026-04-01"),
        "No device was held."
    );
    assert_has(
        &node.ok("devagent usage"),
        &["bob 8.0 h 6.0 h 2.0 h 25% 0.800 kWh", "Total 12.0 h"],
    );
    node.fails("devagent usage absent", 1, &["cannot read absent"]);
    node.fails("devagent usage --since 1h --until 2h", 2, &["later than"]);
}

#[test]
fn a_name_stays_text_in_csv_and_on_a_terminal() {
    let account = "=HYPERLINK(\"x\",1)\n\u{1b}[2J";
    let node = login_node(&[MadeUpReport { account, ..EXAMPLE }]);
    assert_eq!(
        node.ok("devagent usage --by account --csv"),
        "name,held_hours,busy_hours,idle_hours,unknown_hours,energy_joules\n\
         \"'=HYPERLINK(\"\"x\"\",1)\\n\\u{1b}[2J\",2.000000,1.500000,0.500000,0.000000,720000.0"
    );
    assert_eq!(node.ok("devagent usage --by account").lines().count(), 2);
}

#[test]
fn a_bad_report_costs_only_itself_and_is_counted_and_named() {
    let reports = ["n1", "cut", "changed", "newer", "pipe", "link"]
        .map(|node| MadeUpReport { node, ..EXAMPLE });
    let node = login_node(&reports);
    let [good, cut, changed, newer, pipe, link] = reports.each_ref().map(path_of);
    node.ok(&format!(
        "truncate -s -200 {cut}; sed -i '3s/gpu1/gpu2/' {changed}; \
         sed -i '1s/:1,/:2,/' {newer}; rm {pipe}; mkfifo {pipe}; ln -sf $PWD/{good} {link}"
    ));

    for command in ["usage", "job 7"] {
        let output = node.run(&format!("devagent {command} --json"));
        assert_has(
            &output.stderr,
            &[
                &format!("{cut}: it is cut short"),
                &format!("{changed}: it is damaged"),
                &format!("{newer}: it has format version 2"),
                &format!("{pipe}: it is not a plain file"),
                &format!("{link}: it is not a plain file"),
                "5 reports could not be read",
            ],
        );
        output.ok();
    }
    assert_eq!(rows(&node, ""), ["ada 2.0 1.5 0.5"]);
    assert_eq!(node.json("devagent usage --json")["unreadable_count"], 5);
    assert_eq!(
        column(&node.json("devagent job 7 --json")["devices"], "node"),
        ["n1"; 2]
    );
}

#[test]
fn a_job_is_joined_from_its_nodes_and_not_with_an_earlier_one_of_its_id() {
    let earlier = MadeUpReport {
        node: "n3",
        start: EXAMPLE.start - 200 * 86_400,
        ..EXAMPLE
    };
    let node = login_node(&[
        EXAMPLE,
        MadeUpReport {
            node: "n2",
            ..EXAMPLE
        },
        earlier,
    ]);

    let job = node.json("devagent job 7 --json");
    assert_eq!(column(&job["devices"], "node"), ["n1", "n1", "n2", "n2"]);
    assert_eq!(job["devices"][3]["mean_busy"], 0.75);
    assert_eq!(job["seconds"].as_f64(), Some(3600.0));
    assert_has(
        &node.run("devagent job 7").stderr,
        &["another job", "2025-08-13"],
    );
    node.fails("devagent job 70", 1, &["70"]);
}

#[test]
fn the_reports_of_the_first_format_still_read() {
    let node = Node::empty();
    node.configure(&format!(
        "jobs.reports = {:?}",
        checkout().join("tests/fixtures/reports-v1")
    ));

    assert_has(
        &node.ok("devagent usage --by account --csv"),
        &[
            "array,0.011462,0.000000,0.010678,0.000783,9614.1",
            "wide,0.023402,0.010107,0.010589,0.002707,18609.2",
        ],
    );
    let devices = node.json("devagent job 1 --json")["devices"].clone();
    assert_eq!(column(&devices, "node"), ["n1", "n1", "n2", "n2"]);
    assert_eq!(column(&devices, "mean_busy"), ["0.9", "0.9", "0.0", "0.0"]);
    assert_eq!(node.json("devagent job 3 --json")["job"], "2_1");
}
