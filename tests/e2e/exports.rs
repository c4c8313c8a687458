//! The formats, and the files that they are written to.

use devagent_tests::*;
use itertools::Itertools;

#[test]
fn docker_lists_nics_first_in_numeric_order() {
    let nodes = (0..8)
        .map(|n| format!("/dev/infiniband/uverbs{n}"))
        .chain((0..16).map(|n| format!("/dev/neuron{n}")));
    assert_eq!(
        Node::demo("trn1.32xlarge").ok("devagent export docker"),
        nodes.map(|node| format!("{node}:{node}:rwm")).join("\n")
    );
}

#[test]
fn gres_has_each_sockets_logical_cores_and_links() {
    let node = Node::demo("hl205");
    node.configure("slurm.prefer_groups = false");
    let gres = node.ok("devagent export gres");
    for (line, device) in gres.lines().zip(node.devices()) {
        let cores = if device["numa_node"] == 0 {
            "0-23"
        } else {
            "24-47"
        };
        assert_eq!(
            line,
            format!(
                "Name=npu Type=hl205 MultipleFiles={},{} Cores={cores}",
                device["nodes"][0].as_str().unwrap(),
                device["nodes"][1].as_str().unwrap()
            )
        );
    }
    assert_eq!(
        node.ok("devagent export slurm-dynamic"),
        "Gres=npu:hl205:8 Feature=habana,hl205,gaudi1,infiniband"
    );

    let node = Node::new("h100");
    // A NUMA node that is only part of its socket.
    node.ok("echo 56-69,168-181 >root/sys/bus/pci/devices/0000:9a:00.0/local_cpulist");
    node.configure(
        "[[devices]]\nmatch = 'gpu'\nslots = 2\n\
         [[devices]]\nmatch = 'mlx5_0'\ngres_name = 'hca'\ngres_type = 'ndr'\n",
    );
    let gres = node.ok("devagent export gres --prefix --node-name n7");
    assert_eq!(
        gres.lines().nth(4).unwrap(),
        "NodeName=n7 Name=gpu Type=h100 File=/dev/nvidia5 Cores=56-111 \
         Links=18,18,18,18,-1,18,18,18 Flags=nvidia_gpu_env"
    );
    assert_has(
        &node.ok("devagent export slurm-node"),
        &[
            "GresTypes=gpu,hca,shard,npu,slice",
            "Gres=gpu:h100:8,hca:ndr:1,shard:16",
        ],
    );
}

#[test]
fn an_existing_gres_conf_keeps_its_form_until_it_is_forced() {
    for machine in ["hl205", "trn1.32xlarge"] {
        let mut node = Node::new(machine);
        node.configure("slurm.prefer_groups = false");
        let [old, node_lines] =
            ["gres", "slurm-node"].map(|format| node.ok(&format!("devagent export {format}")));
        node.configure("");
        let new = node.ok("devagent export gres");
        assert!(old.contains("Cores=") && !new.contains("Cores="), "{new}");
        assert_eq!(node.ok("devagent export slurm-node"), node_lines);

        let without_last = old.rsplit_once('\n').unwrap().0;
        node.write("gres.conf", without_last);
        assert_has(
            &node.run("devagent export gres -o gres.conf").stderr,
            &["keeps its form", "--force"],
        );
        assert_eq!(
            node.ok("devagent export gres -o gres.conf --check; cat gres.conf"),
            old
        );

        node.write("gres.conf", without_last);
        node.configure(
            "[[export]]\nformat = 'gres'\npath = 'gres.conf'\n\
             [[export]]\nformat = 'gres'\npath = 'new.conf'",
        );
        let _agent = node.serve();
        wait_for(format!("{old}\n{new}"), || {
            node.ok("cat gres.conf new.conf || true")
        });
        assert!(!node.run("devagent doctor").stdout.contains("stale"));
        assert_eq!(
            node.ok("devagent export gres -o gres.conf --force; cat gres.conf"),
            new
        );
    }
}

#[test]
fn gres_is_never_harmed_without_force() {
    let mut node = Node::new("hl205");
    node.ok("devagent export gres -o gres.conf; cp gres.conf before; rm root/dev/accel/accel7");
    node.fails(
        "devagent export gres -o gres.conf",
        1,
        &["shrink", "--force"],
    );
    node.configure("[[export]]\nformat = 'gres'\npath = 'gres.conf'\n");
    let agent = node.serve();
    agent.wait_to_say("left as it is");
    assert_eq!(
        (
            node.read("gres.conf"),
            node.device("accel0")["owner"].clone()
        ),
        (node.read("before"), json!("slurm"))
    );
    assert_eq!(
        node.ok("devagent export gres -o gres.conf --force; wc -l <gres.conf"),
        "7"
    );

    let node = Node::new("hl205");
    node.fails(
        "mkdir -p bare/sys; devagent --root bare export gres",
        1,
        &["no accelerator"],
    );
    node.fails(
        "rm root/probes.json; devagent export slurm-node",
        1,
        &["model of accel0 could not be read", "gres_type"],
    );
    node.configure("[[devices]]\nmatch = 'habana'\nmodel = 'hl202'\n");
    assert_has(
        &node.ok("devagent export slurm-node"),
        &["Gres=npu:hl202:8"],
    );
}

#[test]
fn a_file_is_replaced_only_when_it_differs_and_keeps_its_mode() {
    let node = Node::demo("h100");
    let identity = || node.ok("stat -c '%i %y %a' list");
    node.ok("devagent export docker -o list; chmod 640 list");
    let before = identity();
    node.ok("devagent export docker -o list; devagent export docker -o list --check");
    assert_eq!(identity(), before);
    let stale = node.fails(
        "devagent export docker gpu -o list --check",
        1,
        &["list is stale"],
    );
    assert_has(&stale.stdout, &["-/dev/infiniband/uverbs0"]);
    node.ok("devagent export docker gpu -o list");
    assert!(identity() != before && identity().ends_with(" 640"));
}

#[test]
fn a_full_disk_leaves_the_old_file_whole() {
    if !is_root() {
        return;
    }
    let script = "mount -t tmpfs -o size=16k tmpfs local; echo old >local/list; \
                      cat /dev/zero >local/fill
        devagent export docker -o local/list; echo $?; cat local/list; ls -A local";
    let output = Node::demo("h100").run(&format!("unshare --mount sh -c '{script}'"));
    assert_has(&output.stderr, &["local/list: No space left"]);
    assert_eq!(output.stdout, "1\nold\nfill\nlist\n");
}

#[test]
#[ignore = "needs a rig"]
fn an_odd_model_name_stays_text_in_every_format() {
    let mut node = Node::demo("h100");
    if !tools(&mut node) {
        return;
    }
    let odd = r#""X-1 \"q\" 'a' [b] $(touch hit)\n#\u001b[31m é""#;
    node.configure(&format!(
        "node.instance_type = {odd}\n[[devices]]\nmatch = 'all'\nmodel = {odd}\n"
    ));
    let loader = |module: &str, call: &str| {
        format!("python3 -c 'import sys, {module}; assert {module}.{call}(sys.stdin.read())'")
    };
    for (formats, check) in [
        (
            "docker-api aws-batch ctest flux json",
            loader("json", "loads"),
        ),
        ("compose pod", loader("yaml", "safe_load")),
        ("flux-config", loader("tomllib", "loads")),
        ("torchx", "python3 -".to_owned()),
        ("env", "sh -e".to_owned()),
        (
            "docker-args",
            "(read -r line; eval set -- \"$line\")".to_owned(),
        ),
        (
            "labels",
            "(! grep -Ev '^devagent.io/[a-z.-]+=[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$')"
                .to_owned(),
        ),
        (
            "gres slurm-node slurm-dynamic docker",
            "(! grep -Ev '^[A-Za-z0-9=/:,_ -]+$')".to_owned(),
        ),
    ] {
        for format in formats.split(' ') {
            node.ok(&format!("devagent export {format} | {check}"));
        }
    }
    assert!(!node.path("hit").exists());
    assert!(
        !node
            .ok("devagent ls; devagent ls --wide; devagent show gpu0; devagent topo")
            .contains('\x1b')
    );
}

#[test]
#[ignore = "needs a rig"]
fn torchx_gives_docker_the_same_devices() {
    let mut node = Node::demo("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    node.write("site-1.dist-info/METADATA", "Name: site\nVersion: 1\n");
    node.write(
        "site-1.dist-info/entry_points.txt",
        "[torchx.named_resources]\ntrn1 = resources:devagent_trn1_32xlarge\n",
    );
    let dry_run = r#"
from torchx import specs
from torchx.schedulers.docker_scheduler import create_scheduler
resource = specs.resource(h="trn1")
assert (resource.cpu, resource.gpu, resource.memMB) == (128, 0, 512 * 983), resource
assert resource.capabilities == {"node.kubernetes.io/instance-type": "trn1.32xlarge"}
app = specs.AppDef("app", [specs.Role("main", "image", entrypoint="true", resource=resource)])
print(*create_scheduler("test").submit_dryrun(app, {}).request.containers[0].kwargs["devices"], sep="\n")
"#;
    node.write("dry_run.py", dry_run);
    assert_eq!(
        node.ok("devagent export torchx -o resources.py; python3 dry_run.py"),
        node.ok("devagent export docker")
    );
}

#[test]
#[ignore = "needs a rig"]
fn aws_batch_fits_botocores_model() {
    let mut node = Node::empty();
    if !tools(&mut node) {
        return;
    }
    let validate = r#"
import json, sys
from botocore import loaders, model, validate
service = model.ServiceModel(loaders.Loader().load_service_model("batch", "service-2"))
properties = json.load(sys.stdin)
validate.validate_parameters(properties, service.shape_for("ContainerProperties"))
print(len(properties["linuxParameters"]["devices"]), properties.get("resourceRequirements"))
"#;
    node.write("check.py", validate);
    assert_eq!(
        node.ok("devagent --demo trn1.32xlarge export aws-batch | python3 check.py"),
        "24 None"
    );
    assert_eq!(
        node.ok("devagent --demo h100 export aws-batch | python3 check.py"),
        "9 [{'type': 'GPU', 'value': '8'}]"
    );
}

#[test]
fn flux_gets_logical_cores_and_gpus() {
    let node = Node::demo("h100");
    let execution = node.json("devagent export flux")["execution"].clone();
    assert_eq!(
        execution["R_lite"],
        json!([{"rank": "0", "children": {"core": "0-111", "gpu": "0-7"}}])
    );
    assert_has(
        &node.ok("devagent export flux-config"),
        &["[[resource.config]] hosts = \"demo-h100\" cores = \"0-111\" gpus = \"0-7\""],
    );
}

#[test]
fn a_pod_asks_for_the_node_less_a_reserve() {
    let node = Node::demo("trn1.32xlarge");
    let output = node.run("devagent export pod");
    assert_has(&output.stderr, &["reserve may be too small"]);
    let limits = concat!(
        r#"limits: aws.amazon.com/neuron: "16" cpu: "128000m" "#,
        r#"memory: "549755M" vpc.amazonaws.com/efa: "8""#
    );
    assert_has(
        &output.stdout,
        &[
            limits,
            r#"cpu: "127900m" memory: "548731M""#,
            r#"node.kubernetes.io/instance-type: "trn1.32xlarge""#,
        ],
    );
    node.configure("[kubernetes]\nreserve_millicpu = 999999\n");
    assert_has(&node.ok("devagent export pod"), &[r#"cpu: "0m""#]);
}

#[test]
fn a_lease_renders_only_its_own_devices() {
    let node = Node::demo("trn1.32xlarge");
    let output = node.run("devagent alloc neuron5 --format docker");
    let lease = output.stderr.lines().last().unwrap();
    assert_eq!(output.stdout, "/dev/neuron5:/dev/neuron5:rwm\n");
    // A container numbers cores from 0, so the host's numbers would be wrong there.
    assert_eq!(
        node.json(&format!("devagent export docker-api --lease {lease}"))["Env"],
        json!(["AWS_NEURON_VISIBLE_DEVICES=5"])
    );
    assert_has(
        &node.ok(&format!("devagent export env --lease {lease}")),
        &["export NEURON_RT_VISIBLE_CORES=10,11"],
    );
    assert!(
        !Node::demo("mi300x")
            .ok("devagent alloc gpu3 rdma --format docker-args")
            .contains("ROCR")
    );
}

#[test]
fn one_cdi_export_leaves_anothers_spec() {
    let mut node = Node::new("h100");
    let both = "devagent.io-gpu.json\ndevagent.io-rdma.json";
    assert_eq!(
        node.ok("devagent export cdi rdma -o a; devagent export cdi gpu -o a; ls a"),
        both
    );

    let rule =
        |select: &str| format!("[[export]]\nformat = 'cdi'\npath = 'b'\nselect = '{select}'\n");
    node.configure(&["gpu0", "rdma", "gpu5"].map(rule).concat());
    let _agent = node.serve();
    node.wait_for_a_round();
    assert_eq!(node.ok("devagent doctor >/dev/null; ls b"), both);
    assert_eq!(
        column(&node.json("cat b/devagent.io-gpu.json")["devices"], "name"),
        ["gpu0", "gpu5", "all"]
    );
}
