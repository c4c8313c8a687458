//! `docker`, `docker-args` and `docker-api`. Podman takes the same.

use devagent_catalog::Mount;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::formats::container::engine::mapping;
use crate::quote::{self, pretty, without_empty};
use crate::render::{Options, RenderContext, Subject};
use crate::settings::Settings;
use crate::shared::bundle::{Bundle, nodes};

/// One value for `--device` on each line.
pub(crate) fn device_list(context: &mut RenderContext<'_>) -> String {
    let held = context.usable_together();
    nodes(&held)
        .iter()
        .map(|node| mapping(node) + "\n")
        .collect()
}

/// The options for `docker run`, and any warnings.
pub fn arguments(subject: &Subject<'_>, settings: &Settings) -> (Vec<String>, Vec<String>) {
    let options = Options::default();
    let mut context = RenderContext::new(subject, settings, &options);
    let bundle = Bundle::for_engine(&mut context);
    (run_options(&bundle), context.warnings)
}

/// The options for `docker run`, quoted for a shell.
pub(crate) fn command_line(context: &mut RenderContext<'_>) -> String {
    quote::shell_line(&run_options(&Bundle::for_engine(context)))
}

fn run_options(bundle: &Bundle) -> Vec<String> {
    let repeated_options = [
        ("--device", bundle.devices()),
        ("--env", bundle.env_entries()),
        ("--volume", bundle.binds()),
        ("--mount", bundle.long_mounts().map(mount_option).collect()),
        ("--group-add", bundle.group_ids()),
        ("--cap-add", bundle.capabilities()),
    ];

    let mut words = Vec::new();
    for (flag, values) in repeated_options {
        for value in values {
            words.extend([flag.to_owned(), value]);
        }
    }
    if let Some(runtime) = &bundle.runtime {
        words.extend(["--runtime".to_owned(), runtime.clone()]);
    }
    words
}

fn mount_option(mount: &Mount) -> String {
    let Mount {
        host, container, ..
    } = mount;
    let flag = if mount.writable { "" } else { ",readonly" };
    format!("type=bind,source={host},target={container}{flag}")
}

/// The body of `POST /containers/create`, without the image.
pub(crate) fn create_body(context: &mut RenderContext<'_>) -> String {
    let bundle = Bundle::for_engine(context);

    let mut host_config = json!({
        "Devices": bundle.nodes.iter().map(|node| api_device(node)).collect_vec(),
        "Binds": bundle.binds(),
        "Mounts": bundle.long_mounts().map(api_mount).collect_vec(),
        "GroupAdd": bundle.group_ids(),
        "CapAdd": bundle.capabilities(),
        "Runtime": bundle.runtime,
    });
    if !bundle.cdi_names.is_empty() {
        host_config["DeviceRequests"] = json!([{"Driver": "cdi", "DeviceIDs": bundle.cdi_names}]);
    }
    pretty(&json!({"Env": bundle.env_entries(), "HostConfig": without_empty(host_config)}))
}

/// All three fields are given, since only Docker's CLI has defaults for them and its daemon has
/// none.
fn api_device(node: &str) -> Value {
    json!({"PathOnHost": node, "PathInContainer": node, "CgroupPermissions": "rwm"})
}

fn api_mount(mount: &Mount) -> Value {
    json!({
        "Type": "bind",
        "Source": mount.host,
        "Target": mount.container,
        "ReadOnly": !mount.writable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn nics_come_first_and_each_file_once() {
        let list = rendered(&inventory_of("mi300x"), "gpu0 gpu1 mlx5_0", device_list);
        let files = list
            .lines()
            .map(|line| line.split(':').next().unwrap())
            .join(" ");
        assert_eq!(
            files,
            "/dev/infiniband/uverbs1 /dev/infiniband/rdma_cm /dev/dri/card1 /dev/dri/card9 \
             /dev/dri/renderD128 /dev/dri/renderD136 /dev/kfd"
        );
    }

    #[test]
    fn only_rdma_gets_the_right_to_lock_memory() {
        let inventory = inventory_of("hl205");
        assert_eq!(
            parsed(&rendered(&inventory, "mlx5_0", create_body))["HostConfig"]["CapAdd"],
            json!(["IPC_LOCK"])
        );
        assert!(!rendered(&inventory, "accel0", command_line).contains("--cap-add"));
    }
}
