//! Machines whose NICs have neighbours, and the reports of a cluster of them.

use serde_json::{Value, json};

use crate::node::Node;
use crate::shell::Shell;

/// Stands for the number of a node's group in a template, and is no other part of a report.
const GROUP: &str = "98765";

impl Node {
    /// Cables the NIC `mlx5_N` to the leaf `rails[N]` of a group, in the machine's `probes.json`.
    pub fn cable(&self, group: &str, rails: &[usize]) {
        let mut neighbours = json!({});
        for (nic, rail) in rails.iter().enumerate() {
            neighbours[format!("mlx5_{nic}")]["1"] = json!({
                "switch": format!("0x0002c903{group:0>6}{rail:02}"),
                "name": format!("su{group}-leaf{rail}"),
                "port": "3",
            });
        }

        let mut probes: Value = serde_json::from_str(&self.read("root/probes.json")).unwrap();
        probes["neighbours"] = neighbours;
        self.write("root/probes.json", probes.to_string());
    }
}

/// What clush prints for the nodes n1 to n`count` of a demo machine. Each `group_size` nodes share
/// their leaves, and their NVLink domain if they have one. The `swapped` nodes have their first two
/// cables the wrong way round.
pub fn cabled_reports(demo: &str, count: usize, group_size: usize, swapped: &[usize]) -> String {
    let node = Node::new(demo);
    let [straight, crossed] = [[0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 2, 3, 4, 5, 6, 7]].map(|rails| {
        node.cable(GROUP, &rails);
        node.ok("devagent export report --node-name NAME")
    });

    let mut reports = String::new();
    for number in 1..=count {
        let template = if swapped.contains(&number) {
            &crossed
        } else {
            &straight
        };
        let group = (number - 1) / group_size;
        let report = template
            .replacen("NAME", &format!("n{number}"), 1)
            .replace(&format!("0{GROUP}"), &format!("{group:06}"))
            .replace(GROUP, &group.to_string())
            .replace(".32766", &format!(".{group}"));
        reports += &format!("n{number}: {report}\n");
    }
    reports
}
