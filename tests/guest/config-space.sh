#!/usr/bin/env bash
# Compares devagent's reading of PCI config space with that of lspci, and runs the commands that doctor advises.
#
# QEMU's switches have no ACS, so a root port lends its live config space to a bridge of a demo. A stand-in GPU's read
# request size cannot be changed, so the demo's NIC gets a copy of its config space.
# shellcheck source=lib.sh
. ./lib.sh
# shellcheck source=gpus.sh
. ./gpus.sh

DEMO=/tmp/h100
BRIDGE=0000:5b:00.0
NIC=0000:5d:00.0

doctor() { ./devagent --root $DEMO doctor; }
lspci() { command lspci -O sysfs.path=$DEMO/sys/bus/pci "$@"; }
setpci() { command setpci -O sysfs.path=$DEMO/sys/bus/pci "$@"; }
decoded() { lspci -vvv -s "$1" 2>/dev/null | grep "$2"; }
follow_advice() { eval "$(doctor | grep -o "setpci -s $1 .*")"; }

acs() {
    local control redirects
    for control in 1 11 4 8 1d; do
        setpci -s $BRIDGE ECAP_ACS+6.w=$control
        redirects=$(decoded $BRIDGE ACSCtl | grep -cE '(ReqRedir|CmpltRedir|EgressCtrl)\+' || true)
        [[ $(doctor | grep -c "ACS on $BRIDGE" || true) == "$redirects" ]]
    done
    [[ $redirects == 1 ]]

    follow_advice $BRIDGE
    decoded $BRIDGE 'ACSCtl:.*ReqRedir- CmpltRedir-'
    [[ $(doctor) != *"ACS on"* ]]
}

read_request() {
    local doublings bytes
    for doublings in 0 2 4; do
        setpci -s $NIC CAP_EXP+8.w=${doublings}000:7000
        bytes=$(decoded $NIC MaxReadReq | grep -oP 'MaxReadReq \K\d+')
        [[ $bytes == $((128 << doublings)) && $(doctor | tr -s ' \n' ' ') == *"of $bytes bytes"* ]]
    done

    follow_advice $NIC
    decoded $NIC 'MaxReadReq 4096'
    [[ $(doctor) != *MaxReadReq* ]]
}

tar -C / -xf pciutils.tar
./devagent demo h100 $DEMO >/dev/null
# lspci needs these files of every function.
for function in "$DEMO$FUNCTIONS"/*; do
    for file in irq resource; do cat "$(folder_of gpu3)/$file" >"$function/$file"; done
done
mount --bind "$(folder_of gpu3)/../config" "$DEMO$FUNCTIONS/$BRIDGE/config"
cat "$(folder_of gpu3)/config" >"$DEMO$FUNCTIONS/$NIC/config"
check acs read_request
