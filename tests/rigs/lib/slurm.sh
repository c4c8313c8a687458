# shellcheck shell=bash
# A one-node Slurm cluster with device cgroups, inside a rig. Source after node.sh.

# RIG_SLURM_PREFIX names another build of Slurm, which must be configured with --sysconfdir=/etc/slurm.
PATH=${RIG_SLURM_PREFIX:+$RIG_SLURM_PREFIX/bin:$RIG_SLURM_PREFIX/sbin:}$PATH

node_name() { grep -m1 -oiP '^\s*NodeName=\K[\w.-]+(?=\s|$)'; }

# read_slurm_arguments GRES_CONF FRAGMENT
read_slurm_arguments() {
    GRES=$(cat -- "$1") || die "cannot read GRES_CONF"
    FRAGMENT=$(cat -- "$2") || die "cannot read FRAGMENT"
    NODE=$(node_name <<<"$FRAGMENT") || die "$2 needs NodeName=<one name>"
}

configure_slurm() {
    local conf=$STATE/conf
    mkdir "$conf"
    printf '%s\n' "$GRES" >"$conf/gres.conf"
    printf '%s\n' CgroupPlugin=cgroup/v1 "ConstrainDevices=${RIG_CONSTRAIN:-yes}" >"$conf/cgroup.conf"
    {
        cat <<END
ClusterName=rig
SlurmctldHost=$NODE
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd/%n
SlurmdPidFile=/run/slurmd-%n.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
END
        [[ ${HWLOC_SYNTHETIC:-}${HWLOC_XMLFILE:-} ]] || echo SlurmdParameters=config_overrides
        printf '%s\n' "$FRAGMENT" 'PartitionName=all Nodes=ALL Default=YES'
    } >"$conf/slurm.conf"
}

node_registered() { [[ $(scontrol show node "$(hostname)") == *SlurmdStartTime=[0-9]* ]]; }

# Prints the node's name, state and reason.
start_slurm() {
    ip address add 127.0.0.2/8 dev lo # Slurm's name look-ups (AI_ADDRCONFIG) ignore 127.0.0.1
    mkdir -m 755 /run/munge /var/lib/{slurmctld,slurmd}
    mungekey --create --keyfile /run/munge/key
    spawn munged --foreground --key-file /run/munge/key --seed-file /run/munge/seed
    await 30 munged munge --no-input
    spawn slurmctld -D
    await 180 slurmctld scontrol ping
    spawn slurmd -D
    await 60 "the node to register" node_registered
    sinfo -hN -n "$(hostname)" -o '%N %T %E'
}
