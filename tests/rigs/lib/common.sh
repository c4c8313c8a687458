# shellcheck shell=bash
# What every rig has: errors, a cache folder, and the `check` and `install` commands.
#
# A rig sets RIG and USAGE before it sources this file. Afterwards it may add to HOST_PACKAGES
# and RECIPE and replace the hooks below.
set -euo pipefail

# shellcheck source=apt.sh
. "${BASH_SOURCE[0]%/*}/apt.sh"

SELF=$(realpath "$0")
export RIG_TOOLS=${RIG_TOOLS:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/devagent-rigs}
[[ $RIG_TOOLS == /* ]] || RIG_TOOLS=$PWD/$RIG_TOOLS
TOOLS=$RIG_TOOLS/$RIG
PATH=$PATH:/usr/sbin:/sbin

HOST_PACKAGES=()     # Debian packages to install system-wide
RECIPE=(rig_install) # the functions that decide what $TOOLS holds: a change to one reinstalls

# Hooks. The checks call `unfit` and change nothing.
rig_check_install() { :; }
rig_check_run() { :; }
rig_install() { :; } # fills the empty folder $TOOLS

die() { echo "$RIG rig: $*" >&2; exit "${FAILURE_STATUS:-1}"; }
usage() { die "usage: $SELF check | install | $USAGE"; }
unfit() { echo "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }
need_root() { ((EUID == 0)) || unfit "not root"; }

# require CHECK: die with the reason if CHECK finds the host unfit.
require() {
    local reason
    reason=$("$1") || die "$reason"
}

recipe_hash() { declare -f "${RECIPE[@]}" | sha256sum; }
tools_installed() { [[ -r $TOOLS/stamp && $(<"$TOOLS/stamp") == "$(recipe_hash)" ]]; }
installed() { tools_installed && host_packages_installed; }
need_installed() { installed || die "not installed: run '$SELF install'"; }

check_install() {
    need_root
    have apt-get || unfit "no apt-get"
    have flock || unfit "no flock"
    debian_mirror >/dev/null || unfit "apt has no Debian mirror"
    tools_installed || rig_check_install
}

cmd_check() {
    installed || check_install
    rig_check_run
}

# The stamp is removed first and written last, so an interrupted install is redone.
cmd_install() {
    installed && return
    require check_install
    mkdir -p "$RIG_TOOLS"
    exec 9>"$TOOLS.lock" </dev/null >&2
    flock 9
    host_packages_installed || install_host_packages
    tools_installed && return
    rm -f "$TOOLS/stamp"
    rm -rf --one-file-system "$TOOLS"
    mkdir "$TOOLS"
    rig_install
    recipe_hash >"$TOOLS/stamp"
}
