#!/usr/bin/env bash
# A Soft-RoCE device's life, under an agent that starts before its driver. Only events bring a full scan.
# shellcheck source=lib.sh
. ./lib.sh

install devagent /usr/bin/
mkdir /etc/devagent
cat >/etc/devagent/config.toml <<END
health = { poll = "200ms", rescan = "1day", recovery = "200ms" }
export = [{ format = "docker", path = "/run/devices" }]
END
systemd-run --quiet --unit devagent --service-type notify devagent serve
expect '^No accelerators' devagent ls

life() {
    add_soft_roce rxe0 net0
    expect '^rxe0 .* healthy' devagent ls
    expect '^/dev/infiniband/uverbs0:' cat /run/devices
    ip link set net0 down
    expect 'rxe0 +unhealthy: port 1 is DOWN' devagent ls
    ip link set net0 up
    expect '^rxe0 .* healthy' devagent ls
    rdma dev set rxe0 name fabric0
    expect '^=fabric0:1$' devagent run rdma -- printenv NCCL_IB_HCA
    rdma link delete fabric0
    ip link delete net0
    expect '^No accelerators' devagent ls
    expect '^0$' stat -c %s /run/devices
    echo "passed $1"
}

modprobe -a rdma_rxe rdma_ucm
life "with udevd"
systemctl stop systemd-udevd{-control.socket,-kernel.socket,.service}
life "without udevd"
