#!/usr/bin/env bash
# Breaks the stand-in GPUs of `vm run-gpus` in each way that a kernel can tell of, under the shipped unit. It prints
# "passed" or "FAILED" for each check, and goes on after a failure. The guest reboots once, and runs this again.
#
# gpu0 to gpu2 share a switch. Each of the others has a root port to itself.
# shellcheck source=lib.sh
. ./lib.sh
# shellcheck source=gpus.sh
. ./gpus.sh

EXPECT_TIMEOUT=${EXPECT_TIMEOUT:-45}
REBOOTED=/var/lib/rebooted

qemu() { printf '%s\r' "$*" >&7; }
gpus_in() { devagent --root "$1" ls --json | describe; }
is_usable() { expect "^$1 healthy( warning:errors)?$" gpus; }
count_healthy() { gpus | grep -c '^gpu. healthy$'; }
count_faults() { devagent history --type fault --json | grep -c "$1"; }

# set_slot_power GPU on|off: writes the upper byte of Slot Control in the GPU's root port, behind the kernel's back.
set_slot_power() {
    local byte='\x01'
    [[ $2 == on ]] || byte='\x05'
    printf '%b' "$byte" | dd of="$(folder_of "$1")/../config" bs=1 seek=$((0x6d)) conv=notrunc status=none
}

# start_node REPEATS
start_node() {
    # This comes first, since the port and the monitor would echo each other.
    stty -F /dev/ttyS2 raw -echo
    exec 7<>/dev/ttyS2
    cat <&7 >>monitor.log &
    qemu ''
    add_gpus

    mkdir -p /etc/devagent
    cat >/etc/devagent/config.toml <<END
health = { poll = "500ms", rescan = "1day", recovery = "500ms", repeats = $1 }
nvidia = { nvml = false }
END
    install devagent /usr/bin/
    cp devagent.service /etc/systemd/system/
    systemctl daemon-reload
    systemctl start devagent
}

a_well_node() {
    expect '^6$' count_healthy
    [[ $(devagent doctor) != *CAP_SYSLOG* ]]
}

a_reset() {
    echo 1 >"$(folder_of gpu3)/reset"
    expect '^gpu3 healthy$' gpus
    [[ $(count_faults off-bus) == 0 ]]
}

# The log is read in order, so the user's line has been judged once the driver's has.
an_xid_and_a_users_copy() {
    echo '<4>NVRM: Xid (PCI:0000:06:00): 79, pid=1, name=sh, GPU has fallen off the bus.' >/dev/kmsg
    raise_xid gpu4 79 GPU has fallen off the bus.
    expect '^gpu4 unhealthy xid-79:reboot$' gpus
    expect '^gpu3 healthy$' gpus
}

an_xid_while_the_agent_is_down() {
    devagent forget gpu4
    expect '^gpu4 healthy$' gpus
    systemctl stop devagent
    raise_xid gpu5 79 GPU has fallen off the bus.
    systemctl start devagent
    expect '^gpu5 unhealthy xid-79:reboot$' gpus
}

a_restart_replays_nothing() {
    expect '^gpu4 healthy$' gpus
    expect '^2$' count_faults xid-79
}

# The kernel says that the recovery has failed, since the driver has no handler.
a_non_fatal_error() {
    qemu pcie_aer_inject_error gpu3 POISON_TLP
    expect '00:13.0: AER: device recovery failed' dmesg
    expect '^gpu3 healthy warning:errors$' gpus
    [[ $(count_faults pcie-fatal) == 0 ]]
}

a_fatal_error() {
    qemu pcie_aer_inject_error gpu0 MALF_TLP
    expect '^gpu0 unhealthy.* pcie-fatal:re(set|boot)' gpus
    expect '02:00.0: AER: device recovery failed' dmesg
    is_usable gpu1
    is_usable gpu2
}

a_fatal_error_on_a_switch_port() {
    qemu pcie_aer_inject_error port1 DLP
    expect '^gpu1 unhealthy.* pcie-fatal:re(set|boot)' gpus
    expect '02:01.0: AER: device recovery failed' dmesg
    is_usable gpu2
    devagent snapshot /tmp/snapshot.tgz
    expect '^gpu1 unhealthy.* pcie-fatal:' gpus_in /tmp/snapshot.tgz
    devagent forget gpu1
    is_usable gpu1
}

a_fatal_error_that_the_driver_recovers_from() {
    echo 1 >"$(folder_of gpu3)/recovers"
    qemu pcie_aer_inject_error gpu3 DLP
    expect '00:13.0: AER: device recovery successful' dmesg
    is_usable gpu3
    systemctl restart devagent
    is_usable gpu3
}

a_card_off_the_bus() {
    set_slot_power gpu4 off
    expect '^gpu4 unhealthy.* off-bus:reboot' gpus
    set_slot_power gpu4 on
    expect '^gpu4 healthy$' gpus
}

# This comes after the errors, since QEMU delivers none for a card that it has added.
hot_removal_and_return() {
    qemu device_del gpu2
    expect '^gpu2 missing' gpus
    qemu device_add virtio-rng-pci,id=gpu2,bus=port2,aer=on
    expect '^virtio' ls "$(folder_of gpu2)"
    bind_gpus
    is_usable gpu2
}

# With no right to the log, the uevent alone tells which of the switch's cards has failed.
a_fatal_error_with_no_log() {
    mkdir /run/systemd/system/devagent.service.d
    printf '[Service]\nCapabilityBoundingSet=~CAP_SYSLOG\n' >/run/systemd/system/devagent.service.d/deaf.conf
    systemctl daemon-reload
    systemctl restart devagent
    qemu pcie_aer_inject_error gpu2 MALF_TLP
    expect '02:02.0: AER: device recovery failed' dmesg
    expect '^gpu2 unhealthy.* pcie-fatal:reboot' gpus
    expect CAP_SYSLOG devagent doctor
    is_usable gpu1

    rm -r /run/systemd/system/devagent.service.d
    systemctl daemon-reload
    systemctl restart devagent
    devagent forget gpu2
}

a_reboot_clears_the_xid_and_keeps_a_cordon() {
    expect '^gpu5 healthy$' gpus
    expect '^gpu0 healthy$' gpus
    expect '^gpu3 cordoned' gpus
}

the_xid_before_the_reboot_counts_as_a_repeat() {
    raise_xid gpu5 79 GPU has fallen off the bus.
    expect '^gpu5 unhealthy.* repeats:' gpus
}

if [[ -e $REBOOTED ]]; then
    start_node 2
    check a_reboot_clears_the_xid_and_keeps_a_cordon the_xid_before_the_reboot_counts_as_a_repeat
    echo "ran to the end"
    exit
fi

start_node 3
check a_well_node a_reset an_xid_and_a_users_copy an_xid_while_the_agent_is_down a_restart_replays_nothing \
    a_non_fatal_error a_fatal_error a_fatal_error_on_a_switch_port a_fatal_error_that_the_driver_recovers_from \
    a_card_off_the_bus a_fatal_error_with_no_log hot_removal_and_return
devagent cordon gpu3 --reason "for the reboot"
journalctl --no-pager --unit devagent >agent.log
systemctl stop devagent
touch $REBOOTED
# An orderly reboot would stop this script's unit, and that powers the guest off.
systemctl reboot --force
sleep infinity
