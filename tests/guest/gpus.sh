# shellcheck shell=bash
# For the scripts that run in the guest of `vm run-gpus`.

FUNCTIONS=/sys/bus/pci/devices

folder_of() { echo "$FUNCTIONS/0000:0$((${1#gpu} + 3)):00.0"; }
raise_xid() { echo "${*:2}" >"$(folder_of "$1")/xid"; }

# Prints a line for each GPU, such as "gpu0 unhealthy xid-79:reboot" or "gpu1 healthy warning:errors".
describe() {
    jq -r '.devices[] |
        [.name, .health.state, (.faults[]? | "\(.code):\(.remedy)"), "warning:\(.warnings[].code)"] | join(" ")'
}
gpus() { devagent ls --json | describe; }

# Gives the driver each function that QEMU has put in a GPU's place.
bind_gpus() {
    local function
    for function in "$FUNCTIONS"/*; do
        [[ $(<"$function/device") == 0x1044 ]] || continue
        echo nvidia >"$function/driver_override"
        [[ ! -e $function/driver ]] || echo "${function##*/}" >"$function/driver/unbind"
        echo "${function##*/}" >/sys/bus/pci/drivers_probe
    done
}

add_gpus() {
    local minor
    insmod /mnt/rig/module/gpu_module.ko
    bind_gpus
    for minor in {3..8}; do mknod "/dev/nvidia$minor" c 195 "$minor"; done
    mknod /dev/nvidiactl c 195 255
    mknod /dev/nvidia-uvm c 195 254
}

# A background job keeps `set -e`, which a condition would turn off.
check() {
    local name
    for name; do
        "$name" &
        if wait $!; then echo "passed $name at $SECONDS s"; else echo "FAILED $name"; fi
    done
}
