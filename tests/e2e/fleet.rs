//! `fleet`: its inputs, its screen, its page, and the summaries in Slurm and Kubernetes.

use devagent_tests::*;
use itertools::Itertools;

use crate::degraded::NARROW_GPU3;

/// Writes `reports`, as clush prints them. n017 has a narrow link, n044 a dead port, and n101 has
/// lost a GPU.
fn with_reports(count: usize) -> Node {
    let usual = report_after(":");
    let narrow_link = report_after(NARROW_GPU3);
    let dead_port = report_after("echo 1: DOWN >root/sys/class/infiniband/mlx5_3/ports/1/state");
    let lost_gpu = report_after("rm root/sys/bus/pci/{devices,drivers/nvidia}/0000:3a:00.0");

    let mut reports = String::new();
    for number in 1..=count {
        let report = match number {
            17 => &narrow_link,
            44 => &dead_port,
            101 => &lost_gpu,
            _ => &usual,
        };
        let name = format!("n{number:03}");
        reports += &format!("{name}: {}\n", report.replace("demo-h100", &name));
    }

    let node = Node::new("h100");
    node.write("reports", reports);
    node
}

/// The report of an h100 machine that a line has changed.
fn report_after(change: &str) -> String {
    Node::new("h100").ok(&format!("{change}; devagent export report"))
}

#[test]
fn three_odd_nodes_of_two_hundred_fit_one_screen() {
    let node = with_reports(200);
    let screen = node.ok("devagent fleet --nodes 'n[001-201]' <reports");
    let lines = [
        "n[001-200]",
        "n017 gpu3 pcie_link x4, usually x16",
        "n044 mlx5_3 unhealthy: port 1 is DOWN",
        "n101 gpu1 count 7, usually 8",
        "n201 it gave no report",
    ];
    assert_has(&screen, &lines);
    assert!(
        screen.lines().count() < 24 && screen.lines().all(|line| line.len() <= 80),
        "{screen}"
    );
    let found = node.json("devagent fleet --json reports");
    assert_eq!(
        found["differences"][0],
        json!({
            "node": "n017",
            "device": "gpu3",
            "fact": "pcie_link",
            "value": "x4",
            "usual": "x16",
        })
    );
    assert_eq!(
        [
            column(&found["differences"], "node"),
            column(&found["faults"], "node")
        ],
        [vec!["n017", "n101"], vec!["n044"]]
    );
    node.fails("devagent fleet --check reports", 1, &[]);
    node.ok("devagent fleet --check --nodes N001.example.com <(head -n 9 reports)");
    node.fails("devagent fleet --nodes 'n[2-' reports", 2, &["hostlist"]);
    node.fails(
        "echo 'ssh: no route' | devagent fleet",
        1,
        &[
            "stdin:1: it is not a report: ssh: no route",
            "no report was read",
        ],
    );
    node.fails("devagent fleet /dev/zero", 1, &["longer than"]);
}

#[test]
fn a_folder_may_hold_reports_listings_and_snapshots() {
    let node = Node::new("h100");
    let named = |name: &str| format!("echo {name} >root/proc/sys/kernel/hostname");
    node.ok(&format!(
        "mkdir all; {}; devagent export report >all/a; {}; devagent ls --json >all/b.json",
        named("a"),
        named("b")
    ));
    node.ok(&format!(
        "{NARROW_GPU3}; devagent snapshot --anonymise all/c.tar.gz; touch all/empty; \
         devagent --demo lab export report --node-name $'x\\e[2J' >all/d"
    ));
    let output = node.run("devagent fleet all");
    assert_has(&output.stderr, &["all/empty: it is empty"]);
    assert_has(
        &output.stdout,
        &["a,b,c", "c gpu3 pcie_link x4", "4 nodes in 2 groups"],
    );
    assert!(!output.stdout.contains('\x1b'));
}

/// Writes the reports `good` and `bad` of two clones.
fn with_clones() -> Node {
    let node = Node::new("h100");
    node.ok("devagent export report >good; \
             echo 1: DOWN >root/sys/class/infiniband/mlx5_3/ports/1/state");
    node.ok("devagent export report >bad");
    node
}

#[test]
fn the_check_finds_a_faulty_clone_however_it_was_saved() {
    let node = with_clones();
    let labelled = "(echo n1: $(<good); echo n2: $(<LAST))";
    let ansible = concat!(
        "python3 -c 'import json; ",
        r#"print(json.dumps({"changed": True, "rc": 0, "stdout": input()}))'"#
    );
    for gather in [
        "mkdir -p all/rack; cp good all/n1.json; cp LAST all/rack/n2".to_owned(),
        "mkdir all; cp good all/n1; touch all/n1.err; gzip <LAST >all/n2.json.gz".to_owned(),
        format!("mkdir all; {ansible} <good >all/n1; {ansible} <LAST >all/n2"),
        format!("{labelled} | split -l 1 --filter gzip >all"),
        format!("{labelled} | sed 's/$/\\r/' | iconv -t utf-16 >all"),
        "echo \"[$(sed s/demo-h100/n1/ good), $(sed s/demo-h100/n2/ LAST)]\" >all".to_owned(),
    ] {
        let check = "devagent fleet --check --nodes 'n[1-2]' all";
        node.ok(&format!(
            "rm -rf all; {}; {check}",
            gather.replace("LAST", "good")
        ));
        node.ok(&format!("rm -r all; {}", gather.replace("LAST", "bad")));
        assert_has(
            &node.fails(check, 1, &[]).stdout,
            &["n2 mlx5_3 unhealthy", "2 nodes in 1 group: 1 faulty"],
        );
    }
    assert_has(&node.ok("gzip <bad | devagent fleet"), &["1 faulty"]);
}

#[test]
fn the_check_fails_for_anything_in_a_folder_that_it_cannot_read() {
    let node = with_clones();
    for (make, reason) in [
        ("touch n2", "its file is empty"),
        ("echo Welcome >n2", "holds no report"),
        ("gzip <n1 | head -c 99 >n2.gz", ""),
        ("gzip <n1 | gzip >n2.gz", "more than once"),
        (
            "head -c 99M /dev/zero | gzip -1 >n2.gz",
            "longer than 64 MiB",
        ),
        (
            "head -c 20M /dev/zero | gzip -1 >z; echo | gzip >>z; cat z z z z z z z >n2.gz; rm z",
            "128 MiB",
        ),
        ("printf '\\xfd7zXZ\\0' >n2", "not with gzip"),
        ("tar czf n2.tgz n1", "snapshot.json"),
        (
            "echo '{\"changed\": false, \"msg\": \"no route\", \"unreachable\": true}' >n2",
            "no route",
        ),
        ("ln -s nowhere n2", "No such file"),
        ("ln -s . n2", "a loop of links"),
        ("mkfifo n2", "neither a file nor a folder"),
        ("mkdir n2", "it is empty"),
        (
            "mkdir -p $(yes n2 | head -n 99 | paste -sd /)",
            "32 folders deep",
        ),
    ] {
        node.ok(&format!(
            "rm -rf all; mkdir all; cp good all/n1; cd all; {make}"
        ));
        node.fails("devagent fleet --check all", 1, &[]);
        let found = node.json("devagent fleet --json all");
        assert_eq!(found["unreadable"][0]["node"], "n2", "{make}");
        assert_has(
            found["unreadable"][0]["reason"].as_str().unwrap(),
            &[reason],
        );
    }
    // Each folder has two links to the next, which makes a million ways to the last.
    node.ok("for n in {1..20}; do mkdir d$n; ln -s ../d$((n+1)) d$n/a; \
             ln -s ../d$((n+1)) d$n/b; done; mkdir d21; cp good d21");
    assert_has(
        &node.ok("devagent fleet --check d1"),
        &["1 node in 1 group"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_page_works_in_a_browser_with_no_network() {
    let mut node = with_reports(10_000);
    if !programs("viewers", &mut node) {
        return;
    }
    node.ok(
        "sed -i 's,port 1 is DOWN,</script><img src=x onerror=document.title=1>,g' reports; \
         devagent fleet reports -o page.html",
    );
    let visit = r#"<script>
        const look = () => `${document.querySelectorAll(".map i").length}:${document.getElementById("details").innerText}`;
        const seen = [look()];
        document.querySelector(".map i").click();
        seen.push(look());
        Object.assign(document.getElementById("filter"), {value: "PCIE"}).dispatchEvent(new Event("input"));
        document.body.textContent = `SEEN ${seen.join("|")}|${look()}|${document.images.length} images`;
    </script>"#;
    node.write("visit.html", node.read("page.html") + visit);
    let dom = node.ok(
        "unshare --net chromium --headless --no-sandbox --user-data-dir=$PWD/browser \
         --dump-dom file://$PWD/visit.html",
    );
    let seen = dom.split_once("<body>SEEN ").unwrap().1;
    assert_has(
        seen,
        &[
            "10000:n044 mlx5_3 unhealthy: &lt;/script&gt;",
            "|10000:n001 like most of its group",
            "|1:n017 gpu3 pcie_link x4",
            "0 images",
        ],
    );
}

#[test]
#[ignore = "needs a rig"]
fn slurm_keeps_the_summaries_of_ten_thousand_nodes() {
    let mut node = Node::new("h100");
    node.use_socket();
    node.configure(&format!("slurm.summary = true\n{FAST}"));
    // Addresses spare Slurm 10,000 failing name look-ups. The rig's network has no route to them.
    let more =
        "echo 'NodeName=c[00001-10000] NodeAddr=198.18.[0-39].[1-250] State=DOWN' >>node.conf
         echo 'PartitionName=made Nodes=ALL' >>node.conf";
    let Some(rig) = crate::slurm::start_with(&node, true, more) else {
        return;
    };
    rig.ok(r#"scontrol update nodename=n1 'extra={"rack": 7}'"#);
    let _agent = rig.serve("");
    let extra = || {
        rig.ok("sinfo -h -N -n n1 -O Extra:600 | head -n 1")
            .trim()
            .to_owned()
    };
    wait_for(true, || extra().contains("devagent"));
    assert!(
        extra().contains(r#""rack":7"#) && extra().len() < 540,
        "{}",
        extra()
    );
    node.write("extra", extra());
    rig.ok(&format!(
        "scontrol update 'nodename=c[00001-09999]' \"extra=$(cat extra)\"; {NARROW_GPU3}"
    ));
    wait_for(true, || extra().contains("gpu3"));
    let found = rig.json("devagent fleet --slurm --json");
    assert_eq!(
        found["differences"],
        json!([
            {"node": "n1", "device": "gpu3", "fact": "pcie_link", "value": "x4", "usual": "x16"},
        ])
    );
    assert_eq!(
        json!([
            found["groups"][0]["nodes"].as_array().unwrap().len(),
            found["silent"]
        ]),
        json!([10_000, ["c10000"]])
    );
    assert_has(
        &rig.ok("devagent fleet --slurm"),
        &["c[00001-10000] its scheduler cannot reach it"],
    );
    assert_has(
        &rig.ok("srun -l -w n1 devagent export report | devagent fleet"),
        &["1 node with 8 NVIDIA H100"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn kubernetes_keeps_the_summaries_of_two_thousand_nodes() {
    let node = crate::kubernetes_plugin::machine("h100", "[kubernetes]\nsummary = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    let summary = || {
        rig.json("kubectl get node rig -o json")["metadata"]["annotations"]["devagent.io/summary"]
            .clone()
    };
    wait_for(true, || summary().is_string());
    let annotations = json!({"devagent.io/summary": summary()});
    let made = |number: u32| {
        let annotations = if number == 2000 {
            json!({})
        } else {
            annotations.clone()
        };
        let metadata = json!({"name": format!("c{number}"), "annotations": annotations});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    };
    node.write("nodes.json", (1..=2000).map(made).join("\n"));
    rig.ok(&format!("kubectl create -f nodes.json; {NARROW_GPU3}"));
    wait_for(true, || summary().as_str().unwrap().contains("gpu3"));
    let found = rig.json("devagent fleet --kubernetes --json");
    assert_eq!(
        json!([column(&found["differences"], "node"), found["silent"]]),
        json!([["rig"], ["c2000"]])
    );
    assert_eq!(
        [&found["groups"][0]["nodes"], &found["down"]].map(|nodes| nodes.as_array().unwrap().len()),
        [2000, 2000]
    );
}
