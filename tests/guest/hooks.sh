#!/usr/bin/env bash
# What a hook can and cannot do under the shipped unit's hardening.
# shellcheck source=lib.sh
. ./lib.sh

install devagent /usr/bin/
cp devagent.service /etc/systemd/system/
mkdir -p /etc/devagent /srv/hooks /home/site
cd /srv/hooks

cat >receiver.py <<'END'
import http.server

class Pager(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/srv/hooks/pages", "ab") as pages:
            pages.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 8099), Pager)
print("listening", flush=True)
server.serve_forever()
END
python3 receiver.py >receiver.log 2>&1 &
expect listening cat receiver.log

cat >page.py <<'END'
import sys, urllib.request
urllib.request.urlopen("http://127.0.0.1:8099/", sys.stdin.buffer.read())
END
cat >probe.sh <<'END'
try() { if "${@:2}"; then echo "$1=yes"; else echo "$1=no"; fi; }
{
    try log touch /var/log/hook
    try usr touch /usr/local/bin/hook
    try home touch /home/site/hook
    try sys sh -c 'echo 1 >/sys/bus/pci/rescan'
    try user setpriv --reuid 65534 true
    try agent devagent ls
    try unit systemd-run --quiet --wait --pipe touch /home/site/unit
} | grep = | xargs >/srv/hooks/rights
END
cat >/etc/devagent/config.toml <<'END'
[[hooks]]
on = ["fault"]
run = ["/usr/bin/python3", "/srv/hooks/page.py"]
timeout = "2m"
[[hooks]]
on = ["fault"]
run = ["/bin/bash", "/srv/hooks/probe.sh"]
timeout = "2m"
[[hooks]]
on = ["fault"]
run = ["/bin/sh", "-c", "sleep 654 & wait"]
timeout = "3s"
END

modprobe rdma_rxe
add_soft_roce rxe0 net0
systemctl daemon-reload
systemctl start devagent
expect '^rxe0 .* healthy' devagent ls
ip link set net0 down

expect '"type":"fault".*"code":"link-down".*"node":"guest"' cat pages
echo "passed the pager"

expect '^log=yes usr=no home=no sys=no user=no agent=yes unit=yes$' cat rights
echo "passed the sandbox"

expect 'hook 3 .* has failed' devagent doctor
expect '^0$' pgrep --count --exact --full 'sleep 654'
echo "passed the timeout"
