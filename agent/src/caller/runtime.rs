//! A runtime such as CUDA that has already started in the caller's process. It has read its
//! variables once, so the devices that it saw then are the only ones that the process can use.

use devagent_catalog::{
    Count, Device, DeviceId, Environment, Family, Held, Inventory, Preferences, Request, Site,
    Visibility, text,
};
use itertools::Itertools;
use serde::Deserialize;

use crate::base::failure::{Code, Failure, Result};
use crate::base::process::Variables;

/// What a process has observed of itself.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Observations {
    /// Oldest first.
    pub sightings: Vec<Sighting>,
    /// The UUIDs of the devices that the CUDA driver lists, if it has been initialised.
    pub cuda: Vec<String>,
    /// Whether NVML is loaded.
    pub nvml: bool,
}

/// Signs of a runtime, and the variables that the process had when they appeared.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sighting {
    /// The files that are open.
    pub files: Vec<String>,
    /// Whether a framework says that it has started on the GPUs.
    pub framework: bool,
    pub variables: Variables,
}

/// One family's runtime.
#[derive(Debug)]
pub struct Runtime<'a> {
    inventory: &'a Inventory,
    family: Family,
    /// The devices that it sees, in its own order.
    seen: Vec<Held<'a>>,
}

impl Observations {
    /// The runtime of a family, if it has started. `scope_under` gives the devices that some
    /// variables leave the process, and `current` are its variables now.
    pub fn runtime<'a>(
        &self,
        family: Family,
        inventory: &'a Inventory,
        current: &Variables,
        scope_under: impl Fn(&Variables) -> Vec<Visibility>,
    ) -> Option<Runtime<'a>> {
        let devices = inventory
            .devices
            .iter()
            .filter(|device| device.family == family)
            .collect_vec();
        let first_sighting = self.sightings.iter().find(|sighting| {
            devices
                .iter()
                .any(|device| self.shows_start(sighting, device))
        });
        let has_cuda = family == Family::Nvidia && !self.cuda.is_empty();

        let visible = if has_cuda && let Some(listed) = self.listed_by_cuda(&devices) {
            listed
        } else if let Some(sighting) = first_sighting {
            scope_under(&sighting.variables)
        } else if has_cuda {
            scope_under(current)
        } else {
            return None;
        };
        Some(Runtime {
            inventory,
            family,
            seen: resolve(&visible, family, inventory),
        })
    }

    fn shows_start(&self, sighting: &Sighting, device: &Device) -> bool {
        let has_own_file = is_any_open(&device.nodes, sighting);
        let has_shared_file = is_any_open(&device.shared_nodes, sighting);
        match device.family {
            // NVML opens the same files as CUDA, and reads no variable.
            Family::Nvidia => {
                sighting.framework || (!self.nvml && (has_own_file || has_shared_file))
            }
            // Monitors and graphics open a card's own file, and ROCm opens /dev/kfd.
            Family::Amd => sighting.framework || has_shared_file,
            // No variable chooses among these.
            Family::Accel => false,
            _ => has_own_file && !device.is_nic(),
        }
    }

    /// `None` if the inventory does not have all of these UUIDs, as without NVML.
    fn listed_by_cuda(&self, devices: &[&Device]) -> Option<Vec<Visibility>> {
        let mut listed = Vec::new();
        for uuid in &self.cuda {
            let device = devices.iter().find(|device| has_uuid(device, uuid))?;
            listed.push(Visibility::whole(device));
        }
        Some(listed)
    }
}

/// Under a root, a device file has that folder before its path.
fn is_any_open(nodes: &[String], sighting: &Sighting) -> bool {
    let mut pairs = nodes.iter().cartesian_product(&sighting.files);
    pairs.any(|(node, file)| file.ends_with(node))
}

/// CUDA gives the bare digits of a `GPU-` or `MIG-` UUID.
fn has_uuid(device: &Device, digits: &str) -> bool {
    let uuid = device.uuid.as_deref();
    uuid.is_some_and(|uuid| uuid.replace('-', "").ends_with(digits))
}

/// The family's devices among `visible`. A display adapter beside real cards is left out, since no
/// request for a GPU means it.
fn resolve<'a>(visible: &[Visibility], family: Family, inventory: &'a Inventory) -> Vec<Held<'a>> {
    let mut held = Vec::new();
    for one in visible {
        if let Some(device) = inventory.device(&one.device)
            && device.family == family
        {
            let units = one.units.clone();
            held.push(Held { device, units });
        }
    }

    let all = held.iter().map(|one| one.device).collect_vec();
    held.retain(|one| !one.device.is_passed_over(all.iter().copied()));
    held
}

impl Runtime<'_> {
    /// The variables that leave a process just what this runtime sees.
    pub fn environment(&self, hidden: &[DeviceId], preferences: &Preferences) -> Environment {
        let site = Site::Host { hidden };
        Environment::new(self.inventory, &self.seen, &self.seen, site, preferences)
    }

    /// Fails unless the caller's limits still leave it all that the runtime sees.
    pub fn check_scope(&self, within: &[Visibility]) -> Result<()> {
        let is_within = self.seen.iter().all(|held| {
            within.iter().any(|one| {
                one.device == held.device.id
                    && one.units.as_ref().is_none_or(|units| {
                        held.unit_indices().iter().all(|unit| units.contains(unit))
                    })
            })
        });
        if self.seen.is_empty() || !is_within {
            return Err(self.refuse("the process's variables or limits now leave it other devices"));
        }
        Ok(())
    }

    /// Fails if the request is for fewer or more devices than the runtime sees, so that it does
    /// not queue only to be refused. Where a term may count units, only the grant can tell.
    pub fn check_count(&self, terms: &[String]) -> Result<()> {
        let request = Request::parse(terms, self.inventory)?;
        let has_units = self.seen.iter().any(|held| held.device.units.is_some());
        let mut asked = 0_usize;
        for term in request.terms() {
            let mut seen = self.seen.iter();
            if !seen.any(|held| term.selector.matches(held.device)) {
                continue;
            }
            match term.count {
                Count::Exactly(count) if !has_units => {
                    asked = asked.saturating_add(count as usize);
                }
                Count::Exactly(_) | Count::All => return Ok(()),
            }
        }

        if asked != 0 && asked != self.seen.len() {
            return Err(self.refuse(&format!("the request is for {request}")));
        }
        Ok(())
    }

    /// Fails unless a grant shows the process just what the runtime sees. A rank that has only
    /// some of those finds them by their places, so the order must then be the same too.
    pub fn check_grant(&self, granted: &[Device], shown: &[Visibility]) -> Result<()> {
        if granted.iter().all(|device| device.family != self.family) {
            return Ok(());
        }

        let shown = resolve(shown, self.family, self.inventory);
        let is_same = if self.is_covered_by(granted) {
            let sorted = listing(&shown).into_iter().sorted();
            sorted.eq(listing(&self.seen).into_iter().sorted())
        } else {
            listing(&shown) == listing(&self.seen)
        };
        if !is_same {
            return Err(self.refuse(&format!("the lease would show it {}", names(&shown))));
        }
        Ok(())
    }

    pub fn is_covered_by(&self, granted: &[Device]) -> bool {
        let mut seen = self.seen.iter();
        seen.all(|held| granted.iter().any(|device| device.id == held.device.id))
    }

    /// The number by which the runtime knows a device.
    pub fn place_of(&self, device: &Device) -> Option<usize> {
        let mut seen = self.seen.iter();
        seen.position(|held| held.device.id == device.id)
    }

    /// Adds to a refusal why no other devices were considered.
    pub fn explain(&self, mut failure: Failure) -> Failure {
        if matches!(failure.code, Code::Busy | Code::Never) {
            failure.message = format!("{}: {}", self.describe(), failure.message);
        }
        failure
    }

    fn refuse(&self, why: &str) -> Failure {
        Code::Never.because(format!(
            "{}, but {why}; take the lease before the runtime starts, or in a new process",
            self.describe()
        ))
    }

    fn describe(&self) -> String {
        let runtime = match self.family {
            Family::Nvidia => "CUDA",
            Family::Amd => "ROCm",
            _ => "the devices' runtime",
        };
        format!(
            "{runtime} has already started in this process and sees {}, which new variables \
             cannot change",
            names(&self.seen)
        )
    }
}

fn listing(held: &[Held<'_>]) -> Vec<(DeviceId, Vec<u32>)> {
    held.iter()
        .map(|one| (one.device.id.clone(), one.unit_indices()))
        .collect()
}

fn names(held: &[Held<'_>]) -> String {
    if held.is_empty() {
        return "no device".to_owned();
    }
    text::folded(held.iter().map(|one| one.device.name.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    fn sighting(file: &str, variables: &[(&str, &str)]) -> Sighting {
        let variables = variables.iter();
        Sighting {
            files: vec![file.to_owned()],
            framework: false,
            variables: variables
                .map(|&(name, value)| (name.to_owned(), value.to_owned()))
                .collect(),
        }
    }

    fn seen(machine: &str, family: Family, observations: &Observations) -> Option<String> {
        let inventory = inventory_of(machine);
        let runtime = observations.runtime(family, &inventory, &Variables::new(), |variables| {
            devagent_catalog::visible(&inventory, &[], &|name| variables.get(name).cloned())
        })?;
        Some(names(&runtime.seen))
    }

    #[test]
    fn a_runtime_sees_what_the_variables_left_it_at_its_first_sign() {
        let observations = Observations {
            sightings: vec![
                sighting("/dev/dri/renderD128", &[]),
                sighting("/dev/kfd", &[("ROCR_VISIBLE_DEVICES", "3")]),
                sighting("/dev/kfd", &[]),
            ],
            ..Observations::default()
        };
        assert_eq!(seen("mi300x", Family::Amd, &observations).unwrap(), "gpu3");
        assert_eq!(seen("mi300x", Family::Verbs, &observations), None);
    }

    #[test]
    fn nvml_starts_no_runtime_and_cuda_knows_best() {
        let mut observations = Observations {
            sightings: vec![sighting("/dev/nvidiactl", &[])],
            nvml: true,
            ..Observations::default()
        };
        assert_eq!(seen("h100", Family::Nvidia, &observations), None);

        let uuid = inventory_of("h100").devices[5].uuid.clone().unwrap();
        observations.cuda = vec![uuid.replace("GPU", "").replace('-', "")];
        assert_eq!(seen("h100", Family::Nvidia, &observations).unwrap(), "gpu5");

        observations.cuda = vec!["0".repeat(32)];
        let by_variables = seen("h100", Family::Nvidia, &observations);
        assert_eq!(by_variables.unwrap(), "gpu0-7");
    }
}
