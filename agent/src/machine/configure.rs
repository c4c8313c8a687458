//! Applies the config to the devices that a scan has found.

use devagent_catalog::{Device, DeviceForm, DeviceId, Grade, Inventory, Kind, Owner, Tenancy};

use crate::config::extras;
use crate::config::keys::{Config, DeviceRule};
use crate::machine::host::Machine;

impl Machine {
    /// `scheduler` is the default owner, where the caller knows of one.
    pub fn configure(&self, inventory: &mut Inventory, config: &Config, scheduler: Option<Owner>) {
        let owner = match scheduler {
            Some(scheduler) => scheduler,
            None if config.has_slurm(&self.root) => Owner::Slurm,
            None => Owner::Local,
        };
        for device in &mut inventory.devices {
            device.policy.owner = owner;
        }

        if let Some(instance_type) = &config.node.instance_type {
            inventory.node.instance_type = Some(instance_type.clone());
        }
        // A card that has gone missing still makes the small one beside it a display adapter.
        inventory.mark_display_adapters();

        for rule in &config.devices {
            self.apply_rule(rule, inventory);
        }
        inventory.node.unmet = config
            .expect
            .iter()
            .filter_map(|entry| entry.check(inventory))
            .collect();
    }

    fn apply_rule(&self, rule: &DeviceRule, inventory: &mut Inventory) {
        let (extras, notes) = extras::find(&self.root, &rule.nodes, &rule.mounts);
        let matched: Vec<DeviceId> = rule
            .selector
            .matches(inventory)
            .into_iter()
            .map(|device| device.id.clone())
            .collect();

        for device in &mut inventory.devices {
            if !matched.contains(&device.id) {
                continue;
            }
            if let Some(owner) = rule.owner {
                device.policy.owner = owner.into();
                device.policy.dedicated = true;
            }
            if let Some(slots) = rule.slots
                && !matches!(device.tenancy(), Tenancy::Single(_))
            {
                device.policy.slots = Some(slots);
            }
            if let Some(model) = &rule.model {
                device.set_model(model.clone());
            }

            device.policy.extras.nodes.extend_from_slice(&extras.nodes);
            device
                .policy
                .extras
                .mounts
                .extend_from_slice(&extras.mounts);
            device.notes.extend_from_slice(&notes);

            if let Some(is_lesser) = rule.lesser {
                set_lesser(device, is_lesser);
            }
        }
    }
}

fn set_lesser(device: &mut Device, is_lesser: bool) {
    match device.grade() {
        Some(Grade::Whole) if is_lesser && device.kind == Kind::Gpu => {
            device.form = Some(DeviceForm::Display)
        }
        Some(Grade::Lesser) if !is_lesser => device.form = None,
        _ => {}
    }
}
