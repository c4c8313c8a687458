//! A record's text, divided into who speaks and what is said.

use crate::kernel::log::record::{LogRecord, decimal, full_address};
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::family::Family;
use crate::model::fault::{FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;

/// `mlx5_core 0000:41:00.0 eth0: Link up` has a driver, an address and the message `Link up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Line<'r> {
    /// The first word of the prefix, or nothing.
    pub driver: &'r str,
    /// The prefix's name for a device that is no PCI function, such as `hl0`.
    pub device_name: Option<&'r str>,
    pub pci: Option<PciAddress>,
    pub message: &'r str,
}

/// What a message means, whichever device it is about.
pub(crate) struct Meaning {
    code: FaultCode,
    verdict: Verdict,
    reason: String,
}

impl<'r> Line<'r> {
    pub fn of(record: &'r LogRecord) -> Self {
        let text = record.text.trim_start();
        let (prefix, message) = text.split_once(": ").unwrap_or(("", text));
        let mut line = Self {
            driver: "",
            device_name: None,
            pci: record.pci,
            message: message.trim_start(),
        };

        let mut words = prefix.split(' ');
        let first = words.next().unwrap_or_default();
        if let Some(pci) = function_of(first) {
            line.pci = Some(pci);
            return line;
        }

        line.driver = first;
        if let Some(second) = words.next() {
            match function_of(second) {
                Some(pci) => line.pci = Some(pci),
                None => line.device_name = Some(second),
            }
        }
        line
    }
}

/// A port's services add their own name to its address: `0000:00:1c.0:pcie004`.
fn function_of(name: &str) -> Option<PciAddress> {
    let address = name.split_once(":pcie").map_or(name, |(port, _)| port);
    full_address(address)
}

impl Meaning {
    pub fn new(code: FaultCode, verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            code,
            verdict,
            reason: reason.into(),
        }
    }

    pub fn fault(code: FaultCode, remedy: Remedy, reason: impl Into<String>) -> Self {
        Self::new(code, Verdict::Fault(remedy), reason)
    }

    pub fn about(self, subject: Subject) -> Announcement {
        Announcement {
            subject,
            code: self.code,
            source: FaultSource::Kernel,
            reason: self.reason,
            verdict: self.verdict,
        }
    }

    /// A fault of a card that the line does not name can only add to what a reading shows. It does
    /// not latch, since the reading may be of another fault.
    pub fn about_card(mut self, pci: Option<PciAddress>, family: Family) -> Option<Announcement> {
        if let Some(pci) = pci {
            return Some(self.about(Subject::Card(pci)));
        }
        if !matches!(self.verdict, Verdict::Fault(_) | Verdict::Recovering) {
            return None;
        }
        self.verdict = Verdict::IfConfirmed(Remedy::Wait);
        Some(self.about(Subject::Family(family)))
    }
}

/// The rest of `text`, if it begins as `pattern` does. In the pattern, `#` stands for a decimal
/// number, and `*` for all up to the next space.
pub(crate) fn after<'t>(pattern: &str, text: &'t str) -> Option<&'t str> {
    let mut rest = text;
    for wanted in pattern.chars() {
        rest = match wanted {
            '#' => leading_number(rest)?.1,
            '*' => rest.trim_start_matches(|c| c != ' '),
            _ => rest.strip_prefix(wanted)?,
        };
    }
    Some(rest)
}

/// Whether `text` begins as one of these patterns does. See [`after`].
pub(crate) fn begins(text: &str, patterns: &[&str]) -> bool {
    patterns
        .iter()
        .any(|pattern| after(pattern, text).is_some())
}

/// `text` without those of these patterns that stand at its start, in this order.
pub(crate) fn without<'t>(mut text: &'t str, patterns: &[&str]) -> &'t str {
    for pattern in patterns {
        text = after(pattern, text).unwrap_or(text).trim_start();
    }
    text
}

/// The number that `text` begins with, and the rest.
pub(crate) fn leading_number(text: &str) -> Option<(u32, &str)> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = decimal(&text[..text.len() - rest.len()])?;
    Some((u32::try_from(number).ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_only_at_the_start() {
        assert_eq!(after("ring * reset(#)", "ring a_0.1 reset(12)!"), Some("!"));
        for text in ["a ring a reset(1)", "ring a b reset(1)", "ring a reset()"] {
            assert_eq!(after("ring * reset(#)", text), None, "{text}");
        }
        assert_eq!(without("{3} b: c", &["a: ", "{#}", "b:"]), "c");
    }
}
