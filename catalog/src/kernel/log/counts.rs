//! The totals that drivers have printed. Some print theirs again whenever sysfs is read.

use std::collections::BTreeMap;

use crate::model::pci::PciAddress;

/// Far more than the cards of a node have.
const LIMIT: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct PrintedCounts(BTreeMap<(PciAddress, String), u32>);

impl PrintedCounts {
    /// Notes a total, and returns whether it is above the last one.
    pub fn has_grown(&mut self, card: PciAddress, counter: String, total: u32) -> bool {
        if self.0.len() >= LIMIT {
            self.0.clear();
        }
        total > self.0.insert((card, counter), total).unwrap_or(0)
    }
}
