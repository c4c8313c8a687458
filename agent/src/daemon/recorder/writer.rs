//! Turns events into records, and writes them to the log and the open holds to `open.json`.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::base::failure::Result;
use crate::base::time::Moment;
use crate::base::{heap, users};
use crate::history::chronicle::Chronicle;
use crate::history::log::Log;
use crate::history::open_holds::HoldsFile;
use crate::history::parts::Snapshot;
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::{Record, RecordKind};

/// How often the open holds' sums are synced to the disk.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// They are also written after each round, with a pause of this many times as long as that takes.
const RECENT_SAVE_PAUSE: u32 = 50;

pub(super) struct Writer {
    log: Log,
    chronicle: Chronicle,
    pub unwritten: Vec<Record>,
    /// The most bytes that the history may take. Nothing is written or removed until this is known.
    pub bound: Option<u64>,
    /// The bound that the files are known to keep.
    applied_bound: Option<u64>,
    holds_file: HoldsFile,
    must_save_holds: bool,
    last_save: Instant,
    has_unsaved_round: bool,
    next_recent_save: Instant,
}

impl Writer {
    pub fn open(folder: &Path, boot: String) -> Self {
        let log = Log::new(folder.to_owned());
        let holds_file = HoldsFile::load(folder);
        let open_holds = holds_file.replay(&log);
        heap::release_unused();

        let (chronicle, unwritten) = Chronicle::new(open_holds, boot, Moment::now());
        Self {
            log,
            chronicle,
            unwritten,
            bound: None,
            applied_bound: None,
            holds_file,
            must_save_holds: true,
            last_save: Instant::now(),
            has_unsaved_round: false,
            next_recent_save: Instant::now(),
        }
    }

    /// Call this before handing over anything that has happened at `now`.
    pub fn follow_clock(&mut self, now: Moment) {
        // The next agent reads the records that follow the saved holds by the clock that those were
        // saved with, so they are saved anew whenever the clock is set.
        if self.chronicle.follow_clock(now) {
            self.must_save_holds = true;
        }
    }

    /// Returns the event's records.
    pub fn record(&mut self, mut event: Event, now: Moment) -> &[Record] {
        if let Event::LeaseBegan(lease) | Event::LeaseEnded(lease, _) = &mut event {
            add_user_name(lease);
        }
        let is_inventory = matches!(event, Event::DevicesChanged { .. });
        if matches!(event, Event::Sampled(_)) {
            self.has_unsaved_round = self.chronicle.saved.has_holds();
        }
        let records = self.chronicle.on_event(event, now);

        // Only the saved file tells the next agent which devices are recorded as listed.
        if is_inventory && (!records.is_empty() || !self.holds_file.content.knows_devices()) {
            self.must_save_holds = true;
        }
        // Nor does anything else tell it which idle spells have had their event.
        if records.iter().any(|record| record.kind == RecordKind::Idle) {
            self.must_save_holds = true;
        }

        self.queue(records)
    }

    /// Makes the open leases those of the ledger, and returns the records of that.
    pub fn align_leases(&mut self, mut leases: Vec<LeaseFacts>, now: Moment) -> &[Record] {
        for lease in &mut leases {
            add_user_name(lease);
        }
        let records = self.chronicle.align_leases(leases, now);
        self.queue(records)
    }

    /// Ends a Slurm job's hold, and returns the record of that if it had one.
    pub fn close_job(&mut self, number: u64, now: Moment) -> &[Record] {
        let record = self.chronicle.close_job(number, now);
        self.queue(record)
    }

    fn queue(&mut self, records: impl IntoIterator<Item = Record>) -> &[Record] {
        let first = self.unwritten.len();
        self.unwritten.extend(records);
        &self.unwritten[first..]
    }

    /// With an id, the parts of other jobs may be left out.
    pub fn snapshot(&mut self, id: Option<&str>, now: Moment) -> Result<Snapshot> {
        let mut parts = self.chronicle.running_parts(id, now);
        let unwritten = self.unwritten.iter();
        parts.extend(unwritten.filter_map(|record| record.part.as_deref().cloned()));
        Ok(Snapshot {
            parts,
            end: self.log.end()?,
            facts: self.chronicle.saved.facts.clone(),
        })
    }

    /// Has the next write save that the open holds have lasted until now.
    pub fn prepare_to_stop(&mut self, now: Moment) {
        self.chronicle.settle(now);
        self.must_save_holds = true;
    }

    /// The records that cannot be written are kept for the next try.
    pub fn write(&mut self) -> Result<()> {
        let Some(bound) = self.bound else {
            return Ok(());
        };
        if bound == 0 {
            self.unwritten.clear();
            return self.apply_bound(0);
        }

        self.apply_bound(bound)?;
        self.append_records(bound)?;
        if self.must_save_holds || self.last_save.elapsed() > SAVE_INTERVAL {
            self.save_holds()?;
        } else if self.has_unsaved_round && Instant::now() >= self.next_recent_save {
            self.save_recent_holds()?;
        }
        Ok(())
    }

    fn apply_bound(&mut self, bound: u64) -> Result<()> {
        if self.applied_bound == Some(bound) {
            return Ok(());
        }

        self.log.keep_within(bound)?;
        if bound == 0 {
            self.holds_file.remove()?;
        }
        self.applied_bound = Some(bound);
        self.must_save_holds = true;
        Ok(())
    }

    fn append_records(&mut self, bound: u64) -> Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }

        let segment = self.log.current_segment();
        self.log.append(&mut self.unwritten, bound)?;
        // A save with each new segment leaves the next agent at most one segment to replay.
        if self.log.current_segment() != segment {
            self.must_save_holds = true;
        }
        Ok(())
    }

    /// No record may be waiting, or the holds would be ahead of their position in the log.
    fn save_holds(&mut self) -> Result<()> {
        let saved = &mut self.chronicle.saved;
        saved.position = Some(self.log.end()?);
        if *saved != self.holds_file.content {
            self.log.prepare()?;
            self.holds_file.save(saved)?;
        }

        self.must_save_holds = false;
        self.has_unsaved_round = false;
        self.last_save = Instant::now();
        Ok(())
    }

    /// No record may be waiting for this either.
    fn save_recent_holds(&mut self) -> Result<()> {
        let start = cpu_time();
        let saved = &mut self.chronicle.saved;
        saved.position = Some(self.log.end()?);
        self.log.prepare()?;
        self.holds_file.save_recent(saved)?;

        self.has_unsaved_round = false;
        self.next_recent_save =
            Instant::now() + cpu_time().saturating_sub(start) * RECENT_SAVE_PAUSE;
        Ok(())
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

fn add_user_name(lease: &mut LeaseFacts) {
    lease.holder.user = lease.holder.uid.and_then(users::name);
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Holder, HolderKind};

    use super::*;

    const BOUND: u64 = 1 << 20;

    fn open(folder: &Path) -> Writer {
        Writer::open(folder, "boot".to_owned())
    }

    fn begin_lease(writer: &mut Writer, id: &str) {
        let lease = LeaseFacts {
            holder: Holder::new(HolderKind::Lease, id.to_owned()),
            devices: Vec::new(),
            request: "gpu".to_owned(),
            is_reservation: false,
            parent: None,
            scheduler: None,
        };
        writer.record(Event::LeaseBegan(lease), Moment::now());
    }

    fn count_files(folder: &Path) -> usize {
        folder.read_dir().unwrap().count()
    }

    #[test]
    fn nothing_is_written_before_the_bound_is_known_and_a_bound_of_0_removes_all() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = open(folder.path());
        begin_lease(&mut writer, "a");
        writer.write().unwrap();
        assert_eq!((writer.unwritten.len(), count_files(folder.path())), (1, 0));

        writer.bound = Some(BOUND);
        writer.write().unwrap();
        assert_eq!((writer.unwritten.len(), count_files(folder.path())), (0, 2));

        writer.bound = Some(0);
        begin_lease(&mut writer, "b");
        writer.write().unwrap();
        assert_eq!((writer.unwritten.len(), count_files(folder.path())), (0, 0));
    }

    #[test]
    fn the_next_writer_knows_the_holds_from_before_and_after_the_last_save() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = open(folder.path());
        writer.bound = Some(BOUND);
        for id in ["saved", "only logged"] {
            begin_lease(&mut writer, id);
            writer.write().unwrap();
        }

        let mut next = open(folder.path());
        next.align_leases(Vec::new(), Moment::now());
        let kinds: Vec<_> = next.unwritten.iter().map(|record| record.kind).collect();
        assert_eq!(kinds, [RecordKind::Released; 2]);
    }
}
