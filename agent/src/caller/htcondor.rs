//! The devices that HTCondor has assigned to the caller's slot.

use devagent_catalog::{Device, Inventory};
use devagent_exporters::{HTCONDOR_RESOURCES, htcondor_id};

use crate::base::process::Variables;

/// A variable with this prefix lists what the slot has of one resource.
const ASSIGNED_PREFIX: &str = "_CONDOR_ASSIGNED";
/// HTCondor's own discovery can give GPUs names that start with these. It then limits the GPUs with
/// their runtime's variable.
const RUNTIME_PREFIXES: [&str; 2] = ["CUDA", "OCL"];
const MACHINE_AD: &str = "_CONDOR_MACHINE_AD";
const LONGEST_JOB_ID: usize = 128;

pub struct Slot {
    assigned: Vec<Resource>,
    /// The entries of every resource of the machine.
    detected: Vec<String>,
}

/// What a slot has of one resource.
struct Resource {
    /// In upper case.
    name: String,
    entries: Vec<String>,
}

impl Resource {
    /// Whether HTCondor hands out devices like this one as this resource, by names that devagent
    /// can read.
    fn covers(&self, device: &Device) -> bool {
        let is_for_role = HTCONDOR_RESOURCES
            .iter()
            .any(|(name, role)| name.eq_ignore_ascii_case(&self.name) && *role == device.role());
        is_for_role && !self.entries.iter().any(|entry| is_runtime_name(entry))
    }

    /// A daemon that was started with an earlier release's export names every device by its id.
    fn has_exported_id(&self, inventory: &Inventory) -> bool {
        let mut ids = inventory
            .devices
            .iter()
            .flat_map(|device| [device.id.as_str(), htcondor_id(device)]);
        ids.any(|id| self.entries.iter().any(|entry| entry == id))
    }
}

impl Slot {
    /// `None` outside a job.
    pub fn of(variables: &Variables) -> Option<Self> {
        let mut assigned = Vec::new();
        for (variable, list) in variables {
            if let Some(name) = variable.to_ascii_uppercase().strip_prefix(ASSIGNED_PREFIX) {
                assigned.push(Resource {
                    name: name.to_owned(),
                    entries: split_entries(list),
                });
            }
        }

        // A slot that has none of a resource may get no variable for it.
        let detected = match variables.get(MACHINE_AD) {
            Some(path) => read_detected_entries(path),
            None => Vec::new(),
        };

        if assigned.is_empty() && detected.is_empty() {
            return None;
        }
        Some(Self { assigned, detected })
    }

    /// A device that HTCondor does not hand out is allowed.
    pub fn allows(&self, device: &Device, inventory: &Inventory) -> bool {
        self.has(device) || !self.is_handed_out(device, inventory)
    }

    fn has(&self, device: &Device) -> bool {
        let mut entries = self.assigned.iter().flat_map(|resource| &resource.entries);
        entries.any(|entry| names_device(entry, device))
    }

    fn is_handed_out(&self, device: &Device, inventory: &Inventory) -> bool {
        self.detected
            .iter()
            .any(|entry| names_device(entry, device))
            || inventory
                .devices
                .iter()
                .any(|other| other.kind == device.kind && self.has(other))
            || self.assigned.iter().any(|resource| resource.covers(device))
    }

    /// Whether a variable's value is the slot's list of the ids that devagent exported. By default
    /// HTCondor copies that list to the runtimes' variables, whatever the devices' vendor.
    pub fn is_copy(&self, value: &str, inventory: &Inventory) -> bool {
        let entries = split_entries(value);
        self.assigned
            .iter()
            .any(|resource| resource.entries == entries && resource.has_exported_id(inventory))
    }
}

/// Removes the path of the machine's ad, for a reader that must not open it. Returns whether only
/// that path told of a slot, which then has no device.
pub(super) fn drop_machine_ad(variables: &mut Variables) -> bool {
    variables.remove(MACHINE_AD).is_some() && Slot::of(variables).is_none()
}

/// The entries of the `Detected…` attributes in the machine's ad.
fn read_detected_entries(path: &str) -> Vec<String> {
    let ad = match std::fs::read_to_string(path) {
        Ok(ad) => ad,
        Err(error) => {
            tracing::debug!("cannot read HTCondor's machine ad {path:?}: {error}");
            return Vec::new();
        }
    };

    let mut entries = Vec::new();
    for line in ad.lines() {
        if let Some((attribute, list)) = line.split_once('=')
            && attribute.starts_with("Detected")
        {
            entries.extend(split_entries(list));
        }
    }
    entries
}

fn split_entries(list: &str) -> Vec<String> {
    list.split([',', ' ', '"'])
        .filter(|entry| !entry.is_empty())
        .map(str::to_owned)
        .collect()
}

/// An entry names a device by its id, or by the start of its UUID.
fn names_device(entry: &str, device: &Device) -> bool {
    if entry == device.id.as_str() {
        return true;
    }
    let Some(uuid) = &device.uuid else {
        return false;
    };
    entry.len() > "GPU-".len()
        && uuid
            .to_ascii_lowercase()
            .starts_with(&entry.to_ascii_lowercase())
}

fn is_runtime_name(entry: &str) -> bool {
    RUNTIME_PREFIXES
        .iter()
        .any(|prefix| entry.starts_with(prefix))
}

/// The name of the job's scratch folder, which tells the job from the others on the node.
pub fn job_id(variables: &Variables) -> Option<&str> {
    let scratch = variables.get("_CONDOR_SCRATCH_DIR")?;
    scratch
        .rsplit('/')
        .find(|part| part.starts_with("dir_") && part.len() <= LONGEST_JOB_ID)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn a_slot_names_its_gpu_by_uuid_or_by_id() {
        let inventory = inventory_of("h100");
        let (own, other) = (&inventory.devices[2], &inventory.devices[3]);

        for entry in [own.uuid.as_deref().unwrap(), own.id.as_str()] {
            let variables =
                Variables::from([("_CONDOR_AssignedGPUs".to_owned(), entry.to_owned())]);
            let slot = Slot::of(&variables).unwrap();
            assert!(slot.allows(own, &inventory) && !slot.allows(other, &inventory));
            assert!(slot.is_copy(entry, &inventory));
            assert!(!slot.is_copy(htcondor_id(other), &inventory));
        }
    }
}
