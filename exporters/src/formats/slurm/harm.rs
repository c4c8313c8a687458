//! Finds out whether replacing one gres.conf with another could abort running jobs.

use itertools::Itertools;

use crate::formats::slurm::conf::{GresConf, GresDevice, name_of};
use crate::formats::slurm::syntax::Line;

impl GresConf {
    /// How `new` would shrink, reorder or retype this file, any of which can abort running jobs.
    /// Devices may be added at the end of a name's list.
    pub fn harm_from(&self, new: &Self) -> Option<String> {
        if let Some(line) = self.lost_line(new) {
            let start: String = line.text.chars().take(100).collect();
            return Some(format!("it would lose the line {start:?}"));
        }

        let own_node = new
            .devices
            .iter()
            .find_map(|device| device.nodes.as_deref());
        let node_lists = self.node_lists();
        if names_other_nodes(&node_lists, own_node) {
            return Some(format!(
                "it would lose the lines of other nodes ({})",
                node_lists.join(",")
            ));
        }

        let old_node = node_lists.first().copied();
        let old_devices = self.devices_of(old_node.unwrap_or_default());
        let new_devices = new.devices_of(own_node.unwrap_or_default());
        harm_to_devices(&old_devices, &new_devices)
    }

    /// A line that lists no device, and that `new` does not have.
    fn lost_line(&self, new: &Self) -> Option<&Line> {
        self.other_lines
            .iter()
            .find(|old| !new.other_lines.iter().any(|line| covers(line, old)))
    }

    /// The file's distinct values of `NodeName=`.
    fn node_lists(&self) -> Vec<&str> {
        let of_devices = self
            .devices
            .iter()
            .filter_map(|device| device.nodes.as_deref());
        let of_other_lines = self
            .other_lines
            .iter()
            .filter_map(|line| line.get("nodename"));
        of_devices.chain(of_other_lines).unique().collect()
    }
}

/// Whether the line `new` gives all that the line `old` gave. More shards for the same GPUs take
/// nothing away.
fn covers(new: &Line, old: &Line) -> bool {
    if new.text == old.text {
        return true;
    }

    let (Some(old_count), Some(new_count)) = (count_of(old), count_of(new)) else {
        return false;
    };
    let has_same_name = name_of(old).is_some() && name_of(old) == name_of(new);
    let has_same_devices = ["type", "file", "flags"]
        .into_iter()
        .all(|key| old.get(key) == new.get(key));
    has_same_name && has_same_devices && new_count >= old_count
}

fn count_of(line: &Line) -> Option<u64> {
    line.get("count")?.parse().ok()
}

/// Whether these values of `NodeName=` name several nodes, or one that is not `own_node`.
fn names_other_nodes(node_lists: &[&str], own_node: Option<&str>) -> bool {
    match *node_lists {
        [] => false,
        [list] => list.contains([',', '[']) || own_node.is_some_and(|own| own != list),
        _ => true,
    }
}

/// Compares one node's devices in the two files. A device is known by its first file, and a lost
/// one is reported before any other harm.
fn harm_to_devices(old: &[&GresDevice], new: &[&GresDevice]) -> Option<String> {
    let mut new_places = Vec::new();
    for device in old {
        let file = &device.files[0];
        let Some(place) = new.iter().position(|other| other.files.contains(file)) else {
            return Some(format!("it would shrink: {file} would be gone"));
        };
        new_places.push(place);
    }

    for (old_place, new_place) in new_places.into_iter().enumerate() {
        let (before, after) = (old[old_place], new[new_place]);
        let file = &before.files[0];

        let (old_type, new_type) = (full_type(before), full_type(after));
        if old_type != new_type {
            return Some(format!(
                "it would retype {file} from {old_type} to {new_type}"
            ));
        }
        if slurm_index(old, old_place) != slurm_index(new, new_place) {
            return Some(format!(
                "it would reorder the devices: {file} would get another index"
            ));
        }
        if before.files.len() != after.files.len() {
            return Some(format!("it would change the files that go with {file}"));
        }
    }
    None
}

/// `gpu:a100`, or `gpu` for a device with no type.
fn full_type(device: &GresDevice) -> String {
    match &device.gres_type {
        Some(gres_type) => format!("{}:{gres_type}", device.name),
        None => device.name.clone(),
    }
}

/// Slurm's index for the device at this place, which counts within the device's name.
fn slurm_index(devices: &[&GresDevice], place: usize) -> usize {
    let name = &devices[place].name;
    devices[..place]
        .iter()
        .filter(|other| other.name == *name)
        .count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn harm(old: &str, new: &str) -> Option<String> {
        GresConf::parse(old, &|_| None).harm_from(&GresConf::parse(new, &|_| None))
    }

    #[test]
    fn only_growth_at_the_end_is_harmless() {
        let old = "Name=npu Type=a File=/dev/n[0-1] Cores=0-3";
        let grown = "NodeName=n1 Name=npu Type=a File=/dev/n[0-2]\nName=gpu Type=b File=/dev/g";
        assert_eq!(harm(old, grown), None);

        for (new, expected) in [
            ("Name=npu Type=a File=/dev/n1", "shrink"),
            ("Name=npu Type=a File=/dev/n1,/dev/n0", "reorder"),
            ("Name=npu Type=b File=/dev/n[0-1]", "retype"),
            ("Name=gpu Type=a File=/dev/n[0-1]", "retype"),
        ] {
            assert!(harm(old, new).unwrap().contains(expected), "{new}");
        }

        let of_many_nodes = "NodeName=n[1-9] Name=npu Type=a File=/dev/n0";
        assert!(harm(of_many_nodes, old).unwrap().contains("other nodes"));
    }

    #[test]
    fn no_line_is_lost_unnoticed() {
        let own = "Name=gpu File=/dev/g0\nName=shard Count=4\n";
        for line in [
            "Name=mps Count=800",
            "Name=bw Count=4G Flags=CountOnly",
            "NodeName=c1 Name=tmp Count=9",
            "AutoDetect=nvml",
            "Include x",
            "typo",
        ] {
            assert!(
                harm(&format!("{own}{line}"), own).unwrap().contains(line),
                "{line}"
            );
        }
        assert_eq!(harm(own, &own.replace('4', "8")), None);
        assert!(harm(own, &own.replace('4', "2")).is_some());
    }
}
