//! The node's lines for slurm.conf and gres.conf, as its report carries them to `fleet --export`.

use devagent_catalog::fleet::Definition;
use devagent_catalog::{Held, Inventory, Preferences};
use itertools::Itertools;

use crate::formats::slurm::model::Model;
use crate::formats::slurm::types::Naming;
use crate::formats::slurm::{gres, node};
use crate::render::{Options, RenderContext, RenderError, Subject};
use crate::settings::Settings;

/// The lines have the form and the types of a new gres.conf.
pub fn of(inventory: &Inventory, settings: &Settings) -> Definition {
    let subject = Subject {
        inventory,
        held: inventory.devices.iter().map(Held::whole).collect(),
        numbering: &inventory.devices.iter().collect_vec(),
        grant: None,
        hidden: &[],
        preferences: &Preferences::default(),
    };
    let options = Options::default();

    match write(&mut RenderContext::new(&subject, settings, &options)) {
        Ok(definition) => definition,
        Err(error) => Definition::Error(error.0),
    }
}

fn write(context: &mut RenderContext<'_>) -> Result<Definition, RenderError> {
    let inventory = context.subject.inventory;
    let has_accelerator = inventory
        .devices
        .iter()
        .any(|device| !device.is_nic() && !device.is_set_aside());

    let model = match Model::new(context, Naming::Product) {
        Ok(model) => model,
        Err(error) if has_accelerator => return Err(error),
        Err(_) => Model {
            inventory,
            entries: Vec::new(),
        },
    };
    let gres_conf = gres::write_forms(&model, context)?.body.into_text();
    Ok(Definition::Lines {
        node: node::settings(&model),
        devices: gres_conf.lines().map(str::to_owned).collect(),
    })
}
