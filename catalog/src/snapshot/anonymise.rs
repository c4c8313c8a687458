//! Takes out of a snapshot what identifies its machine.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value;

use crate::family::registry::FAMILIES;
use crate::family::serial;
use crate::model::cpu_list::CpuList;
use crate::model::device::{Device, DeviceId};
use crate::model::health::HealthState;
use crate::model::inventory::Inventory;
use crate::root::shape::PROBES_FILE;
use crate::root::tree::{Item, Tree};
use crate::scan::scan;
use crate::snapshot::neighbours;

const HOST_ALIAS: &str = "node";
const UUID_LENGTH: usize = 36;
/// The files that hold a serial and nothing else.
const SERIAL_FILES: [&str; 3] = ["serial_number", "unique_id", "node_guid"];

/// Replaces the host name, serials, UUIDs and switches. Equal values stay equal, so the structure
/// of the machine is kept.
pub fn anonymise(tree: &mut Tree) {
    let host = scan_tree(tree).node.hostname;
    replace_identifiers(tree);

    if let Some(host) = host {
        let short_name = host.split('.').next().unwrap_or_default();
        replace_host_name(tree, &host);
        replace_host_name(tree, short_name);
    }
}

/// Whether any file still has a host's name in it.
pub fn mentions(tree: &Tree, host: &str) -> bool {
    for item in tree.items.values() {
        if let Item::File(bytes) = item {
            let text = String::from_utf8_lossy(bytes);
            if without_word(&text, host) != text {
                return true;
            }
        }
    }
    false
}

fn scan_tree(tree: &Tree) -> Inventory {
    scan(&tree.clone().into(), None)
}

/// The numbers that stand in for identifiers. They count from 1, in the order of first appearance.
#[derive(Default)]
struct Aliases(HashMap<String, usize>);

impl Aliases {
    fn number_for(&mut self, identifier: &str) -> usize {
        let next = self.0.len() + 1;
        *self
            .0
            .entry(identifier.to_ascii_lowercase())
            .or_insert(next)
    }

    /// `None` for a placeholder, which has to stay one.
    fn serial_for(&mut self, text: &str) -> Option<String> {
        let number = self.number_for(&serial::parse(text)?);
        Some(format!("{number:016x}"))
    }
}

fn replace_identifiers(tree: &mut Tree) {
    let mut aliases = Aliases::default();
    for (path, item) in &mut tree.items {
        let Item::File(bytes) = item else {
            continue;
        };
        let file_name = path.rsplit('/').next().unwrap_or_default();
        let original = String::from_utf8_lossy(bytes);

        let mut text = anonymise_file(file_name, &original, &mut aliases);
        replace_uuids(&mut text, &mut aliases);

        // A file with nothing to replace keeps its bytes, even if they are not UTF-8.
        if text != original {
            *bytes = text.into_bytes();
        }
    }
}

/// Replaces the content of a file that is known by its name to hold an identifier. Any other file's
/// text is returned as it is.
fn anonymise_file(file_name: &str, text: &str, aliases: &mut Aliases) -> String {
    if file_name == "hostname" {
        return format!("{HOST_ALIAS}\n");
    }
    if SERIAL_FILES.contains(&file_name) {
        return aliases.serial_for(text).unwrap_or_default() + "\n";
    }
    if PROBES_FILE.trim_start_matches('/') == file_name
        && let Ok(mut answers) = serde_json::from_str(text)
    {
        replace_serials(&mut answers, aliases);
        neighbours::anonymise(&mut answers);
        return format!("{answers:#}\n");
    }
    for rules in FAMILIES {
        let replaced = rules.anonymise(file_name, text, &mut |identifier| {
            aliases.number_for(identifier)
        });
        if let Some(replaced) = replaced {
            return replaced;
        }
    }
    text.to_owned()
}

/// Replaces the value of each key `serial`, at any depth.
fn replace_serials(answer: &mut Value, aliases: &mut Aliases) {
    match answer {
        Value::Array(items) => {
            for item in items {
                replace_serials(item, aliases);
            }
        }
        Value::Object(fields) => {
            for (key, value) in fields {
                match value.as_str() {
                    Some(text) if key == "serial" => *value = aliases.serial_for(text).into(),
                    _ => replace_serials(value, aliases),
                }
            }
        }
        _ => {}
    }
}

fn replace_uuids(text: &mut String, aliases: &mut Aliases) {
    let starts = text
        .as_bytes()
        .windows(UUID_LENGTH)
        .positions(is_uuid)
        .collect_vec();
    for start in starts {
        let range = start..start + UUID_LENGTH;
        let number = aliases.number_for(&text[range.clone()]);
        text.replace_range(range, &format!("{number:08x}-0000-0000-0000-000000000000"));
    }
}

fn is_uuid(text: &[u8]) -> bool {
    text.iter().enumerate().all(|(at, byte)| match at {
        8 | 13 | 18 | 23 => *byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    })
}

/// Replaces a host's name in every path, link and file.
///
/// A host may also be called `mlx5` or `h100`. Then the word is the driver's own, and it stays,
/// since the snapshot would show another machine without it.
fn replace_host_name(tree: &mut Tree, host: &str) {
    let mut renamed = Tree::default();
    for (path, item) in &tree.items {
        renamed
            .items
            .insert(without_word(path, host), item_without_word(item, host));
    }

    if Hardware::of(&renamed) == Hardware::of(tree) {
        *tree = renamed;
    }
}

fn item_without_word(item: &Item, word: &str) -> Item {
    match item {
        Item::Link(target) => Item::Link(without_word(target, word)),
        Item::File(bytes) => match str::from_utf8(bytes) {
            Ok(text) => Item::File(without_word(text, word).into_bytes()),
            Err(_) => item.clone(),
        },
        _ => item.clone(),
    }
}

/// Replaces `word` in any letter case, wherever no letter or digit touches it.
fn without_word(text: &str, word: &str) -> String {
    if word.is_empty() {
        return text.to_owned();
    }

    let mut result = String::new();
    let mut copied_up_to = 0;
    for (start, _) in text
        .to_ascii_lowercase()
        .match_indices(&word.to_ascii_lowercase())
    {
        let end = start + word.len();
        if text[..start].ends_with(is_word_character) || text[end..].starts_with(is_word_character)
        {
            continue;
        }
        result += &text[copied_up_to..start];
        result += HOST_ALIAS;
        copied_up_to = end;
    }
    result + &text[copied_up_to..]
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

/// The facts of a machine that replacing its host name must not change.
#[derive(PartialEq)]
struct Hardware {
    socket_cpus: Vec<CpuList>,
    devices: Vec<DeviceFacts>,
}

#[derive(PartialEq)]
struct DeviceFacts {
    id: DeviceId,
    state: HealthState,
    model: Option<String>,
    driver: Option<String>,
    memory_bytes: Option<u64>,
    nodes: Vec<String>,
    cpus: Option<CpuList>,
}

impl Hardware {
    fn of(tree: &Tree) -> Self {
        let inventory = scan_tree(tree);
        let mut devices = inventory
            .devices
            .into_iter()
            .map(DeviceFacts::of)
            .collect_vec();
        devices.sort_by(|a, b| a.id.cmp(&b.id));
        Self {
            socket_cpus: inventory.node.socket_cpus,
            devices,
        }
    }
}

impl DeviceFacts {
    fn of(device: Device) -> Self {
        Self {
            state: device.health().state,
            id: device.id,
            model: device.model,
            driver: device.driver,
            memory_bytes: device.memory_bytes,
            nodes: device.nodes,
            cpus: device.cpus,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_are_replaced() {
        assert_eq!(
            without_word("/opt/N17/n17_ib n170 xn17", "n17"),
            "/opt/node/node_ib n170 xn17"
        );
        assert_eq!(without_word("a b", ""), "a b");
    }
}
