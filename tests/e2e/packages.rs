//! The deb, the rpm and the tarball.

use devagent_tests::*;

#[test]
#[ignore = "needs a rig"]
fn the_three_packages_hold_the_same_files() {
    let mut node = Node::empty();
    if !tools(&mut node) || !programs("python", &mut node) {
        return;
    }
    node.ok("$CHECKOUT/packaging/build --binary $BINARY --out out");
    let files = |list: &str| {
        node.ok(&format!(
            "{list} | sed 's,^[./]*,,; s,vendor-completions,site-functions,' | sort"
        ))
    };
    let tarball = files("tar -tf out/*.tar.gz");
    assert_eq!(
        files("dpkg-deb --fsys-tarfile out/*.deb | tar -t | grep -v '/$'"),
        tarball
    );
    assert_eq!(
        files(
            "rpm --dbpath $PWD/db -qp --qf '[%{FILEMODES:perms} %{FILENAMES}\\n]' out/*.rpm | \
             sed -n 's/^-[^ ]* //p'"
        ),
        tarball
    );
    assert_has(
        &node.ok("rpm --dbpath $PWD/db -qp --requires out/*.rpm"),
        &["libc.so.6"],
    );

    node.ok(
        "python3 -m zipfile -e out/*-manylinux_*.whl wheel; cmp $BINARY wheel/*/scripts/devagent",
    );

    node.ok("mkdir tree; tar -C tree -xf out/*.tar.gz");
    assert_has(
        &node.ok("MANPATH=tree/usr/share/man man devagent-run devagent.toml"),
        &["--bind-cpus", "[[launchers]]"],
    );
    let completion = ". tree/usr/share/bash-completion/completions/devagent; \
                      COMP_WORDS=(devagent ''); COMP_CWORD=1; \
                      _devagent devagent '' devagent; echo ${COMPREPLY[*]}";
    let words = node.ok(&format!("set +eu; {completion}"));
    assert!(
        words.contains("uncordon") && !words.contains("internal"),
        "{words}"
    );
}

#[test]
fn the_shipped_config_is_valid_with_every_line_turned_on() {
    let node = Node::demo("hl205");
    let plain = node.ok("devagent --config $CHECKOUT/packaging/config.toml ls --json");
    assert_eq!(plain, node.ok("devagent ls --json"));
    node.ok("sed 's/^#\\([^#]\\)/\\1/' $CHECKOUT/packaging/config.toml >config.toml");
    assert_eq!(node.device("accel5")["model"], "hl202");
}

#[test]
#[ignore = "needs a rig"]
fn the_packages_install_upgrade_and_go_under_real_systemd() {
    let mut node = Node::empty();
    if !tools(&mut node) || !programs("python", &mut node) || !can_run("vm") {
        return;
    }
    node.use_nvml_stand_in();
    node.ok("mkdir vm; cp nvml.so $CHECKOUT/tests/guest/lib.sh vm/; \
                 cp $CHECKOUT/tests/guest/package.sh vm/run.sh; strip -o small $BINARY
         unset DEVAGENT_NVML_LIBRARY; build=\"$CHECKOUT/packaging/build --binary small\"; \
             $build --out vm/first; $build --release 2 --out vm/second");
    let log = node.ok(&format!(
        "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run vm",
        std::process::id()
    ));
    assert_has(
        &log,
        &[
            "passed the upgrade",
            "passed the hardening",
            "passed the removal",
            "passed the rpm",
            "passed the tarball",
        ],
    );
}
