//! Turns the kernel's log into announcements. Each family reads its own drivers' lines.

#[cfg(test)]
mod tests;

use crate::family::registry::FAMILIES;
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::kernel::log::pcie::PcieLog;
use crate::kernel::log::record::LogRecord;
use crate::model::announcement::Announcement;
use crate::root::Root;

/// Reads records in their order, since the meaning of some depends on those before them.
#[derive(Debug)]
pub struct LogReader {
    root: Root,
    pcie: PcieLog,
    counts: PrintedCounts,
    /// A driver has been seen that lets users print any text as the kernel's.
    users_can_write: bool,
    /// The log names the device of each driver's record. A recording may have left that out.
    names_devices: bool,
}

impl LogReader {
    pub fn new(root: Root) -> Self {
        Self {
            names_devices: root.is_live(),
            root,
            pcie: PcieLog::default(),
            counts: PrintedCounts::default(),
            users_can_write: false,
        }
    }

    pub fn read(&mut self, record: &LogRecord) -> Vec<Announcement> {
        self.names_devices |= record.has_device;
        let mut announcements = self.read_trusted(record);
        for rules in FAMILIES {
            announcements.extend(rules.read_users_log(&record.text));
        }
        announcements
    }

    /// Where users can write to the log, only the records that have a device are the drivers' own.
    fn read_trusted(&mut self, record: &LogRecord) -> Vec<Announcement> {
        if self.users_can_write && !record.has_device {
            return Vec::new();
        }

        let line = Line::of(record);
        let mut announcements = Vec::from_iter(self.pcie.read(&line, record.uptime));
        for rules in FAMILIES {
            announcements.extend(rules.read_log(&line, &mut self.counts));
        }

        // Such a driver may be loaded at any time. Most lines announce nothing, and need no look.
        if !announcements.is_empty()
            && self.names_devices
            && !record.has_device
            && FAMILIES
                .iter()
                .any(|rules| rules.lets_users_log(&self.root))
        {
            tracing::debug!(
                "users can write to the kernel's log, so lines with no device are ignored"
            );
            self.users_can_write = true;
            self.pcie = PcieLog::default();
            return Vec::new();
        }
        announcements
    }
}
