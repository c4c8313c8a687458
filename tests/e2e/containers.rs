//! Real Docker, Podman and Compose: a container holds exactly the granted nodes.

use devagent_tests::*;
use itertools::Itertools;

const IMAGE: &str = "localhost/busybox:rig";
const LIST: &str = Rig::LIST_NODES;

fn sorted(lines: &str) -> Vec<&str> {
    lines.lines().sorted().collect()
}

/// The driver's files, both under the root and where the engine will look for them.
pub fn install_nvidia_libraries(rig: &Rig<'_>) {
    let folder = "/run/nvidia/driver/usr";
    rig.ok(&format!(
        "for root in root ''; do mkdir -p $root{folder}/{{bin,lib64}}; \
             echo smi >$root{folder}/bin/nvidia-smi
         for name in libcuda libnvidia-ml; do echo $name >$root{folder}/lib64/$name.so.570.86.15; \
             done; done"
    ));
}

/// The driver's libraries under the root alone, for a stand-in of an engine.
pub fn record_nvidia_libraries(node: &Node) {
    node.write(
        "root/run/nvidia/driver/usr/lib64/libcuda.so.570.86.15",
        "libcuda",
    );
}

/// A node whose engines print their arguments. Docker's default runtime is what `DEFAULT_RUNTIME`
/// names.
fn with_stand_ins(demo: &str) -> Node {
    let node = Node::new(demo);
    for program in [
        "docker",
        "podman",
        "docker-compose",
        "podman-compose",
        "apptainer",
    ] {
        node.write(
            &format!("bin/{program}"),
            "#!/bin/sh\ntest $1 = info && echo $DEFAULT_RUNTIME || echo $*",
        );
    }
    node
}

#[test]
fn what_cannot_get_exactly_the_leased_devices_is_refused_before_the_lease() {
    let node = with_stand_ins("hl205");
    node.write(
        "job.sh",
        "#!/usr/bin/env bash\nif true; then\n  docker \\\n run image\nfi\n",
    );
    node.write("bare", "docker run image\n");
    node.write("bin/train", "#!/bin/sh\ndocker run image\n");
    // With every card held, a request that got as far as the ledger would be refused as busy.
    node.alloc("habana:8");
    for (command, way) in [
        ("docker compose up", "export compose --lease"),
        ("docker-compose -f a.yaml run app", "export compose --lease"),
        ("podman-compose up -d", "export compose --lease"),
        ("docker create image", "export docker-args --lease"),
        ("docker start box", "docker run IMAGE"),
        ("docker run --privileged image", "accel0-7"),
        ("docker run --device /dev/accel/accel3 image", "accel3"),
        (
            "podman run --device devagent.io/habana=all image",
            "name those devices in the request",
        ),
        (
            "docker run -e HABANA_VISIBLE_DEVICES=3 image",
            "say in the request",
        ),
        ("docker -H ssh://other.invalid run image", "on this node"),
        (
            "sh -c 'cd /; docker run image'",
            "$(devagent export docker-args)",
        ),
        (
            "sh -c 'docker run $(devagent export docker-args) --gpus all image'",
            "leave it out",
        ),
        ("./job.sh", "--no-script-check"),
        ("./bare", "--no-script-check"),
        ("train", "--no-script-check"),
        ("prlimit --nofile=64 docker run image", "directly in front"),
        ("bash -e job.sh", "directly in front"),
    ] {
        node.fails(&format!("devagent run habana:1 -- {command}"), 125, &[way]);
    }
}

#[test]
fn a_users_variable_does_not_undo_the_leases() {
    let node = with_stand_ins("hl205");
    let module = node.device("accel0")["module_id"].clone();
    let output = node
        .run("devagent run accel0 -- docker run -e HABANA_VISIBLE_MODULES=0,1 -e A=1 image app");
    assert_has(&output.stderr, &["HABANA_VISIBLE_MODULES is replaced"]);
    assert!(output.ok().ends_with(&format!(
        "-e A=1 --env HABANA_VISIBLE_MODULES={module} image app"
    )));

    let node = with_stand_ins("h100");
    record_nvidia_libraries(&node);
    node.ok("devagent run gpu3 -- docker run -e CUDA_VISIBLE_DEVICES=0 image");
    node.fails(
        "devagent run gpu3 -- docker run -e CUDA_VISIBLE_DEVICES=3 image",
        125,
        &["numbered from 0"],
    );
}

#[test]
fn a_harmless_command_runs() {
    let node = with_stand_ins("hl205");
    for (command, printed) in [
        ("-- echo docker run image", "docker run image"),
        (
            "-- sh -c 'echo \"docker compose up\" # docker run image'",
            "docker compose up",
        ),
        ("-- docker compose logs", "compose logs"),
        ("--no-script-check -- sh -c 'docker run redis'", "run redis"),
    ] {
        assert_eq!(
            node.ok(&format!("devagent run habana:1 {command}")),
            printed
        );
    }
    for command in [
        "docker run $(devagent export docker-args) a",
        "devagent run habana:all -- docker run a",
    ] {
        let line = node.ok(&format!("devagent run accel5 -- sh -c '{command}'"));
        assert!(
            line.contains("/dev/accel/accel5") && line.matches("--device").count() == 2,
            "{line}"
        );
    }
}

#[test]
fn a_wish_for_all_gpus_gets_the_leased_ones() {
    let node = with_stand_ins("h100");
    record_nvidia_libraries(&node);
    let options = "--gpus all --runtime nvidia -ite NVIDIA_VISIBLE_DEVICES=all";
    let line = node.ok(&format!(
        "devagent run gpu0 -- docker run {options} image app --gpus 2"
    ));
    assert_has(&line, &["/dev/nvidia1", "NVIDIA_VISIBLE_DEVICES=void"]);
    assert!(
        line.ends_with(" --runtime nvidia -it image app --gpus 2") && !line.contains("all"),
        "{line}"
    );
    // An image's own variable adds no GPU to a container that has leased none.
    assert_has(
        &node.ok("devagent run rdma:1 -- docker run image"),
        &["NVIDIA_VISIBLE_DEVICES=void"],
    );

    let privileged = "devagent run gpu:all -- docker run --privileged image";
    assert_has(&node.ok(privileged), &["--privileged"]);
    node.fails(
        &format!("CUDA_VISIBLE_DEVICES=0,1 {privileged}"),
        125,
        &["gpu2-7"],
    );
}

#[test]
fn a_gpu_is_refused_if_nothing_supplies_its_libraries() {
    let node = with_stand_ins("h100");
    let cause = ["libraries of nvidia driver 570.86.15", "ld.so.conf"];
    for command in [
        "docker run image",
        "podman run image",
        "apptainer exec --nv image app",
    ] {
        node.fails(
            &format!("DEFAULT_RUNTIME=runc devagent run gpu0 -- {command}"),
            125,
            &cause,
        );
    }

    let uuid = node.device("gpu0")["uuid"].as_str().unwrap().to_owned();
    let named = format!("NVIDIA_VISIBLE_DEVICES={uuid} ");
    assert_has(
        &node.ok("DEFAULT_RUNTIME=nvidia devagent run gpu0 -- docker run image"),
        &[&named],
    );
    assert_has(
        &node.ok("devagent run gpu0 -- docker run --runtime=nvidia image"),
        &[&named],
    );
    let narrowed = node.ok("devagent run gpu0 -- docker run --gpus all image");
    assert!(
        narrowed.ends_with(&format!("--gpus=\"device={uuid}\" image")),
        "{narrowed}"
    );
    node.configure("[containers]\ndriver_files = 'vendor-cdi'\n");
    assert_has(
        &node.ok("devagent run gpu0 -- docker run image"),
        &[&format!("nvidia.com/gpu={uuid}")],
    );
}

#[test]
fn an_export_takes_no_count() {
    let node = Node::demo("h100");
    for command in [
        "export docker-args gpu:1",
        "export env gpu:all",
        "ls rdma:2",
    ] {
        node.fails(&format!("devagent {command}"), 2, &["takes no count"]);
    }
}

#[test]
#[ignore = "needs a rig"]
fn every_form_gives_exactly_the_granted_nodes() {
    let mut node = Node::new("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    let whole = rig.ok(&format!(
        "docker run --rm $(devagent export docker | sed 's/^/--device=/') {IMAGE} {LIST}"
    ));
    assert_eq!(whole, rig.ok("devagent export docker | cut -d: -f1"));
    assert_eq!(whole.lines().count(), 24);

    let grant = rig.json("devagent alloc --json neuron:4 efa:2");
    let wanted = grant["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node.as_str().unwrap())
        .sorted()
        .collect_vec();
    let lease = grant["lease"].as_str().unwrap();
    let export = |format: &str| format!("devagent export {format} --lease {lease}");
    node.write(
        "compose.yaml",
        format!("services: {{app: {{image: '{IMAGE}', network_mode: none}}}}"),
    );
    let mut body = rig.json(&export("docker-api"));
    body["Image"] = json!(IMAGE);
    body["HostConfig"]["NetworkMode"] = json!("none");
    node.write("body.json", body.to_string());
    let api = "curl -fsS --unix-socket /run/docker.sock -H Content-Type:application/json \
               -o /dev/null http://engine/containers";
    for line in [
        format!(
            "docker run --rm $({}) {IMAGE} {LIST}",
            export("docker-args")
        ),
        format!(
            "podman run --rm $({}) {IMAGE} {LIST}",
            export("docker-args")
        ),
        format!(
            "{} -o devices.yaml; \
             docker-compose -p test -f compose.yaml -f devices.yaml run --rm -T app {LIST}",
            export("compose")
        ),
        format!(
            "DEVAGENT_LEASE={lease} devagent run --join {lease} -- docker run --rm {IMAGE} {LIST}"
        ),
        format!(
            "{api}/create?name=raw -d @body.json; {api}/raw/start -X POST; docker exec raw {LIST}"
        ),
        format!(
            "{} -o /etc/cdi; \
             docker run --rm --device=devagent.io/{{neuron,rdma}}={lease} {IMAGE} {LIST}",
            export("cdi")
        ),
    ] {
        assert_eq!(sorted(&rig.ok(&line)), wanted, "{line}");
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_grant_carries_what_makes_the_devices_work() {
    let mut node = Node::new("h100");
    node.use_socket();
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    node.ok("chgrp 44 root/dev/nvidia2; chmod 660 root/dev/nvidia2");
    install_nvidia_libraries(&rig);
    node.configure(&format!(
        "{FAST}[[export]]\nformat = 'cdi'\npath = '/var/run/cdi'\n"
    ));
    let _agent = rig.serve("");

    let facts = "sh -ec 'test -w /dev/nvidia2; cat /usr/lib64/libcuda.so.1 /usr/bin/nvidia-smi; \
                 env; id -G; grep CapBnd /proc/self/status; ls /dev /dev/infiniband'";
    let seen = rig.ok(&format!(
        "devagent run gpu3 rdma -- docker run --rm --user 1000 {IMAGE} {facts}"
    ));
    assert_has(
        &seen,
        &[
            "libcuda smi",
            "NVIDIA_VISIBLE_DEVICES=void",
            "NCCL_IB_HCA==mlx5_3:1",
            " 44 ",
            "nvidia-uvm",
            "nvidiactl",
            "rdma_cm uverbs4",
        ],
    );
    let (_, rest) = seen.split_once("CapBnd:").unwrap();
    let mask = rest.split_whitespace().next().unwrap();
    let capabilities = u64::from_str_radix(mask, 16).unwrap();
    assert!(
        capabilities >> 14 & 1 == 1 && !seen.contains("issm"),
        "no IPC_LOCK, or an issm node: {seen}"
    );

    for engine in ["docker", "podman"] {
        let seen = rig.ok(&format!(
            "devagent run gpu3 -- {engine} run --rm --gpus all {IMAGE} {LIST}"
        ));
        assert_eq!(
            seen.lines()
                .filter(|node| node.ends_with(char::is_numeric))
                .collect_vec(),
            ["/dev/nvidia2"]
        );
        let seen = rig.ok(&format!(
            "{engine} run --rm --device devagent.io/gpu=gpu0 \
             --device devagent.io/gpu=gpu3 {IMAGE} {LIST}"
        ));
        assert_eq!(
            seen.lines()
                .filter(|node| node.ends_with(char::is_numeric))
                .collect_vec(),
            ["/dev/nvidia1", "/dev/nvidia2"]
        );
        assert_eq!(
            rig.ok(&format!(
                "{engine} run --rm \
                 --device devagent.io/gpu=all {IMAGE} cat /usr/lib/libnvidia-ml.so.1"
            )),
            "libnvidia-ml"
        );
    }
    // A driver update.
    node.ok(
        "cd root; for f in run/nvidia/driver/usr/lib64/*; do mv $f ${f%570*}580.1; done; \
         echo 580.1 >sys/module/nvidia/version; touch dev/new",
    );
    wait_for(true, || {
        rig.ok("cat /var/run/cdi/devagent.io-gpu.json")
            .contains("libcuda.so.580.1")
    });
    node.configure("[containers]\ndriver_files = 'vendor-cdi'\n");
    wait_for(true, || {
        rig.ok("devagent export docker-args gpu0")
            .contains("--device nvidia.com/gpu=GPU-")
    });
}

#[test]
#[ignore = "needs a rig"]
fn a_lease_lasts_as_long_as_its_container() {
    let node = Node::new("hl205");
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    let leases = || {
        rig.json("devagent leases --json")["leases"]
            .as_array()
            .unwrap()
            .len()
    };
    for engine in ["docker", "podman"] {
        rig.ok(&format!(
            "devagent run habana:4 -- {engine} run -d --name detached {IMAGE}"
        ));
        assert_eq!(
            rig.ok(&format!("{engine} exec detached {LIST}"))
                .lines()
                .count(),
            8
        );
        let client = rig.spawn(&format!(
            "echo $$ >client.pid; exec devagent run habana:4 -- \
             {engine} run --name attached {IMAGE} sh -c 'echo up; sleep 600'"
        ));
        client.wait_to_say("up\n");
        rig.ok("kill -KILL $(cat client.pid)");
        client.wait();
        assert_eq!(leases(), 2);
        rig.fails(
            &format!("devagent run habana:2 -- {engine} run --name refused {IMAGE}"),
            125,
            &["held by"],
        );
        assert_eq!(
            sorted(&rig.ok(&format!("{engine} ps -a --format '{{{{.Names}}}}'"))),
            ["attached", "detached"]
        );
        rig.ok(&format!("{engine} kill attached detached"));
        wait_for(0, leases);
    }
}

#[test]
#[ignore = "needs a rig"]
fn an_intel_container_has_the_links_of_its_own_gpus_only() {
    let mut node = Node::new("intel-xe");
    node.ok("mkdir root/dev/dri/by-path; cd root/dev/dri/by-path; \
             ln -s ../renderD129 pci-0000:03:00.0-render; \
             ln -s ../renderD130 pci-0000:08:00.0-render");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    rig.ok("devagent export cdi -o /var/run/cdi; devagent export compose gpu1 -o gpu.yaml");
    node.write(
        "app.yaml",
        "services: {app: {image: 'localhost/busybox:rig', network_mode: none}}",
    );
    for engine in [
        "devagent run gpu1 -- docker run --rm localhost/busybox:rig",
        "devagent run gpu1 -- podman run --rm localhost/busybox:rig",
        "podman run --rm --device devagent.io/gpu=gpu1 localhost/busybox:rig",
        "docker-compose -p app -f app.yaml -f gpu.yaml run --rm -T app",
    ] {
        // No driver is behind a demo's device file, so an open that is allowed gets as far as "no
        // such device".
        let said = rig.ok(&format!(
            "{engine} sh -c 'cat /dev/dri/by-path/* 2>&1 || true'"
        ));
        assert_eq!(
            said,
            "cat: can't open '/dev/dri/by-path/pci-0000:03:00.0-render': No such device or address",
            "{engine}"
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_container_that_starts_again_keeps_its_lease() {
    let mut node = Node::new("hl205");
    node.use_socket();
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    let _agent = rig.serve("");
    // It fails at once, and Docker waits twice as long before each start.
    rig.ok(&format!(
        "devagent run habana:8 -- docker run -d --name box --restart always {IMAGE} false"
    ));
    wait_for(true, || {
        rig.fails("devagent alloc habana", 4, &[]);
        rig.ok("docker inspect -f {{.RestartCount}} box")
            .parse::<u32>()
            .unwrap()
            > 6
    });
    rig.ok("docker rm -f box; devagent run --wait habana:8 -- true");

    for engine in ["docker", "podman"] {
        rig.ok(&format!(
            "devagent run habana:8 -- {engine} run -d --name box {IMAGE} sleep 600"
        ));
        let mut restarts = rig.spawn(&format!(
            "for _ in 1 2 3; do {engine} restart -t 0 box; done"
        ));
        while restarts.is_running() {
            rig.fails("devagent alloc habana", 4, &[]);
        }
        restarts.wait().ok();
        rig.fails("devagent alloc habana", 4, &[]);
        rig.ok(&format!(
            "{engine} stop -t 0 box; devagent run --wait habana:8 -- true"
        ));
    }
}
