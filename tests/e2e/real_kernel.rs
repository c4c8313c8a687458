//! Xids, PCIe errors, lost cards, repairs and reboots, on a real kernel with stand-in GPUs.

use devagent_tests::*;

#[test]
#[ignore = "needs a rig"]
fn each_fault_that_a_real_kernel_tells_of_is_judged_rightly() {
    if !can_run("vm") {
        return;
    }
    let node = Node::empty();
    node.ok("mkdir vm; strip -o vm/devagent $BINARY
         cp $CHECKOUT/tests/guest/{lib,gpus}.sh $CHECKOUT/packaging/systemd/devagent.service vm/
         cp $CHECKOUT/tests/guest/faults.sh vm/run.sh");

    let log = node.ok(&format!(
        "RIG_OWNER={} VM_TIMEOUT=850 $CHECKOUT/tests/rigs/vm run-gpus vm",
        std::process::id()
    ));
    assert!(!log.contains("FAILED"), "{log}");
    assert_has(&log, &["passed a_well_node", "ran to the end"]);
}

#[test]
#[ignore = "needs a rig"]
fn repairs_reset_and_reboot_a_real_kernel_with_and_without_slurm() {
    if !can_run("vm") || !can_run("slurm") {
        return;
    }
    let node = Node::empty();
    node.ok("mkdir vm; strip -o vm/devagent $BINARY
         cp $CHECKOUT/tests/guest/{lib,gpus}.sh $CHECKOUT/packaging/systemd/devagent* vm/
         cp $CHECKOUT/tests/guest/repair.sh vm/run.sh
         $CHECKOUT/tests/guest/pack-slurm vm/slurm.tar");

    let log = node.ok(&format!(
        "RIG_OWNER={} VM_TIMEOUT=850 $CHECKOUT/tests/rigs/vm run-gpus vm",
        std::process::id()
    ));
    assert!(!log.contains("FAILED"), "{log}");
    assert_has(&log, &["passed the_node_ends_idle_and_tested"]);
}

#[test]
#[ignore = "needs a rig"]
fn config_space_is_read_as_lspci_reads_it_and_doctors_commands_mend_it() {
    if !can_run("vm") {
        return;
    }
    let node = Node::empty();
    node.ok("mkdir vm; strip -o vm/devagent $BINARY
         cp $CHECKOUT/tests/guest/{lib,gpus}.sh vm/
         cp $CHECKOUT/tests/guest/config-space.sh vm/run.sh
         tar -cf vm/pciutils.tar /usr/bin/{lspci,setpci} /usr/lib/*/libpci.so.*");

    let log = node.ok(&format!(
        "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run-gpus vm",
        std::process::id()
    ));
    assert_has(&log, &["passed acs", "passed read_request"]);
}
