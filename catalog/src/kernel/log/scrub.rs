//! Takes the names of users' programs out of a driver's line, so that it can go to a vendor.

use crate::kernel::log::record::LogRecord;

const REMOVED: &str = "(removed)";
/// The kernel keeps no more of a process's name.
const MAX_NAME_BYTES: usize = 15;
const MAX_LINE_CHARS: usize = 512;
/// In the other drivers' lines, nothing marks the end of a name that follows one of these.
const BEFORE_A_NAME: [&str; 5] = ["process ", "process:", "thread ", "comm=", "comm:"];

impl LogRecord {
    /// The line as `dmesg` shows it, without the name of any process.
    pub fn without_names(&self) -> String {
        let line = scrub(&self.text);
        format!("[{:.6}] {line:.MAX_LINE_CHARS$}", self.uptime.as_secs_f64())
    }
}

fn scrub(text: &str) -> String {
    let text = match text.split_once("name=") {
        Some((before, rest)) if before.ends_with([' ', ',']) => {
            format!("{before}name={REMOVED}{}", after_name(rest))
        }
        _ => text.to_owned(),
    };

    let lowercase = text.to_ascii_lowercase();
    let ends = BEFORE_A_NAME
        .iter()
        .filter_map(|words| Some(lowercase.find(words)? + words.len()));
    match ends.min() {
        Some(end) => format!("{}{REMOVED}", &text[..end]),
        None => text,
    }
}

/// What follows the name with which `text` begins. A comma ends the name, but the name may have
/// commas of its own, so this takes the longest that is possible.
fn after_name(text: &str) -> &str {
    let mut end = None;
    for (index, _) in text.match_indices(',') {
        // The kernel writes an unprintable byte as four characters.
        let bytes = index.saturating_sub(3 * text[..index].matches("\\x").count());
        if bytes <= MAX_NAME_BYTES || end.is_none() {
            end = Some(index);
        }
    }
    end.map_or("", |end| &text[end..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_name_stays_whatever_it_is() {
        let xid = |name: &str| {
            let head = "NVRM: Xid (PCI:0000:3b:00): 48, pid=7, name=";
            scrub(&format!("{head}{name}, An uncorrectable error, twice")).replace(head, "")
        };
        for name in [
            "python",
            "a, b, secret",
            "\\xc3\\xa9\\xc3\\xa9, secret",
            "x name=y, z",
            "a-name-longer-than-the-kernel-keeps",
        ] {
            assert_eq!(xid(name), "(removed), An uncorrectable error, twice");
        }

        assert_eq!(
            scrub("amdgpu: page fault (vmid:8, for process secret pid 7 thread secret pid 7)"),
            "amdgpu: page fault (vmid:8, for process (removed)"
        );
        let neuron = "NEURON_HW_ERR=DMA_ERROR hostname=n1 nd-id=0, action=TERMINATE_INSTANCE";
        assert_eq!(scrub(neuron), neuron);
    }
}
