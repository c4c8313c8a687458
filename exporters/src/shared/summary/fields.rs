//! How texts and facts are spelt in a summary's fields.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// The most bytes that a summary has.
pub const LIMIT: usize = 512;
pub(super) const VERSION: &str = "1";
/// How many of a device's faults a summary has, starting with the worst.
pub(super) const MAX_FAULTS: usize = 4;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b' ')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_')
    .remove(b':');

/// The names of facts, and their abbreviations.
const SHORT_NAMES: [(&str, &str); 16] = [
    ("pcie_link", "w"),
    ("pcie_speed", "s"),
    ("link_rate", "r"),
    ("fabric", "t"),
    ("peer_links", "l"),
    ("memory", "m"),
    ("partitions", "p"),
    ("driver_version", "d"),
    ("firmware_version", "f"),
    ("vbios_version", "v"),
    ("kernel", "k"),
    ("bios", "b"),
    ("iommu", "i"),
    ("peer_memory", "e"),
    ("mtu", "u"),
    ("nearest_nic", "n"),
];

/// Cuts a text to `max_bytes`, and then encodes what is left as in a URL's query.
pub(super) fn escape(text: &str, max_bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    utf8_percent_encode(kept, ESCAPED)
        .to_string()
        .replace(' ', "+")
}

/// Like [`escape`], but a name loses whole words and gets a `~`, since its start could be another
/// model's name.
pub(super) fn escape_name(name: &str, max_bytes: usize) -> String {
    if name.len() <= max_bytes {
        return escape(name, max_bytes);
    }
    let start = &name[..name.floor_char_boundary(max_bytes)];
    let words = match start.rsplit_once([' ', '-']) {
        Some((words, _)) => words,
        None => "",
    };
    escape(&format!("{words}~"), max_bytes)
}

pub(super) fn unescape(field: &str) -> String {
    percent_decode_str(&field.replace('+', " "))
        .decode_utf8_lossy()
        .into_owned()
}

pub(super) fn short_fact_name(name: &str) -> &str {
    match SHORT_NAMES.iter().find(|(long, _)| *long == name) {
        Some((_, short)) => short,
        None => name,
    }
}

pub(super) fn long_fact_name(name: &str) -> &str {
    match SHORT_NAMES.iter().find(|(_, short)| *short == name) {
        Some((long, _)) => long,
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_not_cut_into_another() {
        assert_eq!(
            [22, 21].map(|limit| unescape(&escape_name("AMD Radeon RX 7900 XTX", limit))),
            ["AMD Radeon RX 7900 XTX", "AMD Radeon RX 7900~"]
        );
    }
}
