//! `labels`: what the node has, as a Node Feature Discovery file.

use itertools::Itertools;

use crate::render::RenderContext;
use crate::shared::labels;

pub(crate) fn render(context: &RenderContext<'_>) -> String {
    let devices = context.subject.devices().collect_vec();
    let labels = labels::all(
        context.subject.inventory,
        &devices,
        &context.settings.kubernetes,
    );
    labels
        .iter()
        .map(|(key, value)| format!("{key}={value}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Holder, HolderKind};

    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn a_fault_lowers_the_count_and_changes_nothing_else() {
        let mut inventory = inventory_of("goya");
        let before = rendered(&inventory, "all", |context| render(context));
        inventory.devices[0].set_health(devagent_catalog::Health::unhealthy("hot", "it cools"));
        assert_eq!(
            rendered(&inventory, "all", |context| render(context)),
            before.replace("count=2", "count=1")
        );
    }

    #[test]
    fn no_label_depends_on_who_holds_the_devices() {
        let mut inventory = inventory_of("trn1.32xlarge");
        let before = rendered(&inventory, "all", |context| render(context));
        assert!(before.contains("largest-free-group=16\n"));
        inventory.devices[1]
            .occupancy
            .holders
            .push(Holder::new(HolderKind::Pod, "a/b".to_owned()));
        assert_eq!(
            rendered(&inventory, "all", |context| render(context)),
            before
        );
    }
}
