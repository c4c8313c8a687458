# shellcheck shell=bash
# Slurm with device cgroups, inside a rig. Source after node.sh.

# RIG_SLURM_PREFIX names another build of Slurm, which must be configured with --sysconfdir=/etc/slurm.
PATH=${RIG_SLURM_PREFIX:+$RIG_SLURM_PREFIX/bin:$RIG_SLURM_PREFIX/sbin:}$PATH

SLURM_MAJOR=120 # set aside by Linux for local use

check_slurm() {
    check_node
    ! grep -q "^ *$SLURM_MAJOR " /proc/devices || unfit "a real driver owns major number $SLURM_MAJOR"
}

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

# No driver is behind these files, so open() gives ENXIO, or EPERM when the cgroup forbids it.
make_devices() {
    local wanted paths path minor=0
    wanted=${RIG_DEVICES-$(sed 's/#.*//' /etc/slurm/gres.conf | grep -oiP 'Files?\s*=\s*\K\S+' | xargs || true)}
    [[ $wanted ]] || return 0
    paths=$(scontrol show hostnames "$wanted")
    for path in $paths; do
        [[ $(realpath -m "$path") == /dev/* ]] || die "$path is not under /dev"
        mkdir -p "${path%/*}"
        [[ -e $path ]] || mknod -m 666 "$path" c $SLURM_MAJOR $((minor++))
    done
}

node_registered() { [[ $(scontrol show node "$1") == *SlurmdStartTime=[0-9]* ]]; }

start_munge() {
    ip address add 127.0.0.2/8 dev lo # Slurm's name look-ups (AI_ADDRCONFIG) ignore 127.0.0.1
    mkdir -m 755 /run/munge
    mungekey --create --keyfile /run/munge/key
    spawn munged --foreground --key-file /run/munge/key --seed-file /run/munge/seed
    await 30 munged munge --no-input
}

start_controller() {
    mkdir -m 755 /var/lib/{slurmctld,slurmd}
    spawn slurmctld -D
    await 180 slurmctld scontrol ping
}

# Starts a cluster of one node, and prints the node's name, state and reason.
start_slurm() {
    start_munge
    start_controller
    spawn slurmd -D
    await 60 "the node to register" node_registered "$(hostname)"
    sinfo -hN -n "$(hostname)" -o '%N %T %E'
}
