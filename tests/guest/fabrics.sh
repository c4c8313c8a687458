#!/usr/bin/env bash
# The real libfabric, UCX, ibv_devinfo and libibverbs, on Soft-RoCE devices.
# shellcheck source=lib.sh
. ./lib.sh

install devagent /usr/bin/
modprobe -a rdma_rxe rdma_ucm
for number in 0 1; do
    add_soft_roce rxe$number net$number
    ip address add 192.0.2.$((number + 1))/32 dev net$number
done
expect '2 NICs .*all usable' devagent ls

# domains REQUEST: the NICs that libfabric's verbs provider offers under that request.
domains() { devagent run "$1" -- fi_info -p verbs | grep -o 'domain: rxe[0-9]' | sort -u | xargs; }
expect '^domain: rxe0 domain: rxe1$' domains roce:2
expect '^domain: rxe1$' domains rxe1

# interfaces REQUEST: the interfaces that UCX opens under that request.
interfaces() { devagent run "$1" -- ucx_info -p -u t | grep -Eo '[a-z_]+/(rxe|net)[0-9]' | sort -u | xargs; }
expect '^([a-z_]+/rxe1 ?)+$' interfaces rxe1

./hardware devagent

# The self-tests, through the real libibverbs. The first two NICs cannot reach each other, and the next two can.
ip link add net2 type veth peer net3
for number in 2 3; do
    sysctl -q net.ipv4.conf.net$number.accept_local=1 net.ipv4.conf.net$number.rp_filter=0
    ip address add 198.51.100.$number/24 dev net$number
    ip link set net$number up
    rdma link add rxe$number type rxe netdev net$number
done
expect '4 NICs .*all usable' devagent ls
devagent test >results 2>&1 || { cat results && false; }
cat results
grep -q 'skipped peer-transfer: with rxe1, nothing reached the other end' results
[[ $(grep -c 'passed: datagrams, transfer .* GB/s, peer-transfer .* GB/s' results) -ge 1 ]]
grep -q '^4 passed' results
ip link set net1 down
expect 'skipped datagrams, transfer: it has no port that is up' devagent test rxe1
ip link set net1 up

# Debian's kernel has no Soft-iWARP, so the demo machine's stands on a real netdev.
ip link add eno2 type dummy
ip address add 192.0.2.3/24 dev eno2
ip link set eno2 up
expect 'tcp/eno2' devagent --demo lab run siw0 -- ucx_info -p -u t
echo passed
