//! `compose`: a file to merge into a project with a second `-f`.

use devagent_catalog::Mount;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::quote::{self, without_empty};
use crate::render::RenderContext;
use crate::shared::bundle::Bundle;

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let bundle = Bundle::for_engine(context);
    let mut volumes = bundle.binds().into_iter().map(Value::from).collect_vec();
    volumes.extend(bundle.long_mounts().map(long_volume));

    let name = context.options.service.as_deref().unwrap_or("app");
    let service = without_empty(json!({
        "devices": bundle.devices(),
        "environment": bundle.env,
        "volumes": volumes,
        "group_add": bundle.group_ids(),
        "cap_add": bundle.capabilities(),
        "runtime": bundle.runtime,
    }));

    // Compose expands `$` even inside quotes.
    quote::yaml(&json!({"services": {name: service}})).replace('$', "$$")
}

/// `create_host_path` is off because Compose otherwise hands Docker the short form, which cannot
/// hold a colon.
fn long_volume(mount: &Mount) -> Value {
    json!({
        "type": "bind",
        "source": mount.host,
        "target": mount.container,
        "read_only": !mount.writable,
        "bind": {"create_host_path": false},
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn a_dollar_sign_is_not_expanded() {
        let mut inventory = inventory_of("goya");
        inventory.devices[0].nodes = vec!["/dev/$HOME".to_owned()];
        assert!(rendered(&inventory, "hl0", render).contains(r#"- "/dev/$$HOME:/dev/$$HOME:rwm""#));
    }
}
