# shellcheck shell=bash
# RIG_OWNER: the process that a rig must not outlive.

# identify PID: prints PID:START-TIME, which no later process shares. Fails once PID has ended,
# reaped or not.
identify() {
    local stat fields
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return
    read -ra fields <<<"${stat##*) }"
    [[ ${fields[0]} != [ZX] ]] && echo "$1:${fields[19]}"
}

alive() { [[ $(identify "${1%:*}") == "$1" ]]; }

# Prints the owner's identity, or nothing if there is no owner.
find_owner() {
    [[ ${RIG_OWNER:-} ]] || return 0
    if [[ $RIG_OWNER == *[!0-9]* ]] || ! identify "$RIG_OWNER"; then
        die "RIG_OWNER=$RIG_OWNER is not a running process"
    fi
}
