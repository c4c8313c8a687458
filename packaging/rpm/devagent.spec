# packaging/build stages the files and defines staged, own_version and own_release.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global debug_package %{nil}

Name: devagent
Version: %{own_version}
Release: %{own_release}
Summary: Accelerator and RDMA device agent
License: Apache-2.0

%description
Finds a node's GPUs, other accelerators and RDMA NICs,
publishes them to Kubernetes, Slurm and Docker, and leases them to launchers.

%install
mkdir -p %{buildroot}
cp -a %{staged}/. %{buildroot}

%files
%dir /etc/devagent
%config(noreplace) /etc/devagent/config.toml
/usr/bin/devagent
/usr/lib/systemd/system/devagent.service
/usr/lib/systemd/system/devagent-repair.socket
/usr/lib/systemd/system/devagent-repair@.service
/usr/lib/systemd/system-generators/devagent
/usr/share/bash-completion/completions/devagent
/usr/share/devagent
%doc /usr/share/doc/devagent
/usr/share/fish/vendor_completions.d/devagent.fish
/usr/share/man/man?/*
/usr/share/zsh/site-functions/_devagent

%post
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl try-restart devagent.service || :
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now devagent.service || :
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    # A DaemonSet may share the folder, and holds the lock while it runs.
    [ ! -d /run/devagent ] || flock --nonblock /run/devagent/agent.sock.lock rm -rf /run/devagent || :
    systemctl daemon-reload || :
fi
