//! The thread that writes the history. No grant waits for it, so a slow, full or damaged disk stops none.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devagent_catalog::text;

use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::base::versioned::{self, Leftovers};
use crate::base::{heap, users};
use crate::daemon::problems::{Problems, Topic};
use crate::history::backlog;
use crate::history::chronicle::{Chronicle, Saved};
use crate::history::class::Class;
use crate::history::log::{self, Log, VERSION};
use crate::history::query::Reader;
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::Record;

/// How many inputs of each lane, and how many records of each class, may wait for the disk.
const BACKLOG: usize = 8192;
/// How often the open holds' sums are saved.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
/// Records that come within this time of a write share the next one's sync.
const BATCH: Duration = Duration::from_millis(5);

pub(super) enum Input {
    Event(Box<Event>),
    /// All leases of the ledger, once a starting agent has read it.
    Leases(Vec<LeaseFacts>),
    /// The most bytes that the history may take. Nothing is written or removed before the first of these.
    Bound(u64),
    /// Says when all before it is written. With `true`, the open holds are saved too.
    Flush(bool, Box<dyn FnOnce() + Send>),
}

/// Inputs are counted by lane, so that a flood of one kind takes no other's place in the queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Events(Class),
    Inventories,
    Intervals,
    Settings,
    Flushes,
}

/// The other threads' way to the recorder.
pub(super) struct RecorderHandle {
    inputs: Sender<(Moment, Input)>,
    pub reader: Reader,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    queued: HashMap<Lane, usize>,
    /// The leases whose beginning found the queue full.
    unannounced: HashSet<String>,
    /// The events that were dropped since the agent started.
    lost: usize,
    /// Why records are waiting in memory, if any are.
    delay: Option<String>,
}

pub(super) struct Recorder {
    inputs: Receiver<(Moment, Input)>,
    shared: Arc<Mutex<Shared>>,
    folder: PathBuf,
    boot: String,
}

/// The thread's own state.
struct Writer {
    log: Log,
    chronicle: Chronicle,
    unwritten: Vec<Record>,
    bound: Option<u64>,
    /// The bound that the files are known to keep.
    kept_bound: Option<u64>,
    /// It has the open holds, and the place in the log up to which they are current.
    holds_file: PathBuf,
    leftovers: Leftovers,
    on_disk: Saved,
    must_save: bool,
    last_save: Instant,
}

pub(super) fn channel(state_dir: &Path, boot: String) -> (RecorderHandle, Recorder) {
    let (sender, inputs) = mpsc::channel();
    let folder = log::folder_in(state_dir);
    let shared = Arc::<Mutex<Shared>>::default();
    let handle = RecorderHandle { inputs: sender, reader: Reader::new(folder.clone()), shared: shared.clone() };
    (handle, Recorder { inputs, shared, folder, boot })
}

impl Input {
    fn lane(&self) -> Lane {
        match self {
            Self::Event(event) => match Class::of_event(event) {
                Some(class) => Lane::Events(class),
                None if matches!(**event, Event::Sampled(_)) => Lane::Intervals,
                None => Lane::Inventories,
            },
            Self::Leases(_) | Self::Bound(_) => Lane::Settings,
            Self::Flush(..) => Lane::Flushes,
        }
    }
}

impl Shared {
    /// Counts an input as queued, unless it must be dropped.
    fn admit(&mut self, input: &Input) -> bool {
        let queued = self.queued.entry(input.lane()).or_default();
        let mut is_admitted = *queued < BACKLOG;
        if let Input::Event(event) = input {
            match &**event {
                Event::LeaseBegan(lease) if !is_admitted => {
                    self.unannounced.insert(lease.holder.id.clone());
                }
                // A hold that has begun must end. There are no more of these than the ledger has leases.
                Event::LeaseEnded(lease, _) => is_admitted |= !self.unannounced.remove(&lease.holder.id),
                _ => {}
            }
            self.lost += usize::from(!is_admitted && Class::of_event(event).is_some());
        }
        *queued += usize::from(is_admitted);
        is_admitted
    }
}

impl RecorderHandle {
    pub fn send(&self, input: Input) {
        if lock(&self.shared).admit(&input) && self.inputs.send((Moment::now(), input)).is_err() {
            lock(&self.shared).delay = Some("the agent has stopped writing the history".to_owned());
        }
    }

    pub fn set_bound(&self, mib: u32) {
        self.send(Input::Bound(u64::from(mib) << 20));
    }

    /// What a reader must know of the events that are not in the files.
    pub fn warnings(&self) -> Vec<String> {
        let shared = lock(&self.shared);
        let mut warnings = Vec::from_iter(shared.delay.clone());
        if shared.lost > 0 {
            warnings.push(loss(shared.lost));
        }
        warnings
    }
}

fn loss(events: usize) -> String {
    format!("the history has lost up to {}, because its disk did not keep up", text::counted(events, "event"))
}

fn with_user(mut lease: LeaseFacts) -> LeaseFacts {
    lease.holder.user = lease.holder.uid.and_then(users::name);
    lease
}

impl Recorder {
    pub fn run(self, problems: &Problems) {
        let mut writer = Writer::open(&self.folder, self.boot.clone());
        let mut logged_losses = 0;
        loop {
            let first = match writer.unwritten.is_empty() {
                true => self.inputs.recv().ok(),
                false => self.inputs.recv_timeout(RETRY).ok(),
            };
            let mut flushes = Vec::new();
            for (now, input) in first.into_iter().chain(self.inputs.try_iter().take(BACKLOG)) {
                lock(&self.shared).queued.entry(input.lane()).and_modify(|queued| *queued -= 1);
                flushes.extend(writer.take(input, now));
            }

            let has_records = !writer.unwritten.is_empty();
            let failure = writer.write().err();
            let problem = failure.as_ref().map(|failure| format!("the history is not being saved: {failure}"));
            problems.set(Topic::History, "make room there; leases are not affected", problem);

            let shed = backlog::shed(&mut writer.unwritten, BACKLOG);
            let waiting = writer.unwritten.len();
            let delay = failure.filter(|_| waiting > 0).map(|failure| {
                format!(
                    "this list lacks {}, which the agent has yet to save: {failure}",
                    text::counted(waiting, "event")
                )
            });
            let lost = {
                let mut shared = lock(&self.shared);
                shared.delay = delay;
                shared.lost += shed;
                shared.lost
            };
            if waiting == 0 && lost > logged_losses {
                tracing::warn!("{}", loss(lost - logged_losses));
                logged_losses = lost;
            }

            flushes.into_iter().for_each(|done| done());
            if has_records {
                std::thread::sleep(BATCH);
            }
        }
    }
}

/// Without the file, the open holds are found in the log, and lose only their sums so far.
fn load(path: &Path) -> (Saved, Leftovers) {
    let problem = match files::read(path) {
        Ok(None) => return Default::default(),
        Ok(Some(bytes)) => match versioned::decode(&bytes, VERSION) {
            Ok(decoded) => return decoded,
            Err(unreadable) => unreadable.to_string(),
        },
        Err(failure) => failure.message,
    };
    tracing::warn!("{} is not used: {problem}", path.display());
    Default::default()
}

impl Writer {
    /// Finds the holds that are open in the log: those last saved, and then the records written since.
    fn open(folder: &Path, boot: String) -> Self {
        let log = Log::new(folder.to_owned());
        let holds_file = folder.join("open.json");
        let (on_disk, leftovers) = load(&holds_file);

        let mut saved = on_disk.clone();
        let mut newest = None;
        let replayed = log.replay(on_disk.position, |record| {
            newest = Some(record.time);
            saved.replay(record);
        });
        if let Err(failure) = replayed {
            tracing::warn!("the history may repeat or lack the holds of the last agent: {failure}");
        }
        // A log with no position may have holds that lost their ends long before its last record.
        if let (Some(time), Some(_)) = (newest, on_disk.position) {
            saved.saw_leases(time);
        }
        heap::release_unused();

        let (chronicle, unwritten) = Chronicle::new(saved, boot, Moment::now());
        Self {
            log,
            chronicle,
            unwritten,
            bound: None,
            kept_bound: None,
            holds_file,
            leftovers,
            on_disk,
            must_save: true,
            last_save: Instant::now(),
        }
    }

    /// Returns what to call after the next write.
    fn take(&mut self, input: Input, now: Moment) -> Option<Box<dyn FnOnce() + Send>> {
        // The next agent reads the records that follow the saved holds by the clock that those were saved with.
        self.must_save |= self.chronicle.follow_clock(now);
        match input {
            Input::Event(event) => {
                let event = match *event {
                    Event::LeaseBegan(lease) => Event::LeaseBegan(with_user(lease)),
                    Event::LeaseEnded(lease, cause) => Event::LeaseEnded(with_user(lease), cause),
                    other => other,
                };
                let is_inventory = matches!(event, Event::DevicesChanged { .. });
                let records = self.chronicle.on_event(event, now);
                // Only the saved file tells the next agent which devices are recorded as listed.
                self.must_save |= is_inventory && (!records.is_empty() || !self.on_disk.knows_devices());
                self.unwritten.extend(records);
            }
            Input::Leases(leases) => {
                let leases = leases.into_iter().map(with_user).collect();
                self.unwritten.extend(self.chronicle.align_leases(leases, now));
            }
            Input::Bound(bound) => self.bound = Some(bound),
            Input::Flush(saves, done) => {
                if saves {
                    self.chronicle.saved.saw_leases(now.time);
                    self.must_save = true;
                }
                return Some(done);
            }
        }
        None
    }

    /// The records that cannot be written are kept for the next try.
    fn write(&mut self) -> Result<()> {
        let Some(bound) = self.bound else { return Ok(()) };
        if bound == 0 {
            self.unwritten.clear();
        }
        if self.kept_bound != Some(bound) {
            self.log.keep_within(bound)?;
            if bound == 0 {
                self.remove_holds_file()?;
            }
            self.kept_bound = Some(bound);
            self.must_save = true;
        }
        if bound == 0 {
            return Ok(());
        }

        if !self.unwritten.is_empty() {
            let segment = self.log.current_segment();
            self.log.append(&mut self.unwritten, bound)?;
            // The next agent then has at most one segment to catch up with.
            self.must_save |= self.log.current_segment() != segment;
        }
        if self.must_save || self.last_save.elapsed() > SAVE_INTERVAL {
            self.save_holds()?;
        }
        Ok(())
    }

    fn remove_holds_file(&mut self) -> Result<()> {
        self.on_disk = Saved::default();
        match std::fs::remove_file(&self.holds_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.map_err(cannot("remove", &self.holds_file)),
        }
    }

    /// No record may be waiting, or the holds would be ahead of their position.
    fn save_holds(&mut self) -> Result<()> {
        let saved = &mut self.chronicle.saved;
        saved.position = Some(self.log.end()?);
        if *saved != self.on_disk {
            self.log.prepare()?;
            let bytes = versioned::encode(saved, VERSION, &self.leftovers);
            files::replace(&self.holds_file, &bytes, 0o600, Durability::Power)?;
            self.on_disk = saved.clone();
        }
        self.must_save = false;
        self.last_save = Instant::now();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Holder, HolderKind, Remedy};

    use super::*;
    use crate::base::testing::xid_fault;
    use crate::protocol::history::EndCause;

    fn lease(id: usize) -> LeaseFacts {
        let holder = Holder::new(HolderKind::Lease, id.to_string());
        LeaseFacts { holder, devices: Vec::new(), request: String::new(), is_reservation: false }
    }

    #[test]
    fn a_queue_full_of_leases_still_takes_a_fault_and_the_end_of_a_recorded_lease() {
        let mut shared = Shared::default();
        let mut admit = |event| shared.admit(&Input::Event(Box::new(event)));
        assert!((0..BACKLOG).all(|id| admit(Event::LeaseBegan(lease(id)))));

        assert!(!admit(Event::LeaseBegan(lease(BACKLOG))));
        assert!(!admit(Event::LeaseEnded(lease(BACKLOG), EndCause::Released)));
        assert!(admit(Event::LeaseEnded(lease(0), EndCause::Released)));
        assert!(admit(Event::Reported { devices: Vec::new(), fault: xid_fault(79, Some(Remedy::Reboot)) }));
        assert_eq!(shared.lost, 2);
    }
}
