//! A cluster's cables: in `fleet`, on its page, in Slurm's files and in Kubernetes' labels.

use devagent_tests::*;

use crate::kubernetes_node::own_node;
use crate::kubernetes_plugin::machine;

const RAILS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// A node of the first group, with the cluster's `reports`.
fn cluster(demo: &str, count: usize, group_size: usize, swapped: &[usize]) -> Node {
    let node = Node::new(demo);
    node.cable("0", &RAILS);
    node.write("reports", cabled_reports(demo, count, group_size, swapped));
    node
}

fn first_leaf(node: &Node) -> String {
    column(
        &node.json("devagent fleet --json reports")["leaves"],
        "name",
    )
    .remove(0)
}

#[test]
fn another_leaf_is_no_difference_and_a_swapped_cable_is() {
    let well = cluster("gb200", 36, 18, &[]);
    assert_has(
        &well.ok("devagent fleet --check reports"),
        &[
            "leaves n[1-18] su0-leaf0, su0-leaf1,",
            "n[19-36] su1-leaf0,",
            "n[19-36] 7f4c1e52-9b0d-4a63-8e21-5d3c6a90b7f8.1",
            "no differences",
        ],
    );

    let node = cluster("h100", 64, 32, &[40]);
    assert_has(
        &node.fails("devagent fleet --check reports", 1, &[]).stdout,
        &[
            "n[33-64] su1-leaf0,",
            "n40 mlx5_0 neighbour su1-leaf1 port 3, usually su1-leaf0 (miscabled: 31 nodes have \
             port 1 of 0000:19:00.0 there)",
            "64 nodes in 1 group: 1 odd",
        ],
    );
    let found = node.json("devagent fleet --json reports");
    assert_eq!(column(&found["miscabled"], "device"), ["mlx5_0", "mlx5_1"]);
    assert_eq!(found["miscabled"][0]["usual_switch"], "0x0002c90300000100");

    let label = format!("devagent.io/leaf-group={}", first_leaf(&node));
    assert_has(&node.ok("devagent export labels"), &[&label]);
}

#[test]
fn the_clusters_files_are_the_nodes_own_exports_folded() {
    let node = cluster("h100", 4, 2, &[]);
    for (format, own) in [("slurm-nodes", "slurm-node"), ("gres", "gres --prefix")] {
        assert_eq!(
            node.ok(&format!("devagent fleet --export {format} reports")),
            node.ok(&format!(
                "devagent export {own} --node-name N | sed 's/=N /=n[1-4] /'"
            ))
        );
    }

    node.ok("devagent ls --json >listing");
    node.configure("[[devices]]\nmatch = 'gpu'\ngres_type = 'hopper'");
    node.ok("devagent export report --node-name own >>reports");
    node.configure("");
    let lines = node.ok("devagent fleet --export slurm-nodes reports listing");
    assert_has(&lines, &["NodeName=demo-h100,n[1-4] ", "Gres=gpu:hopper:8"]);

    node.ok(
        "rm root/sys/bus/pci/{devices,drivers/nvidia}/0000:3a:00.0; \
             devagent export report --node-name short >>reports",
    );
    let written = node.run("devagent fleet --export gres reports");
    assert_has(&written.stderr, &["short: a device is absent"]);
    assert_eq!(written.ok().matches("NodeName=short ").count(), 7);
}

#[test]
fn no_export_leaves_out_a_node_in_silence() {
    let node = cluster("h100", 4, 2, &[]);
    node.ok("echo 'n5: bash: devagent: command not found' >>reports");
    for format in [
        "slurm-nodes",
        "gres",
        "slurm-topology",
        "slurm-topology-yaml",
    ] {
        let line = format!("devagent fleet --export {format} --nodes 'n[1-6]' reports");
        let refused = node.fails(&line, 1, &["n6: it gave no report", "lack 2 nodes: n[5-6]"]);
        assert_eq!(refused.stdout, "");
        assert!(
            node.ok(&format!("{line} --partial"))
                .starts_with("# This file lacks n[5-6].\n")
        );
    }

    node.ok("sed -i /^n5/d reports; devagent --demo h100 export report --node-name n7 >n7");
    node.ok("devagent fleet --export gres reports n7");
    node.fails(
        "devagent fleet --export slurm-topology reports n7",
        1,
        &["n7: none of its switches"],
    );
    node.fails(
        "devagent fleet --export slurm-topology --partial n7",
        1,
        &["no node to write"],
    );
    node.fails("devagent fleet --export gres </dev/null", 1, &[]);
    node.fails("devagent fleet --export gres --json reports", 2, &[]);
}

#[test]
fn a_dynamic_node_names_its_place_only_to_a_slurm_that_takes_it() {
    let conf = |node: &Node, version: &str| {
        node.write("bin/slurmd", format!("#!/bin/sh\necho slurm {version}\n"));
        node.ok("devagent export slurm-dynamic")
    };

    let mut node = cluster("h100", 1, 1, &[]);
    let leaf = first_leaf(&node);
    let old = conf(&node, "24.11.5");
    assert!(old.ends_with("infiniband"), "{old}");
    let new = format!("{old} Topology=default:top:{leaf}");
    assert_eq!(conf(&node, "25.05.0"), new);

    let path = node.path("dynamic");
    node.configure(&format!(
        "[[export]]\nformat = 'slurm-dynamic'\npath = {path:?}"
    ));
    let _agent = node.serve();
    assert_eq!(conf(&node, "25.05.0"), new);
    wait_for(format!("{new}\n"), || node.read("dynamic"));

    let tray = cluster("gb200", 1, 1, &[]);
    let block = "nvl-7f4c1e52-9b0d-4a63-8e21-5d3c6a90b7f8.32766";
    assert!(conf(&tray, "25.11.1").ends_with(&format!(" Topology=default:{block}")));
    tray.configure("slurm.topology = { tree = 'ib', block = 'racks' }");
    let both = format!(" Topology=ib:top:{},racks:{block}", first_leaf(&tray));
    assert!(conf(&tray, "25.11.1").ends_with(&both));
    tray.configure("slurm.topology = {}");
    assert!(!conf(&tray, "25.11.1").contains("Topology"));
}

/// Starts Slurm with the cluster's exported lines, on the node `head`. The other nodes are powered
/// down, so Slurm plans jobs for them without ever reaching one.
fn start_slurm(node: &Node) -> Option<Rig<'_>> {
    if !can_run("slurm") {
        return None;
    }
    node.ok("devagent fleet --export gres reports >gres.conf
         printf '%s\\n' 'NodeName=head CPUs=1' 'NodeName=DEFAULT State=CLOUD' MaxNodeCount=100 \
             {Resume,Suspend}Program=/bin/true SuspendTime=3600 SuspendExcNodes=head >nodes.conf
         devagent fleet --export slurm-nodes reports >>nodes.conf");
    Some(Rig::up_with("slurm", node, "RIG_DEVICES=", "gres.conf nodes.conf").0)
}

/// Has a new controller read one exported topology, and no other.
fn load(rig: &Rig<'_>, format: &str, plugin: &str) {
    let file = if format.ends_with("yaml") {
        "topology.yaml"
    } else {
        "topology.conf"
    };
    rig.ok(&format!(
        "pid=$(</run/rig/slurmctld.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done
         rm -f /etc/slurm/topology.*; sed -i /^TopologyPlugin/d /etc/slurm/slurm.conf
         devagent fleet --export {format} reports >/etc/slurm/{file}
         echo TopologyPlugin=topology/{plugin} >>/etc/slurm/slurm.conf
         setsid slurmctld -D </dev/null >>/var/log/slurmctld.log 2>&1 &
         echo $! >/run/rig/slurmctld.pid
         until scontrol ping; do kill -0 $!; sleep 0.1; done"
    ));
}

/// The nodes that Slurm would give a job.
fn planned(rig: &Rig<'_>, options: &str) -> String {
    let plan = rig.ok(&format!(
        "sbatch --test-only --gres=gpu:4 {options} --wrap true 2>&1"
    ));
    let (_, nodes) = plan
        .split_once(" on nodes ")
        .unwrap_or_else(|| panic!("{plan}"));
    nodes.split(' ').next().unwrap().to_owned()
}

#[test]
#[ignore = "needs a rig"]
fn slurm_loads_the_files_and_keeps_a_job_under_one_leaf() {
    let node = cluster("gb200", 9, 3, &[2]);
    node.ok("sed -i -E 's/n([789])\\b/n\\1-ib/g' reports");
    let Some(rig) = start_slurm(&node) else {
        return;
    };
    // Without a topology, Slurm takes the first free nodes, which are under two leaves.
    let job = "-N3 --exclude n1,n7-ib";
    assert_eq!(planned(&rig, job), "n[2-4]");

    load(&rig, "slurm-topology-tree", "tree");
    assert_has(
        &rig.ok("scontrol show topology"),
        &[&first_leaf(&node), "n7-ib,n8-ib,n9-ib"],
    );
    assert_eq!(planned(&rig, job), "n[4-6]");
    assert_eq!(planned(&rig, "-N6 -w 'n[1-6]'"), "n[1-6]");

    let version = rig.ok("slurmd -V");
    if version.split(' ').next_back() < Some("25.05") {
        assert!(!rig.ok("devagent export slurm-dynamic").contains("Topology"));
        return;
    }
    join(
        &rig,
        "d1",
        "{ tree = 'default' }",
        "Topology=default:top:leaf-",
    );
    for format in ["slurm-topology", "slurm-topology-yaml"] {
        load(&rig, format, "block");
        assert_eq!(planned(&rig, job), "n[4-6]");
        assert_eq!(planned(&rig, "-N6 -w 'n[1-6]'"), "n[1-6]");
    }
    node.ok("sed -i 's/[.]32766/.0/g' root/probes.json");
    join(
        &rig,
        "d2",
        "{ tree = 'leaves', block = 'default' }",
        ",default:nvl-",
    );
}

/// Adds a dynamic node, which must land beside n1 to n3. Slurm refuses a place that it cannot find.
fn join(rig: &Rig<'_>, name: &str, topologies: &str, expected: &str) {
    rig.node
        .configure(&format!("slurm.topology = {topologies}"));
    let conf = rig.ok("devagent export slurm-dynamic");
    assert_has(&conf, &[expected]);
    // gres.conf has no lines for this node, so it gets only its place.
    let place = conf.split(' ').next_back().unwrap();

    rig.ok(&format!(
        "scontrol create NodeName={name} CPUs=4 State=CLOUD {place}"
    ));
    assert_has(
        &rig.ok("scontrol show topology"),
        &[&format!("Nodes={name},n[1-3]")],
    );
    rig.ok(&format!("scontrol delete NodeName={name}"));
}

#[test]
#[ignore = "needs a rig"]
fn a_node_has_each_label_of_kueues_topologies_and_keeps_them_under_a_pod() {
    let mut node = machine("gb200", "rescan = '100ms'\n[kubernetes]\nlabels = true\n");
    node.cable("0", &RAILS);
    node.set(
        "EXAMPLE",
        checkout()
            .join("packaging/kubernetes/examples/kueue-topology.yaml")
            .display(),
    );
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("nvidia.com/gpu", 4);
    let label = |key: &str| own_node(&rig)["metadata"]["labels"][key].clone();
    for key in node.ok("sed -n 's/.*- nodeLabel: //p' $EXAMPLE").lines() {
        wait_for(true, || label(key).is_string());
    }
    let place = || ["devagent.io/leaf-group", "devagent.io/nvlink-domain"].map(label);
    let before = place();

    rig.start_pod("job", json!({"nvidia.com/gpu": 1}));
    wait_for_text("default/job", || rig.ok("devagent ls --json"));
    node.cable("1", &RAILS);
    node.ok("sed -i 's/[.]32766/.1/g' root/probes.json");
    wait_for(true, || label("devagent.io/gpu.clique") != before[1]);
    assert_eq!(place(), before);

    rig.ok("kubectl delete pod job");
    wait_for(true, || {
        place()
            .iter()
            .zip(&before)
            .all(|(new, old)| new.is_string() && new != old)
    });
}

#[test]
#[ignore = "needs a rig"]
fn the_page_draws_the_leaves_with_the_odd_cables_first() {
    let mut node = cluster("h100", 10_000, 32, &[9000]);
    if !programs("viewers", &mut node) {
        return;
    }
    node.ok("sed -i 's,su281-leaf1,</script><img src=x>,g' reports");
    node.ok("devagent fleet reports -o page.html");
    let visit = r##"<script>
        const count = (selector) => document.querySelectorAll(selector).length;
        const seen = [count(".tiles b"), count(".tiles .odd"), count(".grid"), document.querySelector("#network h3").innerText];
        seen.push(...[...document.querySelectorAll(".stray")].map((cell) => cell.title));
        Object.assign(document.getElementById("filter"), {value: "n5000"}).dispatchEvent(new Event("input"));
        document.querySelector(".cells b:not(.faint)").click();
        seen.push(count(".grid"), document.getElementById("details").innerText, `${document.images.length} images`);
        document.body.textContent = `SEEN ${seen.join("|")}`;
    </script>"##;
    node.write("visit.html", node.read("page.html") + visit);
    let dom = node.ok(
        "unshare --net chromium --headless --no-sandbox --user-data-dir=$PWD/browser \
         --dump-dom file://$PWD/visit.html",
    );
    assert_has(
        dom.split_once("<body>SEEN ").unwrap().1,
        &[
            "313|1|12|n8993 to n9024 · 32 · 2 odd cables",
            "n9000: mlx5_1 is on su281-leaf0, and its fellows are on &lt;/script&gt;",
            "|1|n5000 like most of its group",
            "|0 images",
        ],
    );
}
