//! The announcements that wait for the monitor. However many lines come, they stay few.

use std::time::SystemTime;

use devagent_catalog::{Announcement, LogRecord, Verdict};

/// From this length on, only what withdraws or returns a device is added.
const NOTICE_LIMIT: usize = 256;
/// More faults than all the devices of a node can have.
const LIMIT: usize = 4096;

/// When a line was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Age {
    /// While the log was followed.
    Live,
    /// While it was not, and after an agent had read it.
    Missed,
    /// Before any agent had read the log, so it may have been dealt with long ago.
    Old,
}

impl Age {
    /// The verdict on a line of this age.
    pub fn weigh(self, verdict: Verdict) -> Verdict {
        match (self, verdict) {
            (Self::Old, _) => verdict.when_old(),
            // The job that has the device now need not be the one that met the error.
            (Self::Missed, Verdict::Suspect(_)) => Verdict::Notice,
            _ => verdict,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logged {
    pub announcement: Announcement,
    /// The line that has announced it, without the name of any process. An application's own errors
    /// come in floods, and go to no vendor, so they have none.
    pub line: Option<String>,
    pub age: Age,
    /// Known for a line that is not live, if it is from the running kernel.
    pub time: Option<SystemTime>,
}

impl Logged {
    pub fn new(
        announcement: Announcement,
        record: &LogRecord,
        age: Age,
        time: Option<SystemTime>,
    ) -> Self {
        let line = match announcement.verdict {
            Verdict::Notice => None,
            _ => Some(record.without_names()),
        };
        Self {
            announcement,
            line,
            age,
            time,
        }
    }
}

#[derive(Debug, Default)]
pub struct Batch(Vec<Logged>);

impl Batch {
    /// A repeat keeps its first time, but moves to the end, since a recovery may lie in between.
    pub fn add(&mut self, mut logged: Logged) {
        let earlier = self.0.iter().rposition(|other| {
            other.age == logged.age && other.announcement == logged.announcement
        });
        if let Some(position) = earlier {
            logged.time = self.0.remove(position).time;
        }

        let limit = match logged.announcement.verdict {
            Verdict::Fault(_) | Verdict::Recovering | Verdict::Recovered => LIMIT,
            Verdict::Suspect(_) | Verdict::Warning(_) => 2 * NOTICE_LIMIT,
            Verdict::Notice | Verdict::IfConfirmed(_) => NOTICE_LIMIT,
        };
        if earlier.is_some() || self.0.len() < limit {
            self.0.push(logged);
        }
    }

    pub fn take(&mut self) -> Vec<Logged> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{FaultCode, FaultSource, Remedy, Subject};

    use super::*;

    const FAULT: Verdict = Verdict::Fault(Remedy::Reset);

    fn verdicts_after(xids: impl IntoIterator<Item = (u32, Verdict)>) -> Vec<Verdict> {
        let mut batch = Batch::default();
        for (xid, verdict) in xids {
            let announcement = Announcement {
                subject: Subject::SwitchedGpus,
                code: FaultCode::Xid(xid),
                source: FaultSource::Kernel,
                reason: String::new(),
                verdict,
            };
            batch.add(Logged {
                line: None,
                announcement,
                age: Age::Live,
                time: None,
            });
        }
        let entries = batch.take().into_iter();
        entries.map(|logged| logged.announcement.verdict).collect()
    }

    #[test]
    fn repeats_are_merged_and_the_last_word_stays_last() {
        let lines = [FAULT, FAULT, Verdict::Recovered, FAULT].map(|verdict| (154, verdict));
        assert_eq!(verdicts_after(lines), [Verdict::Recovered, FAULT]);
    }

    #[test]
    fn a_flood_of_notices_hides_no_fault() {
        let notices = (0..10_000).map(|xid| (xid, Verdict::Notice));
        let verdicts = verdicts_after(notices.chain([(79, FAULT)]));
        assert_eq!(verdicts.len(), NOTICE_LIMIT + 1);
        assert_eq!(verdicts.last(), Some(&FAULT));
    }
}
