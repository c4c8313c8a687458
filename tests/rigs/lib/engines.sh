# shellcheck shell=bash
# Puts container engines and an image under $TOOLS, not system-wide. Source after common.sh.

RECIPE+=(unpack_debs trixie_packages conda_packages build_image)

rig_check_install() { have micromamba || unfit "no micromamba"; }

# The Debian 13 packages used here also run on Debian 12's libc, so none of their dependencies is taken.
trixie_packages() { unpack_debs trixie download "$@"; }

conda_packages() { micromamba create -q -y -p "$TOOLS/conda" --override-channels -c conda-forge "$@"; }

# Writes $TOOLS/busybox.tar, the image localhost/busybox:rig. It sleeps until told to stop,
# so it serves as the pause image too.
build_image() {
    local work=$TOOLS/image applet
    mkdir -p "$work"/root/{bin,tmp}
    cp "$TOOLS/deb/usr/bin/busybox" "$work/root/bin/"
    for applet in $("$work/root/bin/busybox" --list); do
        [[ $applet == busybox ]] || ln -s busybox "$work/root/bin/$applet"
    done
    tar -C "$work/root" -cf "$work/layer.tar" .
    cat >"$work/config.json" <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep inf & wait"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer.tar" | cut -c-64)"]}}
END
    echo '[{"Config": "config.json", "RepoTags": ["localhost/busybox:rig"], "Layers": ["layer.tar"]}]' \
        >"$work/manifest.json"
    tar -C "$work" -cf "$TOOLS/busybox.tar" manifest.json config.json layer.tar
    rm -r "$work"
}
