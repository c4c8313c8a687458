//! Apptainer and enroot.

use devagent_tests::*;

use crate::containers::record_nvidia_libraries;

/// A node with an image whose programs come from a bind of `/usr`.
fn with_apptainer(demo: &str) -> Option<Node> {
    let mut node = Node::new(demo);
    if !programs("hpc", &mut node) {
        return None;
    }
    node.set("HOME", node.path("home").display());
    node.ok("mkdir -p home image/{usr,etc,tmp,dev,proc,sys,var/tmp}; \
                 touch home/mine image/etc/{passwd,group}
         for folder in bin lib lib64; do ln -s usr/$folder image/; done");
    Some(node)
}

/// Runs a line on a host that has the node's device files, and its `/run` if there is one.
fn on_host(node: &Node, line: &str) -> String {
    node.write("line", line);
    node.ok("unshare --user --map-root-user --mount bash -ec '
         for file in null zero random urandom tty; do touch root/dev/$file; \
             mount --bind /dev/$file root/dev/$file; done
         ln -sfn /proc/self/fd root/dev/fd; \
             for at in 0:in 1:out 2:err; do ln -sfn fd/${at%:*} root/dev/std${at#*:}; done
         mkdir -p root/dev/{shm,pts}; mount --bind /dev/pts root/dev/pts; touch root/dev/shm/peer
         if test -d root/run/nvidia; then mount --bind root/run /run; fi
         mount --rbind root/dev /dev; . ./line'")
}

#[test]
#[ignore = "needs a rig"]
fn a_checkpoint_reaches_the_sites_folders() {
    let Some(node) = with_apptainer("hl205") else {
        return;
    };
    let (disk, apps) = (node.path("disk"), node.path("apps"));
    node.ok("mkdir disk apps");
    let binds = format!(
        "bind path = {}:/scratch, {}:/apps\r\nbind path = /dev/accel\r\n",
        disk.display(),
        apps.display()
    );
    node.write(
        "site.conf",
        format!("{binds}mount hostfs = yes\r\nalways use nv = yes\r\n"),
    );
    // The file is where this Apptainer looks by itself, and /mnt is a file system of the host's.
    let site = "mount --bind site.conf $(apptainer buildcfg | sed -n s/^APPTAINER_CONF_FILE=//p); \
                mount --bind apps /mnt";
    let job = "--writable-tmpfs -B /usr image sh -c 'echo saved >/scratch/a; \
               cp /scratch/a /apps/b; cp /apps/b /mnt/c; ls /dev/accel'";
    for launch in [
        "devagent run accel2 -- apptainer exec",
        "devagent run accel2 -- singularity exec --tmpdir /tmp -eS /work --nv",
        "apptainer exec $(devagent export apptainer accel2)",
        "apptainer exec $(devagent alloc --dry-run --format apptainer accel2)",
    ] {
        assert_eq!(
            on_host(&node, &format!("{site}; {launch} {job}")),
            "accel2\naccel_controlD2",
            "{launch}"
        );
        assert_eq!(
            node.ok("cat disk/a apps/{b,c}; rm disk/a apps/{b,c}"),
            "saved\nsaved\nsaved",
            "{launch}"
        );
    }
}

#[test]
fn the_sites_config_decides_what_apptainer_is_told() {
    let node = Node::demo("hl205");
    node.write("bin/apptainer", "#!/bin/sh\necho $*");
    node.write(
        "etc/apptainer/apptainer.conf",
        "bind path = /lustre:/scratch\nalways use nv = yes\nmount tmp = no",
    );
    for line in [
        "devagent run accel2 -- apptainer exec image app",
        "devagent export apptainer accel2",
    ] {
        let options = node.ok(line);
        assert_has(
            &options,
            &["--contain", "--bind /lustre:/scratch:rw", "--no-nv"],
        );
        assert!(!options.contains("/var/tmp"), "{options}");
    }
    for launch in [
        "apptainer exec -eC",
        "env APPTAINER_NO_MOUNT=bind-paths apptainer exec",
    ] {
        assert!(
            !node
                .ok(&format!("devagent run accel2 -- {launch} image app"))
                .contains("/lustre"),
            "{launch}"
        );
    }

    node.write("strict.conf", "user bind control = no");
    let cause = ["strict.conf", "user bind control"];
    node.fails(
        "devagent run accel2 -- apptainer -c strict.conf exec image app",
        125,
        &cause,
    );
    node.fails(
        "APPTAINER_CONFIG_FILE=strict.conf devagent export apptainer",
        3,
        &cause,
    );
    node.fails(
        "APPTAINER_BIND=/dev devagent run accel2 -- apptainer exec image app",
        125,
        &["variable", "accel3-7"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn an_apptainer_container_has_exactly_the_grant_and_its_users_folders() {
    let Some(node) = with_apptainer("h100") else {
        return;
    };
    record_nvidia_libraries(&node);
    // The libraries are bound into /usr, so the image needs one of its own.
    node.ok("mkdir -p image/usr/{lib,lib64} image/host; \
             for folder in bin lib lib64; do ln -sfn host/$folder image/$folder; done");
    node.write(
        "look",
        "cd /dev; echo nvidia[0-9] infiniband/*; \
         echo $CUDA_VISIBLE_DEVICES $NCCL_IB_HCA $NVIDIA_VISIBLE_DEVICES",
    );
    let uuid = node.device("gpu5")["uuid"].as_str().unwrap().to_owned();
    let expected = format!(
        "nvidia4 infiniband/rdma_cm infiniband/uverbs2 infiniband/uverbs3\n\
         {uuid} =mlx5_1:1,mlx5_2:1 void"
    );
    for options in ["", "--cleanenv", "--nv", "--tmpdir /tmp -eS /work --nv"] {
        let line = format!(
            "NVIDIA_VISIBLE_DEVICES=all devagent run gpu5 mlx5_1 mlx5_2 -- \
             apptainer exec {options} -B /usr:/host image sh look"
        );
        assert_eq!(on_host(&node, &line), expected);
    }
    assert_eq!(
        on_host(
            &node,
            "eval apptainer exec $(devagent export apptainer gpu5 mlx5_1 mlx5_2) \
             -B /usr:/host image sh <look"
        ),
        expected
    );

    let rest = "ls ~ /dev/shm; pwd; test $DEVAGENT_LEASE && echo $DEVAGENT_RANK $OMP_PLACES";
    let printed = on_host(
        &node,
        &format!(
            "PMIX_RANK=0 devagent run --bind threads gpu -- \
             apptainer exec -e -B /usr:/host image sh -c '{rest}'"
        ),
    );
    assert_has(
        &printed,
        &[
            "peer",
            "mine",
            node.path("").to_str().unwrap().trim_end_matches('/'),
            "0 cores",
        ],
    );
}

#[test]
fn enroot_gets_the_grant_as_options_and_no_other_device_file() {
    let node = Node::demo("trn1.32xlarge");
    node.write(
        "bin/enroot",
        "#!/bin/sh\necho $* restrict=$ENROOT_RESTRICT_DEV cores=$NEURON_RT_VISIBLE_CORES",
    );
    let line = node.ok("devagent run neuron3 -- enroot start --rw image app");
    let mount =
        "start --mount /dev/neuron3:/dev/neuron3:none:x-create=auto,rbind,rw,nosuid,private --env";
    assert_has(
        &line,
        &[mount, "--env DEVAGENT_LEASE=", "--rw image app restrict=y"],
    );
    // In the container it is the only device, so its cores count from 0 or need no list.
    assert!(
        !line.contains("6-7") && line.matches("--mount").count() == 1,
        "{line}"
    );
    node.fails(
        "devagent run neuron3 -- sh -c 'enroot start image'",
        125,
        &["export enroot", "eval"],
    );
    let script =
        "devagent run neuron3 -- sh -c 'eval enroot start $(devagent export enroot) image'";
    assert_has(&node.ok(script), &["/dev/neuron3", "restrict=y"]);
    assert_has(
        &node.run("devagent run rdma:1 -- enroot start image").stderr,
        &["only the granted NICs"],
    );
}

#[test]
fn enroots_own_hook_is_never_left_to_add_every_gpu() {
    let mut node = Node::new("h100");
    node.set("NVIDIA_VISIBLE_DEVICES", "all");
    node.write(
        "bin/enroot",
        "#!/bin/sh\necho $* hook=$NVIDIA_VISIBLE_DEVICES restrict=$ENROOT_RESTRICT_DEV",
    );
    node.fails(
        "devagent run gpu2 -- enroot start image",
        125,
        &["libraries", "nvidia-container-cli"],
    );

    node.write("bin/nvidia-container-cli", "#!/bin/sh\n");
    let hook = format!(
        "hook={} restrict=y",
        node.device("gpu2")["uuid"].as_str().unwrap()
    );
    for command in [
        "enroot start -e NVIDIA_VISIBLE_DEVICES=all image",
        "env -u ENROOT_RESTRICT_DEV NVIDIA_VISIBLE_DEVICES=all enroot start image",
        "sh -c 'eval enroot start $(devagent export enroot) image'",
    ] {
        let line = node.ok(&format!("devagent run gpu2 -- {command}"));
        assert!(
            line.ends_with(&hook) && !line.contains("=all"),
            "{command}: {line}"
        );
    }

    let cause = ["NVIDIA_VISIBLE_DEVICES=all", "unset it"];
    node.fails("devagent export enroot gpu2", 3, &cause);
    node.fails("devagent alloc --format enroot gpu2", 3, &cause);
    node.fails(
        "CUDA_VISIBLE_DEVICES=2 SLURM_JOB_ID=1 ENROOT_ENVIRON=none \
         $CHECKOUT/packaging/enroot/50-devagent.sh",
        1,
        &cause,
    );
    node.ok("devagent export enroot gpu");
}

#[test]
fn the_enroot_hook_gives_a_container_its_jobs_devices() {
    let node = Node::demo("h100");
    node.write(
        "hooks.d/10-devices.sh",
        "#!/bin/sh\necho restrict=$ENROOT_RESTRICT_DEV",
    );
    let hook = |launch: &str| {
        node.ok(&format!(
            ": >mounts; echo NVIDIA_VISIBLE_DEVICES=all >environ
             export ENROOT_SYSCONF_PATH=$PWD ENROOT_MOUNTS=mounts ENROOT_ENVIRON=environ
             {launch} $CHECKOUT/packaging/enroot/50-devagent.sh; cat mounts environ"
        ))
    };
    let added = hook("devagent run gpu2 --");
    assert_has(
        &added,
        &[
            "restrict=y",
            "/dev/nvidia3 /dev/nvidia3 none x-create",
            "CUDA_VISIBLE_DEVICES=GPU-",
        ],
    );
    assert!(
        !added.contains("/dev/nvidia2") && !added.ends_with("=all"),
        "{added}"
    );
    for launch in [
        "",
        "SLURM_JOB_ID=1 SLURM_GPUS_PER_TASK=1",
        "SLURM_JOB_ID=1 DEVAGENT_DEMO=none",
    ] {
        assert_eq!(hook(launch), "NVIDIA_VISIBLE_DEVICES=all");
    }
}
