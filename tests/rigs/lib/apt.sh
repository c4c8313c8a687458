# shellcheck shell=bash
# Debian packages: installed on the host ($HOST_PACKAGES), or unpacked under $TOOLS/deb.

host_packages_installed() {
    ((${#HOST_PACKAGES[@]} == 0)) ||
        [[ $(dpkg-query -Wf '${db:Status-Status}\n' "${HOST_PACKAGES[@]}" 2>&1 | sort -u) == installed ]]
}

# Prints the host's first Debian mirror. Works before any `apt-get update`.
debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI)' 2>/dev/null | grep '/debian/$' | sed -n 1p
}

# apt waits for dpkg's lock but not for that of its own lists, so the rigs take turns.
install_host_packages() (
    local apt_get=(apt-get -qq -o DPkg::Lock::Timeout=600)
    export DEBIAN_FRONTEND=noninteractive
    exec 8</var/lib/apt
    flock 8
    "${apt_get[@]}" update
    # After an interrupted dpkg, apt refuses to run. If this is not enough, apt says why.
    [[ -z $(ls -A /var/lib/dpkg/updates) ]] || dpkg --configure -a || true
    "${apt_get[@]}" install --fix-broken --no-remove --no-install-recommends "${HOST_PACKAGES[@]}"
)

# unpack_debs SUITE APT_COMMAND...: unpacks what the command downloads. Nothing is installed, no
# service starts, and the host's apt state is untouched.
unpack_debs() {
    local apt=$TOOLS/apt mirror deb
    mirror=$(debian_mirror)
    mkdir -p "$apt/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$apt/sources.list"
    local opts=(-qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" -o Dir::Cache::Archives="$apt"
        -o Debug::NoLocking=true -o APT::Sandbox::User=root -o APT::Update::Error-Mode=any)
    apt-get "${opts[@]}" update
    (cd "$apt" && apt-get "${opts[@]}" "${@:2}")
    for deb in "$apt"/*.deb; do dpkg-deb -x "$deb" "$TOOLS/deb"; done
    rm -r "$apt"
}
