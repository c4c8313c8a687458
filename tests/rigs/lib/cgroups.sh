# shellcheck shell=bash
# A rig's cgroups: one in each v1 hierarchy, below the caller's, so that the caller's limits apply.

# Prints the caller's cgroup folders, one a line.
own_cgroups() {
    local controllers path
    while IFS=: read -r _ controllers path; do
        [[ -z $controllers ]] || echo "/sys/fs/cgroup/${controllers#name=}${path%/}"
    done </proc/self/cgroup
}

check_cgroups() {
    local controller cgroup
    for controller in memory devices freezer; do
        [[ -e /sys/fs/cgroup/$controller/tasks ]] || unfit "no cgroup v1 $controller controller"
    done
    while read -r cgroup; do
        [[ -w $cgroup ]] || unfit "cgroups cannot be made in $cgroup"
    done < <(own_cgroups)
}

# make_cgroups NAME: prints the new folders.
make_cgroups() {
    local parent
    while read -r parent; do
        mkdir "$parent/$1"
        echo "$parent/$1"
        if [[ -e $parent/cpuset.cpus ]]; then
            cat "$parent/cpuset.cpus" >"$parent/$1/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$parent/$1/cpuset.mems"
        fi
    done < <(own_cgroups)
}

# join_cgroups FOLDER...
join_cgroups() {
    local cgroup
    for cgroup; do echo 0 >"$cgroup/cgroup.procs"; done
}

# remove_cgroups FOLDER...: fails while a process is left in one.
remove_cgroups() {
    local cgroup
    for cgroup; do
        [[ -d $cgroup ]] || continue
        # A frozen process (a paused container) outlives even SIGKILL.
        find "$cgroup" -name freezer.state -exec sh -c 'echo THAWED >"$1"' - {} \;
    done
    for cgroup; do
        [[ ! -d $cgroup ]] || find "$cgroup" -depth -type d -delete || return
    done
}

# Mounts every hierarchy afresh, so that a cgroup namespace sees only its own part.
mount_cgroups() {
    local controllers
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [[ $controllers ]] || continue
        mount --mkdir -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done </proc/self/cgroup
}
