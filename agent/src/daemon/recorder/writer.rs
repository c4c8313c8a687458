//! Turns events into records, and writes them to the log and the open holds to `open.json`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::base::failure::Result;
use crate::base::files::{self, Durability};
use crate::base::time::Moment;
use crate::base::versioned::{self, Leftovers, Unreadable};
use crate::base::{heap, users};
use crate::history::chronicle::{Chronicle, Saved};
use crate::history::log::{Log, VERSION};
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::{Record, RecordKind};

/// How often the open holds' sums are saved.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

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
}

/// The file that has the open holds, and the place in the log up to which they are current.
struct HoldsFile {
    path: PathBuf,
    content: Saved,
    leftovers: Leftovers,
}

impl HoldsFile {
    /// Without the file, the open holds are found in the log, and lose only their sums so far.
    fn load(path: PathBuf) -> Self {
        let (content, leftovers) = Self::read(&path).unwrap_or_else(|problem| {
            tracing::warn!("{} is not used: {problem}", path.display());
            Default::default()
        });
        Self {
            path,
            content,
            leftovers,
        }
    }

    fn read(path: &Path) -> Result<(Saved, Leftovers), Unreadable> {
        match files::read(path)? {
            Some(bytes) => versioned::decode(&bytes, VERSION),
            None => Ok(Default::default()),
        }
    }

    fn save(&mut self, saved: &Saved) -> Result<()> {
        let bytes = versioned::encode(saved, VERSION, &self.leftovers);
        files::replace(&self.path, &bytes, 0o600, Durability::Power)?;
        self.content = saved.clone();
        Ok(())
    }

    fn remove(&mut self) -> Result<()> {
        self.content = Saved::default();
        files::remove(&self.path)
    }
}

impl Writer {
    pub fn open(folder: &Path, boot: String) -> Self {
        let log = Log::new(folder.to_owned());
        let holds_file = HoldsFile::load(folder.join("open.json"));
        let open_holds = replay(&log, &holds_file.content);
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
        let records = self.chronicle.on_event(event, now);

        // Only the saved file tells the next agent which devices are recorded as listed.
        if is_inventory && (!records.is_empty() || !self.holds_file.content.knows_devices()) {
            self.must_save_holds = true;
        }
        // Nor does anything else tell it which idle spells have had their event.
        if records.iter().any(|record| record.kind == RecordKind::Idle) {
            self.must_save_holds = true;
        }

        let first = self.unwritten.len();
        self.unwritten.extend(records);
        &self.unwritten[first..]
    }

    /// Makes the open leases those of the ledger.
    pub fn align_leases(&mut self, mut leases: Vec<LeaseFacts>, now: Moment) {
        for lease in &mut leases {
            add_user_name(lease);
        }
        self.unwritten
            .extend(self.chronicle.align_leases(leases, now));
    }

    /// Has the next write save that the open leases have lasted until now.
    pub fn prepare_to_stop(&mut self, now: Moment) {
        self.chronicle.saved.note_leases_alive(now.time);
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
        self.last_save = Instant::now();
        Ok(())
    }
}

/// Finds the holds that are open, from those that were last saved and the records written since.
fn replay(log: &Log, last_saved: &Saved) -> Saved {
    let mut open_holds = last_saved.clone();
    let mut newest = None;
    let result = log.replay(last_saved.position, |record| {
        newest = Some(record.time);
        open_holds.replay(record);
    });
    if let Err(failure) = result {
        tracing::warn!("the history may repeat or lack the holds of the last agent: {failure}");
    }

    // Without a saved position, the log may have holds that lost their ends long before its last
    // record.
    if let Some(time) = newest
        && last_saved.position.is_some()
    {
        open_holds.note_leases_alive(time);
    }
    open_holds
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
