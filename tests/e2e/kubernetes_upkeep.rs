//! `repair` under real Kubernetes. The machine's files lie over a real sysfs, so the agent takes them
//! for a live node's; nvidia-smi is a script, and the test does what kured or a cloud would.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_node::own_node;
use crate::repair::{log_xid, outcomes, raise, with_test};

const PLUGIN: &str = "--kubernetes plugin";
const LIVE: &str = "[nvidia]\nnvml = false\nmodprobe = false\nchar_links = false\n";
const NO_LIBRARIES: &str = "[containers]\ndriver_files = 'vendor-runtime'\n";
const GPU: &str = "nvidia.com/gpu";
const SENTINEL: &str = "root/run/reboot-required";

/// Notes each reset and how many nodes are in one, and waits while `hold-reset` exists.
const NVIDIA_SMI: &str = "#!/bin/sh
cd FOLDER
[ \"$1\" = --gpu-reset ] || exit 0
touch resetting/$NODE_NAME; sleep 0.3
echo $NODE_NAME $(ls resetting | wc -l) >>resets
while [ -e hold-reset ]; do sleep 0.05; done
rm resetting/$NODE_NAME
";

fn node_of(demo: &str, repair: &str) -> Node {
    let mut node = Node::new(demo);
    node.use_socket();
    node.write("root/dev/kmsg", "");
    configure(&node, repair);
    let script = NVIDIA_SMI.replace("FOLDER", &node.path("").to_string_lossy());
    node.write("bin/nvidia-smi", script);
    node.ok("mkdir -p resetting root/run");
    node
}

fn configure(node: &Node, repair: &str) {
    let rest = format!("repeats = 0\n{LIVE}{NO_LIBRARIES}[repair]\n{repair}");
    node.configure(&with_test(node, &rest));
}

fn start(node: &Node) -> Option<Rig<'_>> {
    let rig = Rig::up("k8s", node)?;
    rig.ok(
        "rm root/probes.json; mv root/sys files; mkdir root/sys; mount --bind /sys root/sys
         mount --make-rprivate root/sys
         for name in bus class devices module; do mount --bind files/$name root/sys/$name; done",
    );
    Some(rig)
}

/// The kind and the holder of each of devagent's Leases.
fn leases(rig: &Rig<'_>) -> String {
    rig.ok(
        r#"kubectl get leases -A -l devagent.io/repair -o 'jsonpath={range .items[*]}{.metadata.labels.devagent\.io/repair}:{.spec.holderIdentity} {end}' | xargs"#,
    )
}

fn taints(rig: &Rig<'_>) -> String {
    rig.ok("kubectl get node rig -o 'jsonpath={.spec.taints[*].key}'")
}

#[track_caller]
fn wait_for_reason(node: &Node, words: &str) {
    wait_for_text(words, || {
        node.ok("devagent repair --dry-run | xargs -d '\\n' | tr -s ' '")
    });
}

#[track_caller]
fn wait_for_doctor(node: &Node, words: &str) {
    wait_for_text(words, || {
        node.ok("{ devagent doctor || true; } | xargs -d '\\n' | tr -s ' '")
    });
}

/// Waits until a pod whose name starts so holds a GPU, and returns that GPU's name.
fn gpu_of(node: &Node, pod: &str) -> String {
    let mut name = String::new();
    wait_for(true, || {
        let mut devices = node.devices().into_iter();
        let held = devices.find(|it| it["holders"].to_string().contains(&format!("/{pod}")));
        name = held.map_or(String::new(), |it| it["name"].as_str().unwrap().to_owned());
        !name.is_empty()
    });
    name
}

fn clear_boot(node: &Node, boot: &str) {
    node.write("root/dev/kmsg", "");
    node.write("root/proc/sys/kernel/random/boot_id", boot);
    node.ok(&format!("rm -f {SENTINEL}"));
}

#[test]
#[ignore = "needs a rig"]
fn only_the_pod_in_the_way_is_evicted_and_only_as_the_site_and_its_budget_allow() {
    let node = node_of("h100", "allow = ['reset']");
    let Some(rig) = start(&node) else { return };
    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GPU, 8);
    for pod in ["job", "neighbour"] {
        rig.start_pod(pod, json!({GPU: 1}));
    }
    let container = json!({
        "name": "main", "image": "localhost/busybox:rig", "resources": {"limits": {GPU: 1}},
    });
    let labels = json!({"app": "monitor"});
    let spec = json!({"hostNetwork": true, "containers": [container]});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    rig.apply(&json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "monitor"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }));
    let monitors = gpu_of(&node, "monitor");
    rig.ok("kubectl label pod job app=job; touch hold-reset
            kubectl create pdb job --selector app=job --min-available 1
            kubectl taint node rig site/own=x:NoSchedule");

    raise(&node, &gpu_of(&node, "job"), 48);
    wait_for_reason(&node, "waits: pod default/job holds");
    assert_eq!(leases(&rig), "");

    configure(&node, "allow = ['reset']\nevict = true");
    wait_for_doctor(
        &node,
        "default/job is not evicted: Cannot evict pod as it would violate",
    );
    assert_eq!(
        (leases(&rig), taints(&rig)),
        (String::new(), "site/own".to_owned())
    );
    rig.wait_for_pod("job", "Running");

    rig.ok("kubectl delete pdb job");
    wait_for("rig 1\n", || node.read("resets"));
    agent.wait_to_say("evicted the pod default/job");
    assert_eq!(leases(&rig), "turn:rig");
    assert_eq!(taints(&rig), "site/own devagent.io/repairing");
    node.ok("rm hold-reset");
    wait_for("resetting repaired", || outcomes(&node));
    wait_for("", || leases(&rig));
    assert_eq!(taints(&rig), "site/own");
    rig.wait_for_allocatable(GPU, 8);

    raise(&node, &monitors, 48);
    wait_for_doctor(&node, "is not evicted: it is a DaemonSet's");
    assert_eq!(leases(&rig), "");
    let pods = rig.ok("kubectl get pods --no-headers | awk '{print substr($1, 1, 7), $3}' | xargs");
    assert_eq!(pods, "monitor Running neighbo Running");
}

#[test]
#[ignore = "needs a rig"]
fn a_reboot_is_handed_to_kured_and_taken_back_if_it_never_comes() {
    let node = node_of("h100", "allow = ['reboot']");
    let Some(rig) = start(&node) else { return };
    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GPU, 8);
    rig.ok("kubectl cordon rig");
    raise(&node, "gpu1", 79);
    wait_for_reason(&node, "the Node is cordoned");
    assert_eq!(leases(&rig) + &node.read(SENTINEL), "");

    rig.ok("kubectl uncordon rig");
    wait_for_text("devagent", || node.read(SENTINEL));
    assert_eq!(leases(&rig), "turn:rig");
    assert_has(&taints(&rig), &["devagent.io/repairing"]);

    // kured cordons the Node, and lifts that itself.
    rig.ok("kubectl cordon rig");
    drop(agent);
    clear_boot(&node, "second");
    let _agent = rig.serve(PLUGIN);
    wait_for("rebooting repaired", || outcomes(&node));
    wait_for("", || leases(&rig));
    assert_eq!(taints(&rig), "node.kubernetes.io/unschedulable");
    rig.ok("kubectl uncordon rig");

    raise(&node, "gpu2", 79);
    wait_for_text("devagent", || node.read(SENTINEL));
    configure(&node, "allow = ['reboot']\nreboot_timeout = '1s'");
    wait_for("failure:rig", || leases(&rig));
    wait_for(false, || node.path(SENTINEL).exists());
    rig.wait_for_allocatable(GPU, 7);

    node.write(SENTINEL, "an update");
    raise(&node, "gpu3", 79);
    wait_for_text("failed rebooting failed", || outcomes(&node));
    wait_for_text("\"owes_return\":false", || {
        node.read("state/repairs.json").replace(' ', "")
    });
    assert_eq!(node.read(SENTINEL), "an update");
    assert_eq!(leases(&rig) + &taints(&rig), "failure:rig");
}

#[test]
#[ignore = "needs a rig"]
fn a_cloud_is_asked_for_one_reboot_and_only_in_the_nodes_turn() {
    let node = node_of("h100", "allow = ['reboot']\nreboot_by = 'cloud'");
    let Some(rig) = start(&node) else { return };
    let agent = rig.serve(PLUGIN);
    let reasons = || {
        let object = own_node(&rig);
        let conditions = object["status"]["conditions"].as_array().unwrap().iter();
        let bad = conditions.filter(|it| it["status"] == "True" && it["type"] != "Ready");
        let bad = bad.map(|it| format!("{} {}", it["type"], it["reason"]).replace('"', ""));
        bad.sorted().join(", ")
    };
    rig.apply(&json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "devagent-repair-1", "labels": {"devagent.io/repair": "turn"}},
        "spec": {"holderIdentity": "other"},
    }));
    raise(&node, "gpu1", 79);
    wait_for_reason(&node, "it is the turn of other");
    wait_for("AcceleratorProblem DevagentRebootRequired", reasons);

    rig.ok("kubectl delete lease devagent-repair-1");
    wait_for(
        "AcceleratorProblem DevagentRebootRequested, RebootRequested DevagentRebootRequested",
        reasons,
    );
    assert!(!node.path(SENTINEL).exists());

    // The request ends with the boot that the kubelet tells of, though the repair is not over.
    rig.ok("echo second >boot; mount --bind boot /proc/sys/kernel/random/boot_id");
    rig.restart_kubelet();
    wait_for("AcceleratorProblem DevagentRebootRequired", reasons);
    assert_eq!(leases(&rig), "turn:rig");

    drop(agent);
    clear_boot(&node, "second");
    let _agent = rig.serve(PLUGIN);
    wait_for("rebooting repaired", || outcomes(&node));
    wait_for("", || reasons() + &leases(&rig) + &taints(&rig));
    assert!(!own_node(&rig).to_string().contains("devagent.io/reboot"));
}

#[test]
#[ignore = "needs a rig"]
fn an_idle_agent_asks_for_no_lease_and_one_that_cannot_count_resets_nothing() {
    let node = node_of("h100", "allow = ['reset', 'reboot']\nevict = true");
    let Some(rig) = start(&node) else { return };
    let serve = |config: &str| {
        let agent = rig.spawn(&format!(
            "KUBECONFIG={config} NODE_NAME=rig exec devagent serve --state-dir state {PLUGIN}"
        ));
        agent.wait_to_say(" serving ");
        agent
    };
    let agent = serve("/etc/kubernetes/audited.conf");
    agent.wait_to_say("updated the Node");
    rig.wait_for_allocatable(GPU, 8);
    assert!(!rig.ok("cat /var/log/audit.log").contains("leases"));
    drop(agent);

    // The kubelet's account may read its Node, and no Lease but its own.
    let agent = serve("/etc/kubernetes/kubelet.conf");
    raise(&node, "gpu1", 48);
    wait_for_doctor(&node, "lacks the cluster's rights for repairs");
    node.fails("devagent repair --resume", 1, &["rights"]);
    drop(agent);

    rig.ok("sed s/127.0.0.1/127.0.0.1:1/ /etc/kubernetes/admin.conf >away.conf");
    let agent = serve("away.conf");
    wait_for_doctor(
        &node,
        "a repair cannot go on: the API server cannot be reached",
    );
    assert_eq!(node.read("resets"), "");
    drop(agent);

    let _agent = rig.serve(PLUGIN);
    wait_for("resetting repaired", || outcomes(&node));
}

const FLEET: usize = 30;

/// Each of the nodes has its own Node, log, state and agent, and offers the kubelet nothing.
const START_FLEET: &str = r#"
for number in $(seq FLEET); do
    echo "{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {\"name\": \"f$number\"}}"
done | kubectl create -f - >/dev/null
for number in $(seq FLEET); do
    mkdir -p f$number/root/sys
    cp -a root/dev root/proc f$number/root/
    mount --rbind root/sys f$number/root/sys
    NODE_NAME=f$number DEVAGENT_ROOT=$PWD/f$number/root DEVAGENT_SOCKET=$PWD/f$number/agent.sock unshare -m sh -c "
        mount -t tmpfs none /var/lib/kubelet/device-plugins
        exec devagent serve --kubernetes plugin --state-dir f$number/state 2>f$number/log" &
done
until [ $(cat f*/log | grep -c ' serving ') -ge FLEET ]; do sleep 0.2; done
echo started; wait
"#;

#[test]
#[ignore = "needs a rig"]
fn nodes_that_fail_at_once_take_turns_and_all_stop_after_a_few_failures() {
    let node = node_of("gh200", "allow = ['reset']\nmax_nodes = 4");
    node.configure(&node.read("config.toml").replace(FAST, "[health]\n"));
    let pci = node.device("gpu0")["pci"].clone();
    let Some(rig) = start(&node) else { return };
    let fleet = rig.spawn(&START_FLEET.replace("FLEET", &FLEET.to_string()));
    fleet.wait_to_say("started");
    let count_in_logs = |words: &str| -> usize {
        let logs = (1..=FLEET).map(|number| node.read(&format!("f{number}/log")));
        logs.filter(|log| log.contains(words)).count()
    };

    node.ok("touch broken");
    for number in 1..=FLEET {
        log_xid(&node, &format!("f{number}/root/dev/kmsg"), &pci, 48);
    }
    wait_for(FLEET, || {
        count_in_logs("all have stopped") + count_in_logs("a person is needed")
    });
    let failed = node.read("resets").lines().count();
    // Those that have their turn at the third failure finish it.
    assert!((3..=6).contains(&failed), "{failed}");
    wait_for((failed, false), || {
        let leases = leases(&rig);
        (leases.matches("failure").count(), leases.contains("turn"))
    });

    node.ok("rm broken");
    rig.ok("DEVAGENT_SOCKET=$PWD/f1/agent.sock devagent repair --resume");
    for done in [FLEET / 2, FLEET] {
        wait_for(true, || count_in_logs("gpu0 is repaired") + failed >= done);
    }
    wait_for("", || leases(&rig));
    assert!(!rig.ok("kubectl get nodes -o json").contains("repairing"));

    let resets = node.read("resets");
    let lines = resets.lines().map(|line| line.split_once(' ').unwrap());
    let (nodes, at_once): (Vec<_>, Vec<_>) = lines.unzip();
    assert_eq!((nodes.len(), nodes.iter().unique().count()), (FLEET, FLEET));
    let most = at_once.iter().map(|it| it.parse::<u8>().unwrap()).max();
    assert!(most <= Some(4), "{resets}");
}

/// Gives the machine a driver container's nvidia-smi and a libcuda that needs its compiler. The chart
/// then takes the machine for the host.
const INSTALL_DRIVER: &str = r#"
version=$(cat root/sys/module/nvidia/version); driver=root/run/nvidia/driver
mkdir -p $driver/usr/{bin,lib64}
cc -static -include stdio.h -xc - -o $driver/usr/bin/nvidia-smi \
    <<<'int main(int count, char **words) { return fputs(words[1], fopen("/calls", "a")) < 0; }'
compiler=$driver/usr/lib64/libnvidia-ptxjitcompiler.so.$version
cc -shared -xc /dev/null -Wl,-soname,libnvidia-ptxjitcompiler.so.1 -o $compiler
$CHECKOUT/tests/stand-ins/ptx-to-c <$CHECKOUT/catalog/src/family/nvidia/selftest/kernels.ptx >kernels.inc
cc -shared -fPIC -O1 -I. -o $driver/usr/lib64/libcuda.so.$version $CHECKOUT/tests/stand-ins/gpu_library.c \
    -lm -Wl,--no-as-needed $compiler
ln -s libcuda.so.$version $driver/usr/lib64/libcuda.so.1
cp -rL $CHECKOUT/packaging/helm/devagent chart
sed -i "s,value: /host\$,&$PWD/root,; s,mountPath: /host/{{,mountPath: /host$PWD/root/{{,; s,path: /{{,path: $PWD/root/{{," \
    chart/templates/daemonset.yaml
"#;

#[test]
#[ignore = "needs a rig"]
fn the_charts_pod_resets_and_tests_with_the_hosts_driver_and_an_uninstall_leaves_nothing() {
    let mut node = Node::new("h100");
    node.write("root/dev/kmsg", "");
    if !tools(&mut node) || !can_run("k8s") {
        return;
    }
    node.ok(INSTALL_DRIVER);
    let Some(rig) = start(&node) else { return };
    rig.ok("$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar");
    let values = json!({"extraConfig": format!("{FAST}{LIVE}"), "tolerations": []});
    node.write("values.json", values.to_string());
    let install = |more: &str| {
        rig.ok(&format!(
            "helm -n kube-system upgrade --install devagent ./chart -f values.json {more}
             kubectl -n kube-system rollout status daemonset/devagent --timeout 2m"
        ))
    };
    let may = |what: &str| {
        let account = "-n kube-system --as system:serviceaccount:kube-system:devagent";
        rig.run(&format!("kubectl auth can-i {account} {what}"))
            .status
            == 0
    };
    let rights = || ["create leases", "create pods --subresource eviction"].map(may);
    let in_pod = "kubectl -n kube-system exec daemonset/devagent -- devagent";
    let history = || {
        let events = rig.run(&format!("{in_pod} history --type repair --json"));
        events.stdout.matches("\"repaired\"").count()
    };

    install("--set resources.limits.memory=512Mi");
    assert_eq!(rights(), [false, false]);
    let output = rig.run(&format!("{in_pod} cordon gpu0; {in_pod} test gpu0"));
    assert_has(&output.stdout, &["memory limit is 512 MiB"]);
    rig.ok(&format!("{in_pod} uncordon gpu0"));

    install("--set 'repair.allow={reset,reboot},repair.evict=true'");
    assert_eq!(rights(), [true, true]);
    let pci = rig.json(&format!("{in_pod} ls --json"))["devices"][0]["pci"].clone();
    log_xid(&node, "root/dev/kmsg", &pci, 48);
    wait_for(1, history);
    assert_has(&node.read("root/run/nvidia/driver/calls"), &["--gpu-reset"]);
    wait_for("", || leases(&rig));

    log_xid(&node, "root/dev/kmsg", &pci, 79);
    wait_for_text("devagent", || node.read(SENTINEL));
    assert_eq!(
        leases(&rig) + " " + &taints(&rig),
        "turn:rig devagent.io/repairing"
    );

    let pod = rig.ok("kubectl -n kube-system get pods -o 'jsonpath={.items[0].metadata.name}'");
    let token = rig.ok(&format!(
        "kubectl -n kube-system create token devagent \
         --bound-object-kind Pod --bound-object-name {pod}"
    ));
    for (name, holder, refusal) in [
        ("scheduler", "rig", "no Lease but"),
        ("devagent-repair-2", "other", "only the turn"),
    ] {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name},
            "spec": {"holderIdentity": holder},
        });
        node.write("lease.json", lease.to_string());
        let create = format!("kubectl -n kube-system --token {token} create -f lease.json");
        rig.fails(&create, 1, &[refusal]);
    }

    rig.ok("helm -n kube-system uninstall devagent --timeout 3m");
    assert_eq!(leases(&rig) + &taints(&rig), "");
    let rest = rig.ok("kubectl get -A -o name roles,rolebindings,validatingadmissionpolicies");
    assert!(!rest.contains("devagent"), "{rest}");
}
