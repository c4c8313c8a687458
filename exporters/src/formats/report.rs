//! `report`: all that `devagent fleet` compares, as one line.

use std::sync::Arc;

use devagent_catalog::Inventory;
use devagent_catalog::fleet::Report;

use crate::formats::slurm::definition;
use crate::render::RenderContext;

pub(crate) fn render(context: &RenderContext<'_>) -> String {
    let node = context.subject.inventory.node.clone();
    let devices = context.subject.devices().cloned().collect();

    let mut report = Report::of(&Inventory::new(node, devices));
    let definition = definition::of(context.subject.inventory, context.settings);
    report.slurm = Some(Arc::new(definition));
    if let Some(name) = &context.options.node_name {
        report.node = Some(name.clone());
    }
    serde_json::to_string(&report).unwrap_or_default() + "\n"
}
