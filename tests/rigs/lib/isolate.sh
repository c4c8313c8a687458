# shellcheck shell=bash
# What a rig's processes see. /run, /dev, /etc, /var/lib and /var/log are private, /sys and the
# machine-wide sysctls are read-only, and the network is a loopback. This keeps tests tidy; it is
# not a security boundary.

# Tries the namespaces and mounts that `isolate` needs; they end with the probe.
check_isolation() {
    local error
    error=$(unshare --pid --fork --mount-proc --cgroup --net --ipc --uts sh -ec '
        mount -t sysfs -o ro sysfs /sys
        mount -t tmpfs tmpfs /run
        mknod /run/null c 1 3
        mkdir /run/empty
        mount -t overlay -o lowerdir=/etc:/run/empty overlay /etc' 2>&1) ||
        unfit "namespaces cannot be made: ${error%%$'\n'*}"
}

# Only the basic nodes, so that the host's own accelerators never show up in a test.
mount_dev() {
    local spec name major minor
    umount --lazy /dev
    mount -t tmpfs -o mode=755 tmpfs /dev
    for spec in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
        IFS=: read -r name major minor <<<"$spec"
        mknod -m 666 "/dev/$name" c "$major" "$minor"
    done
    mknod -m 644 /dev/kmsg c 1 11 # kubelet reads it
    mkdir -m 1777 /dev/shm
    mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
    ln -s pts/ptmx /proc/self/fd /dev/
    ln -s fd/0 /dev/stdin
    ln -s fd/1 /dev/stdout
    ln -s fd/2 /dev/stderr
}

set_hostname() {
    hostname "$1"
    echo "127.0.0.1 localhost $1" >/etc/hosts
}

# Runs once, in the new namespaces.
isolate() {
    local dir
    for dir in /proc/sys/{kernel,vm,fs}; do mount --bind -o ro "$dir" "$dir"; done
    umount --lazy /sys # so that the host's cgroup mounts are not even listed
    mount -t sysfs -o ro sysfs /sys
    mount_cgroups
    mount -t tmpfs -o mode=755 tmpfs /run
    mount_dev
    mount -t overlay -o "lowerdir=/etc,upperdir=$STATE/etc,workdir=$STATE/etc.work" overlay /etc
    mount --bind "$STATE/lib" /var/lib
    mount --bind "$STATE/log" /var/log
    rm -rf /etc/{cdi,cni,containerd,containers,docker,kubernetes,slurm,hosts,resolv.conf}
    mkdir /etc/cdi /run/{cdi,rig}
    : >/etc/resolv.conf
    mount --make-rshared /
    set_hostname rig
    ip link set lo up
}
