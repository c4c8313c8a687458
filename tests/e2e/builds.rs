//! The manual's build commands, run as they are shown. Each compiles for minutes, so they run only
//! on request.

use devagent_tests::*;

use crate::manual::shown;

/// The commit of the last release.
const RELEASED: &str = "465c8d8f119d04eb77f5450ce606f890ba7af65f";

/// A node with a clone of the last commit, and the caller's variables, which say where crates and
/// packages come from.
fn with_clone() -> Node {
    let mut node = Node::empty();
    for (name, value) in std::env::vars() {
        let is_for_this_build = name.starts_with("CARGO_") && name != "CARGO_HOME";
        if !is_for_this_build {
            node.set(&name, value);
        }
    }
    node.ok("git clone --quiet $CHECKOUT clone");
    node
}

#[track_caller]
fn build(shell: &dyn Shell, line: &str) -> String {
    shell.spawn(line).wait_within(BUILD_TIMEOUT).ok()
}

#[test]
#[ignore = "compiles for minutes"]
fn the_demo_shows_an_inventory_and_an_allocation() {
    let printed = build(
        &with_clone(),
        &format!("cd clone; {}", shown("README.md", "./demo")),
    );
    assert_has(&printed, &["gpu7", "mlx5_7", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
#[ignore = "compiles for minutes"]
fn cargo_installs_a_binary_that_needs_no_checkout() {
    let node = with_clone();
    let install =
        shown("docs/install.md", "cargo install").replace("/path/to/checkout", "$PWD/clone");
    build(
        &node,
        &format!("CARGO_INSTALL_ROOT=$PWD/installed {install}; rm -rf clone"),
    );
    assert_has(
        &node.ok("installed/bin/devagent --demo h100 ls"),
        &["8 GPUs"],
    );
}

#[test]
#[ignore = "compiles for minutes"]
fn pip_installs_the_package_from_a_git_url() {
    let node = with_clone();
    let install =
        shown("docs/python.md", "pip install \"git+").replace("/path/to/checkout", "$PWD/clone");
    build(
        &node,
        &format!("python3 -m venv venv; venv/bin/{install}; rm -rf clone bin"),
    );
    assert_eq!(
        node.ok("DEVAGENT_DEMO=h100 venv/bin/python -c \
                 'import devagent; print(devagent.lease(\"gpu:2\"))'"),
        "<Grant gpu0 gpu1>"
    );
}

#[test]
#[ignore = "compiles for minutes"]
fn the_packages_need_no_glibc_newer_than_rhel_8s() {
    let mut node = with_clone();
    if !tools(&mut node) {
        return;
    }
    build(
        &node,
        &format!(
            "cd clone; {} --arch x86_64",
            shown("docs/install.md", "packaging/build")
        ),
    );
    node.ok("ls clone/target/packages/*-manylinux_2_28_x86_64.whl");
    node.ok("dpkg-deb --extract clone/target/packages/*.deb tree");
    assert_has(
        &node.ok("tree/usr/bin/devagent --demo h100 ls"),
        &["8 GPUs"],
    );
    node.ok("nm tree/usr/bin/devagent | grep devagent_catalog >symbols");
    let newest = node.ok(
        "objdump -T tree/usr/bin/devagent | grep -oP 'GLIBC_2\\.\\K[0-9]+' | sort -n | tail -n 1",
    );
    assert!(
        newest.parse::<u32>().unwrap() <= 28,
        "it needs glibc 2.{newest}"
    );
}

/// `DEVAGENT_RELEASED_BINARY` spares the build.
#[test]
#[ignore = "compiles for minutes"]
fn the_last_release_and_this_one_work_together() {
    let mut node = with_clone();
    match std::env::var("DEVAGENT_RELEASED_BINARY") {
        Ok(binary) => node.ok(&format!("cp {binary} bin/released")),
        Err(_) => build(
            &node,
            &format!(
                "cd clone; git checkout --quiet {RELEASED}; cargo build --locked; \
                 cp target/debug/devagent ../bin/released"
            ),
        ),
    };
    node.add_to_path(&node.path("bin").to_string_lossy());
    node.set("DEVAGENT_DEMO", "h100");
    node.use_socket();
    let work_together = |command: &str| {
        let lease = node.json(&format!("{command} alloc --json gpu:2"))["lease"].clone();
        node.ok(&format!(
            "{command} renew {lease} --ttl 1h; {command} export env --lease {lease}; \
             {command} release {lease}"
        ));
        node.ok(&format!(
            "{command} run gpu rdma -- true; {command} top --once; \
             {command} export gres; {command} ping"
        ));
        node.fails(&format!("{command} alloc gpu0"), 4, &["thesis"]);
        assert_eq!(
            node.json(&format!("{command} ls --json gpu7"))["devices"][0]["health"]["reason"],
            "fan"
        );
        assert_has(&node.ok(&format!("{command} history")), &["fan"]);
    };

    let agent = node.spawn("exec released serve --state-dir state");
    agent.wait_to_say(" serving ");
    node.ok("released alloc gpu0 --note thesis; released cordon gpu7 --reason fan");
    work_together("devagent");
    node.fails("devagent recover", 1, &["older release"]);
    agent.signal(rustix::process::Signal::TERM);
    agent.wait().ok();

    let agent = node.spawn("exec devagent serve --state-dir state");
    agent.wait_to_say(" serving ");
    work_together("released");
}

/// The rig reaches no registry, so both base images are stand-ins: a minimal Debian, and one with
/// this host's Rust.
#[test]
#[ignore = "compiles for minutes, and needs mmdebstrap"]
fn the_containerfile_builds_an_image_that_runs() {
    let node = with_clone();
    node.ok(
        "mkdir -p root/dev; mmdebstrap --variant=minbase bookworm slim.tar
         mmdebstrap --variant=minbase --include=gcc,libc6-dev bookworm rust
         cp -a $(rustc --print sysroot)/{bin,lib} rust/usr/local/; mkdir rust/.cargo
         cargo vendor --locked --manifest-path clone/Cargo.toml $PWD/rust/vendor | \
             sed \"s,$PWD/rust,,\" >rust/.cargo/config.toml
         tar -C rust -cf rust.tar .; rm -r rust",
    );
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    rig.ok(
        "set -- $(awk '/^FROM/ { print $2 }' clone/packaging/Containerfile)
         podman import --change ENV=PATH=/usr/local/bin:/usr/bin rust.tar $1; \
             podman import slim.tar $2",
    );
    // The rig has no network, and may not raise limits as high as Podman does.
    let podman = "podman build --network none --ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
    build(
        &rig,
        &format!(
            "cd clone; {}",
            shown("docs/kubernetes.md", "podman build").replace("podman build", podman)
        ),
    );
    let image = concat!("localhost/devagent:", env!("CARGO_PKG_VERSION"));
    assert_has(
        &rig.ok(&format!("podman run --rm {image} --demo h100 ls")),
        &["8 GPUs"],
    );
}
