# shellcheck shell=bash
# For the scripts that run inside the vm rig.
set -euo pipefail

# expect PATTERN COMMAND...: waits until the command prints a line that matches.
expect() {
    local deadline=$((SECONDS + ${EXPECT_TIMEOUT:-120})) output
    until output=$("${@:2}" 2>&1 || true) && grep -Eq -- "$1" <<<"$output"; do
        if ((SECONDS > deadline)); then
            printf 'no "%s" from %s:\n%s\n' "$1" "${*:2}" "$output"
            journalctl --no-pager --unit devagent --lines 40
            exit 1
        fi
        sleep 0.2
    done
}

add_soft_roce() {
    ip link add "$2" type dummy
    ip link set "$2" up
    rdma link add "$1" type rxe netdev "$2"
}
