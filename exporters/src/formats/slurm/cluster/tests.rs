use std::sync::Arc;

use devagent_catalog::fleet::{Cable, Cabling, Definition, Network, Report};
use devagent_catalog::{Inventory, Neighbour, Node};
use itertools::Itertools;

use super::*;
use crate::formats::slurm::definition;
use crate::settings::Settings;
use crate::testing::inventory_of;

/// A demo machine with one cable to `switch`, in the NVLink `domain`. Any of these may be empty.
fn node(machine: &str, name: &str, switch: &str, domain: &str) -> Report {
    let inventory = match machine {
        "" => Inventory::new(Node::default(), Vec::new()),
        _ => inventory_of(machine),
    };
    let mut cabling = Cabling::default();
    if !switch.is_empty() {
        cabling.cables.push(Cable {
            device: "mlx5_0".to_owned(),
            slot: None,
            port: 1,
            neighbour: Neighbour {
                switch: switch.to_owned(),
                name: Some(format!("{switch}\nInclude x\\")),
                port: None,
            },
        });
    }
    if !domain.is_empty() {
        cabling.nvlink_domain = Some(domain.to_owned());
    }

    Report {
        node: Some(name.to_owned()),
        cabling: Arc::new(cabling),
        slurm: Some(Arc::new(definition::of(&inventory, &Settings::default()))),
        ..Report::of(&inventory)
    }
}

fn left_out(file: &ClusterFile) -> String {
    file.left_out
        .iter()
        .map(|entry| &entry.node)
        .sorted()
        .join(" ")
}

fn conf(reports: &[Report]) -> ClusterFile {
    topology_conf(reports, &Network::of(reports))
}

#[test]
fn like_nodes_share_their_lines_and_a_node_without_accelerators_has_no_gres() {
    let mut reports = ["n2.example.com", "n1", "n3-ib", "n4-ib"]
        .map(|name| node("h100", name, "", ""))
        .to_vec();
    reports.push(node("", "login", "", ""));

    let nodes = node_lines(&reports);
    assert_eq!(left_out(&nodes), "");
    let lines = nodes.text.lines().collect_vec();
    assert_eq!(lines.len(), 3);
    assert!(lines[1].starts_with("NodeName=login") && !lines[1].contains("Gres"));
    assert!(lines[2].starts_with("NodeName=n[1-2],n3-ib,n4-ib Sockets=2 "));
    assert_eq!(gres_conf(&reports).text.lines().count(), 8);
}

#[test]
fn every_demo_machine_writes_lines_that_are_taken() {
    for machine in devagent_catalog::demo::all() {
        let report = node(machine.name, "n1", "", "");
        let is_defined = matches!(report.slurm.as_deref(), Some(Definition::Lines { .. }));
        assert_eq!(
            gres_conf(&[report]).left_out.is_empty(),
            is_defined,
            "{}",
            machine.name
        );
    }
}

#[test]
fn a_name_or_a_line_that_could_mean_something_else_leaves_its_node_out() {
    let mut reports = [
        "good", "DEFAULT", "a b", "x.one", "x.two", "key", "newline", "old",
    ]
    .map(|name| node("goya", name, "", ""));
    for (index, line) in [(5, "Sockets=2 State=DOWN"), (6, "Feature=a\nProlog=/x")] {
        reports[index].slurm = Some(Arc::new(Definition::Lines {
            node: line.to_owned(),
            devices: Vec::new(),
        }));
    }
    reports[7].slurm = None;

    let file = node_lines(&reports);
    assert_eq!(left_out(&file), "DEFAULT a b key newline old x.one x.two");
    assert_eq!(file.text.lines().count(), 2);
}

#[test]
fn a_switchs_name_stays_in_its_comment() {
    let file = conf(&[node("h100", "n1", "a", ""), node("h100", "n2", "", "")]);
    assert_eq!(left_out(&file), "n2");
    assert_eq!(file.text.lines().nth(1), Some("# a-Include-x"));
    assert_eq!(file.text.lines().count(), 4);
}

#[test]
fn a_tray_without_its_domain_does_not_turn_blocks_into_a_tree() {
    let mut reports = vec![
        node("gb200", "t1", "a", "d.1"),
        node("gb200", "t2", "a", "d.1"),
        node("gb200", "t3", "a", "d 2"),
        node("gb200", "t4", "a", ""),
    ];
    let file = conf(&reports);
    assert_eq!(left_out(&file), "t4");
    assert!(
        file.text.contains("BlockName=nvl-d.1 Nodes=t[1-2]\n"),
        "{file:?}"
    );
    assert!(file.text.ends_with(" Nodes=t3\nBlockSizes=1\n") && !file.text.contains("d 2"));
    assert!(file.warnings[0].contains("that of t3"));

    reports.push(node("", "login", "", ""));
    assert_eq!(left_out(&conf(&reports)), "login t4");
    assert_eq!(conf(&reports).text, file.text);

    reports[4] = node("h100", "n1", "b", "");
    let mixed = conf(&reports);
    assert!(mixed.left_out.is_empty() && !mixed.text.contains("BlockName"));
    let yaml = topology_yaml(&reports, &Network::of(&reports));
    assert_eq!(left_out(&yaml), "t4");
    assert!(yaml.text.starts_with("- topology: default\n"), "{yaml:?}");
    assert!(yaml.text.contains("- topology: nvlink\n"), "{yaml:?}");
}
