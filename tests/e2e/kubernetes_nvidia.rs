//! What a pod gets with an NVIDIA GPU, under the device plugin and under DRA.

use devagent_tests::*;

use crate::containers::install_nvidia_libraries;
use crate::kubernetes_dra::{add_classes, slices};
use crate::kubernetes_plugin::{count_numbered, machine, pod};
use crate::kubernetes_stand_in::VendorPlugin;

const GPU: &str = "nvidia.com/gpu";
const CHANNEL: &str = "/dev/nvidia-caps-imex-channels/channel0";
const WITH_CHANNELS: &str = "[kubernetes]\nimex_channels = true\n";
const NVIDIA_DRIVER: &str = "compute-domain.nvidia.com";

fn claim_for(rig: &Rig<'_>, name: &str, class: &str) -> Value {
    let request = json!({"name": "device", "exactly": {"deviceClassName": class}});
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [request]}},
    }));
    rig.json(&format!("kubectl get resourceclaim {name} -o json"))
}

/// Runs a pod with one GPU and these other claims, and says whether it has the channel.
fn gets_channel(rig: &Rig<'_>, mode: &str, name: &str, other_claims: &[&str]) -> bool {
    let mut claims = other_claims.to_vec();
    let mut manifest = pod(name, json!({GPU: 1}));
    if mode == "dra" {
        claim_for(rig, name, "gpu.devagent.io");
        claims.push(name);
        manifest = pod(name, json!({}));
    }

    let spec = &mut manifest["spec"];
    spec["containers"][0]["resources"]["claims"] =
        claims.iter().map(|claim| json!({"name": claim})).collect();
    spec["resourceClaims"] = claims
        .iter()
        .map(|claim| json!({"name": claim, "resourceClaimName": claim}))
        .collect();
    rig.apply(&manifest);

    let files = rig.nodes_in(name);
    assert_eq!(count_numbered(&files, "/dev/nvidia"), 1, "{files:?}");
    files.iter().any(|file| file == CHANNEL)
}

/// Serves the claim `domain`. As with NVIDIA's driver, a channel's only edit is its device file.
fn start_compute_domain(rig: &Rig<'_>) -> VendorPlugin {
    let kind = format!("k8s.{NVIDIA_DRIVER}/claim");
    let device =
        json!({"name": "channel-0", "containerEdits": {"deviceNodes": [{"path": CHANNEL}]}});
    let spec = json!({"cdiVersion": "0.5.0", "kind": kind, "devices": [device]});
    rig.node.write("domain.json", spec.to_string());
    rig.ok("mkdir -p /var/run/cdi; cp domain.json /var/run/cdi/");

    let expression = format!("device.driver == '{NVIDIA_DRIVER}'");
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": "channels"},
        "spec": {"selectors": [{"cel": {"expression": expression}}]},
    }));
    let claim = claim_for(rig, "domain", "channels");
    let uid = claim["metadata"]["uid"].as_str().unwrap();
    let cdi_name = format!("{kind}=channel-0");
    let driver = VendorPlugin::dra_driver(rig, NVIDIA_DRIVER, uid, "channel-0", &cdi_name);

    let pool = json!({"name": "rig", "generation": 1, "resourceSliceCount": 1});
    let devices = [json!({"name": "channel-0"})];
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": "channels"},
        "spec": {"driver": NVIDIA_DRIVER, "nodeName": "rig", "pool": pool, "devices": devices},
    }));
    driver
}

#[track_caller]
fn wait_for_gpus(rig: &Rig<'_>, mode: &str, count: usize) {
    if mode == "plugin" {
        rig.wait_for_allocatable(GPU, count.try_into().unwrap());
        return;
    }
    wait_for(count, || {
        slices(rig)
            .iter()
            .filter_map(|slice| slice["spec"]["devices"].as_array())
            .flatten()
            .filter(|device| device["attributes"]["class"]["string"] == "gpu")
            .count()
    });
}

fn check_libraries_and_channels(mode: &str) {
    const RESCAN: &str = "rescan = '200ms'\n";
    let node = machine("gb200", RESCAN);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let configure = |more: &str| node.configure(&format!("{FAST}{RESCAN}{more}"));
    add_classes(&rig);

    // A driver container has loaded the driver, and has yet to show its libraries.
    node.ok("mkdir -p root/run/nvidia/driver");
    let _agent = rig.serve(&format!("--kubernetes {mode}"));
    wait_for_text("the libraries of driver", || node.ok("devagent ls"));
    wait_for_text("the libraries of driver", || rig.ok("kubectl get events"));
    wait_for_gpus(&rig, mode, 0);
    configure("[containers]\ndriver_files = 'vendor-runtime'\n");
    wait_for_gpus(&rig, mode, 4);
    configure("");
    wait_for_gpus(&rig, mode, 0);
    install_nvidia_libraries(&rig);
    wait_for_gpus(&rig, mode, 4);

    let _domain = start_compute_domain(&rig);
    assert!(gets_channel(&rig, mode, "member", &["domain"]));
    assert!(!gets_channel(&rig, mode, "stranger", &[]));
    assert_eq!(
        rig.ok("kubectl exec stranger -- cat /usr/lib64/libcuda.so.1"),
        "libcuda"
    );
    let findings = || node.run("devagent doctor").stdout;
    assert_has(&findings(), &["kubernetes.imex_channels"]);

    // The count shows that the agent has the new config.
    configure(&format!(
        "{WITH_CHANNELS}[[devices]]\nmatch = 'gpu3'\nowner = 'none'\n"
    ));
    wait_for_gpus(&rig, mode, 3);
    assert!(gets_channel(&rig, mode, "trusted", &[]));
    assert!(!findings().contains("imex_channels"));
}

#[test]
#[ignore = "needs a rig"]
fn the_plugin_waits_for_libraries_and_gives_a_channel_only_if_asked() {
    check_libraries_and_channels("plugin");
}

#[test]
#[ignore = "needs a rig"]
fn the_dra_driver_waits_for_libraries_and_gives_a_channel_only_if_asked() {
    check_libraries_and_channels("dra");
}
