//! Beside the GPU Operator, in dcgm-exporter's place, and the recipes for Kueue and Karpenter.

use devagent_tests::*;
use itertools::Itertools;

use crate::containers::install_nvidia_libraries;
use crate::deployment::{TEMPLATE, objects};
use crate::kubernetes_plugin::machine;

const GPU: &str = "nvidia.com/gpu";
const INSTANCE: &str = "nvidia.com/mig-3g.20gb";
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
const EXAMPLES: &str = "$CHECKOUT/packaging/kubernetes/examples";

fn nvidia_node(config: &str) -> Node {
    let mut node = machine("a100-mig", config);
    node.use_nvml_stand_in();
    node
}

fn is_nvml_loaded(rig: &Rig<'_>) -> bool {
    rig.run("test -e /proc/$(cat nvml/pid)/exe").status == 0
}

/// Sets the labels by which the operator's managers stop and start the driver's clients. This site
/// has turned the operator's device plugin off.
fn set_clients(rig: &Rig<'_>, value: &str) {
    let labels = ["client", "dcgm", "dcgm-exporter", "gpu-feature-discovery"]
        .map(|client| format!("nvidia.com/gpu.deploy.{client}={value}"));
    label(rig, &labels.join(" "));
    label(rig, "nvidia.com/gpu.deploy.device-plugin=false");
}

fn label(rig: &Rig<'_>, labels: &str) {
    rig.ok(&format!("kubectl label --overwrite node rig {labels}"));
}

fn wait_for_reason(node: &Node, words: &str) {
    wait_for_text(words, || node.device("gpu0")["health"].to_string());
}

/// The labels change in the order of k8s-driver-manager's `uninstallDriver`, the operator's upgrade
/// controller and mig-parted's `Reconfigure.Run`.
#[test]
#[ignore = "needs a rig"]
fn the_gpu_operator_changes_the_mig_mode_and_the_driver() {
    let node = nvidia_node("[kubernetes]\ntaint = 'devagent.io/fault:NoSchedule'\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    install_nvidia_libraries(&rig);
    set_clients(&rig, "true");
    let agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(GPU, 3);
    rig.wait_for_allocatable(INSTANCE, 1);
    assert!(is_nvml_loaded(&rig));

    label(&rig, "nvidia.com/mig.config.state=pending");
    set_clients(&rig, "paused-for-mig-change");
    wait_for(false, || is_nvml_loaded(&rig));
    rig.wait_for_allocatable(GPU, 0);
    rig.wait_for_allocatable(INSTANCE, 0);
    node.ok("devagent nvml resume; touch nvml/whole");
    wait_for_reason(&node, "the GPU Operator is at work");
    assert!(!is_nvml_loaded(&rig));
    set_clients(&rig, "true");
    label(&rig, "nvidia.com/mig.config.state=success");
    rig.wait_for_allocatable(GPU, 4);
    rig.wait_for_allocatable(INSTANCE, 0);

    label(&rig, &format!("{UPGRADE_STATE}=pod-restart-required"));
    wait_for(false, || is_nvml_loaded(&rig));
    set_clients(&rig, "paused-for-driver-upgrade");
    // An agent that starts in the middle of the work lets go too.
    drop(agent);
    let _agent = rig.serve("--kubernetes plugin");
    wait_for_reason(&node, "pod-restart-required");
    wait_for(false, || is_nvml_loaded(&rig));

    let driver = Driver::unload(&node);
    set_clients(&rig, "true");
    label(&rig, &format!("{UPGRADE_STATE}-"));
    wait_for_reason(&node, "waiting for the driver");
    rig.wait_for_allocatable(GPU, 0);
    driver.load();
    rig.wait_for_allocatable(GPU, 4);
    assert!(is_nvml_loaded(&rig));
    rig.start_pod("job", json!({GPU: 4}));
    assert!(!rig.ok("kubectl get events -A").contains("DeviceFault"));
    assert_eq!(
        rig.ok("kubectl get node rig -o jsonpath={.spec.taints}"),
        ""
    );

    // With no operator at work, the same loss is a fault.
    Driver::unload(&node);
    wait_for(["incomplete"], || {
        column(&node.device("gpu0")["faults"], "code")
    });
}

#[test]
#[ignore = "needs a rig"]
fn a_card_that_fails_during_the_operators_work_is_reported() {
    let node = nvidia_node("[kubernetes]\nsummary = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    install_nvidia_libraries(&rig);
    node.write("root/dev/kmsg", "");
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(GPU, 3);
    wait_for(0, || rig.run("devagent fleet --kubernetes --check").status);

    label(&rig, "nvidia.com/mig.config.state=pending");
    rig.wait_for_allocatable(GPU, 0);
    rig.ok("devagent fleet --kubernetes --check");

    node.ok("echo '3,1,1000,-;NVRM: Xid (PCI:0000:1a:00): 79, pid=7' >>root/dev/kmsg");
    wait_for_text("xid-79", || node.ok("devagent history --type fault --json"));
    wait_for_text("DevagentRebootRequired", || {
        rig.ok("kubectl get node rig -o jsonpath={.status.conditions}")
    });
}

/// NVIDIA's kernel module, while it is unloaded.
struct Driver<'a>(&'a Node);

impl<'a> Driver<'a> {
    fn unload(node: &'a Node) -> Self {
        node.ok("cd root; paths=$(find sys -name driver -lname '*/nvidia'; \
                 echo proc/driver/nvidia sys/bus/pci/drivers/nvidia)
             tar -cf ../driver.tar $paths; rm -r $paths");
        Self(node)
    }

    fn load(self) {
        self.0.ok("tar -C root -xf driver.tar");
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_shared_gpu_has_one_series_and_the_port_names_no_pod_unless_asked() {
    let config = |more: &str| {
        format!(
            "[telemetry]\ninterval = '100ms'\n[[devices]]\nmatch = 'gpu'\nslots = 2\n\
             [metrics]\nlisten = '127.0.0.1:9400'\ndcgm_names = true\n{more}"
        )
    };
    let mut node = nvidia_node(&config(""));
    if !tools(&mut node) {
        return;
    }
    let chart = format!("{TEMPLATE} --set metricsPort=9400,podMonitor.enabled=true");
    let chart = objects(&node, &chart);
    if !programs("viewers", &mut node) {
        return;
    }
    node.ok("touch nvml/whole");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    install_nvidia_libraries(&rig);
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(GPU, 8);
    rig.start_pod("alpha", json!({GPU: 4}));
    rig.start_pod("beta", json!({GPU: 4}));

    let scrape = || rig.ok("curl -fs --noproxy '*' http://127.0.0.1:9400/metrics");
    let power = |label: &str| {
        scrape()
            .lines()
            .filter(|line| line.starts_with("DCGM_FI_DEV_POWER_USAGE{") && line.contains(label))
            .count()
    };
    wait_for_text("pod=\"beta\"", || {
        node.http().get("/metrics").as_str().unwrap().to_owned()
    });
    wait_for(4, || power("Hostname=\"rig\""));
    let anonymous = scrape();
    assert_has(&anonymous, &["devagent_device_holder_info"]);
    for name in ["alpha", "beta", "\"default\"", "\"main\""] {
        assert!(!anonymous.contains(name), "{name} in {anonymous}");
    }

    node.configure(&config("name_holders = true"));
    wait_for((4, 4), || (power("pod=\"alpha\""), power("")));
    assert_prometheus_names_the_holder(&rig, named(&chart, "PodMonitor", "devagent"));
    node.configure(&config("name_holders = true\ndcgm_per_holder = true"));
    wait_for((4, 8), || (power("pod=\"beta\""), power("")));
}

/// Scrapes as the Prometheus Operator would for the chart's PodMonitor.
fn assert_prometheus_names_the_holder(rig: &Rig<'_>, pod_monitor: &Value) {
    let endpoint = &pod_monitor["spec"]["podMetricsEndpoints"][0];
    let rules = endpoint["metricRelabelings"]
        .to_string()
        .replace("sourceLabels", "source_labels")
        .replace("targetLabel", "target_label");
    let labels = json!({"namespace": "kube-system", "pod": "agent", "container": "devagent"});
    let scrape = json!({
        "job_name": "devagent",
        "scrape_interval": "1s",
        "honor_labels": endpoint["honorLabels"],
        "metric_relabel_configs": rules.parse::<Value>().unwrap(),
        "static_configs": [{"targets": ["127.0.0.1:9400"], "labels": labels}],
    });
    let config = json!({"scrape_configs": [scrape]});
    rig.node.write("prometheus.yml", config.to_string());
    let prometheus = rig.spawn(
        "exec prometheus --config.file prometheus.yml --storage.tsdb.path data \
         --web.listen-address 127.0.0.1:9090",
    );
    prometheus.wait_to_say("ready to receive web requests");

    for series in [
        r#"DCGM_FI_DEV_POWER_USAGE{exported_pod="alpha",exported_namespace="default"}"#,
        r#"DCGM_FI_DEV_POWER_USAGE{exported_container="main",pod="agent"}"#,
        r#"devagent_device_holder_info{pod="alpha",namespace="default"}"#,
    ] {
        let ask = format!(
            "curl -sS --noproxy '*' --data-urlencode 'query=count({series})' \
             127.0.0.1:9090/api/v1/query"
        );
        wait_for("4", || {
            rig.json(&ask)["data"]["result"][0]["value"][1].clone()
        });
    }
}

fn example(node: &Node, file: &str) -> Vec<Value> {
    objects(node, &format!("cat {EXAMPLES}/{file}.yaml"))
}

fn named<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects
        .iter()
        .find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

/// Kueue counts a claim only if it has an exact count of a class that its configuration maps.
fn assert_kueue_can_count_the_job(node: &Node) {
    let chart = objects(node, &format!("{TEMPLATE} --set mode=dra"));
    let queues = example(node, "kueue");
    let group = &named(&queues, "ClusterQueue", "accelerators")["spec"]["resourceGroups"][0];
    let covered = group["coveredResources"].as_array().unwrap();

    let mut mapped = Vec::new();
    let config = &example(node, "kueue-config")[0];
    let mappings = &config["resources"]["deviceClassMappings"];
    for mapping in mappings.as_array().unwrap() {
        assert!(covered.contains(&mapping["name"]), "{mapping}");
        let class = &mapping["deviceClassNames"][0];
        named(&chart, "DeviceClass", class.as_str().unwrap());
        mapped.push(class);
    }

    let job = &example(node, "kueue-job")[0];
    let claim = &job["spec"]["template"]["spec"]["resourceClaims"][0];
    let name = claim["resourceClaimTemplateName"].as_str().unwrap();
    let devices = &named(&chart, "ResourceClaimTemplate", name)["spec"]["spec"]["devices"];
    let request = &devices["requests"][0]["exactly"];
    assert_eq!(request["count"], 4);
    assert!(mapped.contains(&&request["deviceClassName"]), "{request}");
}

/// Neither controller runs here. The test does what each does to a Node or a Job, and checks that
/// what the recipes promise them is what devagent then offers.
#[test]
#[ignore = "needs a rig"]
fn the_recipes_name_what_a_node_really_has() {
    let mut node = machine("trn1.32xlarge", "[kubernetes]\nlabels = true\n");
    if !tools(&mut node) {
        return;
    }
    assert_kueue_can_count_the_job(&node);
    let (queues, karpenter) = (example(&node, "kueue"), example(&node, "karpenter"));
    let labels_of = |flavour: &str| {
        let labels = &named(&queues, "ResourceFlavor", flavour)["spec"]["nodeLabels"];
        let labels = labels.as_object().unwrap().iter();
        labels
            .map(|(key, value)| format!("{key}={}", value.as_str().unwrap()))
            .join(" ")
    };
    let h100 = Node::demo("h100").ok("devagent export labels");
    assert!(h100.lines().contains(labels_of("h100").as_str()), "{h100}");

    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let template = &named(&karpenter, "NodePool", "trainium")["spec"]["template"];
    let selector = &named(&queues, "ResourceFlavor", "trainium")["spec"]["nodeLabels"];
    assert_eq!(*selector, template["metadata"]["labels"]);
    label(&rig, &labels_of("trainium"));
    let agent = rig.serve("--kubernetes plugin");
    let overlay = &named(&karpenter, "NodeOverlay", "trn1-groups")["spec"];
    for (resource, count) in overlay["capacity"].as_object().unwrap() {
        rig.wait_for_allocatable(resource, count.as_u64().unwrap().try_into().unwrap());
    }
    wait_for(overlay["requirements"][0]["values"][0].clone(), || {
        let own = rig.json("kubectl get node rig -o json");
        own["metadata"]["labels"]["node.kubernetes.io/instance-type"].clone()
    });

    drop(agent);
    let _agent = rig.serve("--kubernetes dra");
    rig.ok(&format!(
        "{TEMPLATE} --set mode=dra -s templates/dra.yaml | kubectl apply -f -"
    ));
    let mut job = example(&node, "kueue-job").remove(0);
    job["spec"]["suspend"] = json!(false);
    let pod = &mut job["spec"]["template"]["spec"];
    pod["nodeSelector"] = selector.clone();
    pod["hostNetwork"] = json!(true);
    pod["containers"][0]["image"] = json!("localhost/busybox:rig");
    rig.apply(&job);
    rig.ok("kubectl wait job/queued --for condition=Complete --timeout 2m");
    assert_eq!(rig.ok("kubectl logs job/queued").lines().count(), 4);
}
