#!/usr/bin/env bash
# Repairs the stand-in GPUs of `vm run-gpus` under the shipped units: first on a plain node, and then under Slurm. The
# agent has the guest rebooted twice, and each boot runs this again. It prints "passed" or "FAILED" for each check.
# shellcheck source=lib.sh
. ./lib.sh
# shellcheck source=gpus.sh
. ./gpus.sh

BOOTS=/var/lib/boots

resets_of() { cat "$(folder_of "$1")/resets"; }
plan() { devagent repair --dry-run --json | jq -r '.repairs[].reason'; }
outcomes() { devagent history "$1" --type repair --json | jq -r '[.events[].repair.outcome] | join(" ")'; }
node_state() { sinfo --noheader --format '%t %E'; }

# configure ALLOW: a test fails while /run/broken exists, which a reboot cures, or /var/lib/broken, which nothing does.
configure() {
    mkdir -p /etc/devagent
    cat >/etc/devagent/config.toml <<END
health = { poll = "1s", rescan = "1day", recovery = "500ms" }
nvidia = { nvml = false }
repair = { allow = [$1] }
tests = [{ name = "burn", match = "gpu", run = ["/bin/sh", "-c", "test ! -e /run/broken -a ! -e /var/lib/broken"] }]
END
}

start_node() {
    # An orderly reboot stops this script's unit, which would power the guest off.
    mkdir -p /run/systemd/system/rig.service.d
    printf '[Unit]\nSuccessAction=none\nFailureAction=none\n' >/run/systemd/system/rig.service.d/reboot.conf
    add_gpus
    [[ -e /usr/bin/devagent ]] || install devagent /usr/bin/
    cp devagent*.{service,socket} /etc/systemd/system/
    systemctl daemon-reload
    systemctl start devagent
}

install_slurm() {
    tar -C / --skip-old-files --no-same-owner -xf slurm.tar
    mkdir -p /etc/{munge,slurm} /var/lib/{munge,slurmctld,slurmd}
    mungekey --create
    echo '127.0.0.1 localhost guest' >/etc/hosts
    printf '#!/bin/sh\nexec /usr/bin/systemctl reboot\n' | install /dev/stdin /usr/local/sbin/reboot-node
    devagent export gres | sed 's/ Cores=[^ ]*//' >/etc/slurm/gres.conf
    cat >/etc/slurm/slurm.conf <<END
ClusterName=guest
SlurmctldHost=guest
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
SelectType=select/cons_tres
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MailProg=/bin/true
RebootProgram=/usr/local/sbin/reboot-node
GresTypes=gpu
NodeName=guest CPUs=2 $(devagent export slurm-node | grep -o 'Gres=[^ ]*')
PartitionName=all Nodes=ALL Default=YES
END
}

start_slurm() {
    ip address add 127.0.0.2/8 dev lo # Slurm's name look-ups ignore 127.0.0.1
    mkdir -p /run/munge
    systemd-run --quiet --unit munged munged --foreground --force --log-file /run/munge/log
    expect socket ls /run/munge
    systemd-run --quiet --unit slurmctld --property After=munged.service slurmctld -D
    expect UP scontrol ping
    systemd-run --quiet --unit slurmd --property Delegate=yes slurmd -D
}

# The agent is to have the guest rebooted meanwhile.
await_reboot() {
    sleep 150
    echo "FAILED to reboot: $(plan)"
    journalctl --no-pager --lines 60
    systemctl poweroff --force
}

nothing_is_done_by_default() {
    raise_xid gpu3 48 An uncorrectable error.
    expect '^gpu3 unhealthy xid-48:reset$' gpus
    [[ $(resets_of gpu3) == 0 ]]
}

a_person_has_it_reset_once_nothing_has_it_open() {
    local opener command
    # No driver is behind the file, so it can only be opened as a path.
    python3 -c 'import os, time; os.open("/dev/nvidia6", os.O_PATH); time.sleep(600)' &
    opener=$!
    expect nvidia6 ls -l /proc/$opener/fd
    devagent repair --json >repair.json 2>progress &
    command=$!
    expect "pid $opener has gpu3 open" cat progress
    [[ $(resets_of gpu3) == 0 ]]

    kill $opener
    wait $command
    expect '^reset test repaired$' jq -r '.repairs[0] | .steps + [.outcome] | join(" ")' repair.json
    expect '^gpu3 healthy$' gpus
    [[ $(resets_of gpu3) == 1 && $(resets_of gpu4) == 0 ]]
}

the_agent_has_gained_no_capability() {
    [[ $(systemctl show --value --property CapabilityBoundingSet devagent) != *cap_sys_@(admin|boot)* ]]
    [[ $(stat -c '%U %a' /run/devagent/repair.sock) == 'root 600' ]]
    expect 'Started devagent-repair@' journalctl --boot --no-pager
}

a_reboot_waits_for_leases_batch_systems_and_logins() {
    local lease daemon
    lease=$(devagent alloc gpu0 --ttl 1h --json | jq -r .lease)
    cp /bin/sleep /tmp/pbs_mom
    /tmp/pbs_mom 600 &
    daemon=$!
    mkdir -p /run/systemd/sessions
    echo CLASS=user >/run/systemd/sessions/c1

    touch /var/lib/broken
    configure '"reset", "reboot"'
    raise_xid gpu4 48 An uncorrectable error.
    expect "waits: lease $lease holds gpu0" plan
    [[ $(resets_of gpu4) == 1 ]]
    expect '^gpu5 cordoned$' gpus
    devagent release "$lease"
    expect 'waits: pbs_mom is running' plan
    kill $daemon
    expect 'waits: somebody is logged in' plan
}

a_card_that_nothing_cures_is_given_up() {
    expect '^resetting rebooting failed$' outcomes gpu4
    expect '^gpu4 unhealthy.* repair-failed:inspect' gpus
    expect '^gpu5 healthy$' gpus
    [[ $(resets_of gpu4) == 0 ]]
    expect 'repair-failed' sh -c 'tar -xzOf /var/lib/devagent/tickets/*.tar.gz --wildcards "*/summary.txt"'
    devagent ls
    rm /var/lib/broken
    devagent forget gpu4
}

a_fault_under_a_job_waits_for_the_job() {
    expect '^idle none$' node_state
    sbatch --gres=gpu:6 --output /dev/null --wrap 'until [ -e /run/done ]; do sleep 1; done'
    expect 'job 1' devagent show gpu5
    touch /run/broken
    raise_xid gpu5 48 An uncorrectable error.
    expect '^drng devagent: gpu5' node_state
    expect 'waits: job 1 holds gpu5' plan
    [[ $(resets_of gpu5) == 0 ]]
}

the_node_ends_idle_and_tested() {
    expect '^resetting rebooting repaired$' outcomes gpu5
    expect '^idle none$' node_state
    expect '^No reservations' scontrol show reservation
    srun --gres=gpu:6 true
    devagent history gpu5
}

echo boot >>$BOOTS
case $(wc -l <$BOOTS) in
1)
    configure ''
    start_node
    check nothing_is_done_by_default a_person_has_it_reset_once_nothing_has_it_open \
        the_agent_has_gained_no_capability a_reboot_waits_for_leases_batch_systems_and_logins
    rm /run/systemd/sessions/c1
    await_reboot
    ;;
2)
    start_node
    check a_card_that_nothing_cures_is_given_up
    install_slurm
    start_slurm
    check a_fault_under_a_job_waits_for_the_job
    touch /run/done
    await_reboot
    ;;
*)
    start_node
    start_slurm
    check the_node_ends_idle_and_tested
    rm /run/systemd/system/rig.service.d/reboot.conf
    systemctl daemon-reload
    ;;
esac
