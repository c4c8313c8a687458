#!/usr/bin/env bash
# The deb's life under systemd: install, use, upgrade with a lease held, and removal. Then the rpm's and the tarball's.
# shellcheck source=lib.sh
. ./lib.sh

user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
agent_pid() { systemctl show --value --property MainPID devagent; }
nothing_left() {
    local left
    left=$(find /etc /run /usr /var -name 'devagent*' -not -path '/run/systemd/*' -not -path '/etc/cdi/*')
    [[ -z $left && -z $(pgrep -x devagent || true) ]] || {
        echo "left behind: $left"
        exit 1
    }
}

modprobe -a rdma_rxe rdma_ucm
add_soft_roce rxe0 net0
dpkg --install first/*.deb >/dev/null
systemctl --quiet is-enabled devagent
systemctl --quiet is-active devagent
systemd-analyze verify --recursive-errors=no --man=no devagent.service
expect '^rxe0 .* healthy' user devagent ls

# The agent sees an ordinary user's process, and that process's batch job.
setpriv --reuid 65534 --regid 65534 --clear-groups devagent run rdma -- sleep 600 &
holder=$!
expect "65534 +$holder" devagent leases
# shellcheck disable=SC2016
user env PBS_JOBID=7 perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new("/run/devagent/agent.sock");
    print $s qq(POST /v1/leases HTTP/1.0\r\nContent-Length: 20\r\n\r\n{"request":["rdma"]}); () = <$s>'
expect 'pbs:7' devagent leases

mkdir /srv/site
install -m 640 -o 65534 /dev/null /srv/site/list
cat >>/etc/devagent/config.toml <<END
[[export]]
format = "cdi"
path = "/etc/cdi"
[[export]]
format = "docker"
path = "/srv/site/list"
END
systemctl reload devagent
expect uverbs0 cat /etc/cdi/devagent.io-rdma.json
expect uverbs0 cat /srv/site/list
expect '^640 65534$' stat -c '%a %u' /srv/site/list

before=$(agent_pid)
dpkg --install second/*.deb >/dev/null
[[ $(agent_pid) != "$before" ]]
expect "65534 +$holder" devagent leases
kill $holder
wait $holder || true
[[ $(devagent leases) != *" $holder "* ]]
echo "passed the upgrade"

# Under the unit's hardening, NVML's process loads a library, opens a device node and makes an ioctl.
devagent demo a100-mig /srv/gpus
cp nvml.so /srv/
mkdir /srv/nvml /etc/systemd/system/devagent.service.d
echo /dev/infiniband/uverbs0 >/srv/nvml/open
cat >/etc/systemd/system/devagent.service.d/test.conf <<END
[Service]
Environment=DEVAGENT_ROOT=/srv/gpus DEVAGENT_NVML_LIBRARY=/srv/nvml.so NVML_STAND_IN=/srv/nvml
WatchdogSec=10
WatchdogSignal=SIGKILL
END
systemctl daemon-reload
systemctl restart devagent
expect '^gpu0 .*Stand-In .* healthy' user devagent ls
fed=$(systemctl show --property WatchdogTimestampMonotonic devagent)
before=$(agent_pid)
expect '^fed$' bash -c "[[ \$(systemctl show --property WatchdogTimestampMonotonic devagent) != $fed ]] && echo fed"
[[ $(agent_pid) == "$before" ]]
kill -STOP "$before"
expect '^NRestarts=1$' systemctl show --property NRestarts devagent
expect '^gpu0' devagent ls
rm -r /etc/systemd/system/devagent.service.d
systemctl daemon-reload
echo "passed the hardening"

dpkg --purge devagent >/dev/null
nothing_left
echo "passed the removal"

# Debian's rpm knows of no installed library.
rpm --upgrade --nodeps first/*.rpm
systemctl enable --now devagent
user devagent alloc rdma >/dev/null
before=$(agent_pid)
rpm --upgrade --nodeps second/*.rpm
[[ $(agent_pid) != "$before" ]]
expect 65534 devagent leases
rpm --erase devagent
rm /var/lib/devagent/ledger.json # It keeps the state.
rm -r /var/lib/devagent
nothing_left
echo "passed the rpm"

tar -C / -xf first/*.tar.gz
systemctl enable --now devagent
user devagent ping
echo "passed the tarball"
