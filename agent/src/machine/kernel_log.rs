//! The thread that follows the kernel's log, and collects what the drivers announce there.

mod batch;
pub mod kept;
mod source;
mod waiter;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use devagent_catalog::{LogReader, LogRecord, LogSplitter, Root};
use rustix::time::{ClockId, clock_gettime};

use self::batch::Batch;
pub use self::batch::{Age, Logged};
use self::source::{Kind, Source};
use self::waiter::Waiter;
use crate::base::sync::lock;

/// The kernel refuses a read that has no room for a whole record.
const BUFFER_SIZE: usize = 64 << 10;
/// What comes after this many bytes is no longer the backlog, so that a flood cannot hold up the
/// agent's start. The kernel's ring is smaller.
const BACKLOG_LIMIT: usize = 256 << 20;
const OVERRUN_WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// How far the log has been handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// No agent has ever read it.
    Unread,
    /// Up to the record with this sequence number. `None` is the start of this boot's log.
    After(Option<u64>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LogState {
    /// The machine is a recording that has no log.
    #[default]
    Absent,
    Watched,
    Failed(String),
}

/// What has happened since the last look.
#[derive(Debug)]
pub struct News {
    pub logged: Vec<Logged>,
    /// The position once these are handled, if that is a new one.
    pub position: Option<Position>,
    pub state: LogState,
}

#[derive(Debug, Default)]
struct Inbox {
    batch: Batch,
    position: Option<Position>,
    state: LogState,
    /// The owner has been woken, and has not looked yet.
    has_news: bool,
}

/// The thread ends at the first line after this is dropped.
#[derive(Debug)]
pub struct KernelLog(Arc<Mutex<Inbox>>);

impl KernelLog {
    /// Returns once the lines that are already in the log are among the news. `wake` is called once
    /// for any amount of news.
    pub fn follow(root: &Root, position: Position, wake: impl Fn() + Send + 'static) -> Self {
        let log = Self(Arc::default());
        let Some(path) = root.locate("/dev/kmsg") else {
            return log;
        };

        let mut follower = Follower {
            root: root.clone(),
            waiter: Waiter::new(path.clone()),
            path,
            source: None,
            has_backlog: true,
            position,
            buffer: vec![0; BUFFER_SIZE],
            splitter: LogSplitter::default(),
            reader: LogReader::new(root.clone()),
            last_overrun_warning: None,
            inbox: Arc::downgrade(&log.0),
            wake: Box::new(wake),
        };
        if let Err(error) = follower.open() {
            follower.fail(&error);
        }

        let builder = thread::Builder::new().name("kernel-log".to_owned());
        if let Err(error) = builder.spawn(move || follower.run()) {
            let mut inbox = lock(&log.0);
            inbox.state = LogState::Failed(format!("cannot follow the kernel's log: {error}"));
            inbox.has_news = true;
        }
        log
    }

    pub fn take_news(&self) -> Option<News> {
        let mut inbox = lock(&self.0);
        if !std::mem::take(&mut inbox.has_news) {
            return None;
        }
        Some(News {
            logged: inbox.batch.take(),
            position: inbox.position.take(),
            state: inbox.state.clone(),
        })
    }
}

struct Follower {
    root: Root,
    path: PathBuf,
    source: Option<Source>,
    /// The log has not been followed up to now, so the lines in it may have been handled.
    has_backlog: bool,
    position: Position,
    buffer: Vec<u8>,
    splitter: LogSplitter,
    reader: LogReader,
    last_overrun_warning: Option<Instant>,
    waiter: Waiter,
    inbox: Weak<Mutex<Inbox>>,
    wake: Box<dyn Fn() + Send>,
}

impl Follower {
    fn run(mut self) {
        while self.inbox.strong_count() > 0 {
            if self.kind() != Some(Kind::Kernel) {
                self.waiter.watch();
            }

            let result = self.catch_up();
            if let Err(error) = &result {
                self.fail(error);
            }
            self.waiter.wait(self.source.as_ref(), result.is_err());
        }
    }

    fn kind(&self) -> Option<Kind> {
        Some(self.source.as_ref()?.kind)
    }

    fn catch_up(&mut self) -> io::Result<()> {
        let is_current = match &self.source {
            Some(source) => source.is_current(&self.path)?,
            None => false,
        };
        if !is_current {
            self.open()?;
        }

        while self.inbox.strong_count() > 0 {
            let (records, count) = self.fetch()?;
            for record in &records {
                self.handle_live(record);
            }
            if count == 0 {
                break;
            }
        }
        Ok(())
    }

    fn open(&mut self) -> io::Result<()> {
        let mut source = Source::open(&self.path, self.root.is_live())?;
        let is_resumed = match (&mut source, &self.source) {
            (Some(source), Some(earlier)) => source.resume(earlier)?,
            _ => false,
        };
        if !is_resumed {
            self.splitter = LogSplitter::default();
        }
        self.source = source;

        if self.has_backlog {
            self.read_backlog()?;
            self.has_backlog = false;
        }
        self.set_state(match self.source {
            Some(_) => LogState::Watched,
            None => LogState::Absent,
        });
        Ok(())
    }

    fn fail(&mut self, error: &io::Error) {
        self.source = None;
        self.has_backlog = true;
        let path = self.path.display();
        self.set_state(LogState::Failed(format!(
            "the faults in the kernel's log are not seen: cannot read {path}: {error}"
        )));
    }

    /// Reads once. Returns the records, and the number of bytes, which is 0 at the end.
    fn fetch(&mut self) -> io::Result<(Vec<LogRecord>, usize)> {
        let count = loop {
            let Some(source) = &mut self.source else {
                break 0;
            };
            match source.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.note_overrun(),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };

        let mut records = self.splitter.push(&self.buffer[..count]);
        if count == 0 {
            records.extend(self.splitter.flush());
        }
        Ok((records, count))
    }

    fn note_overrun(&mut self) {
        let last = self.last_overrun_warning;
        if last.is_none_or(|last| last.elapsed() >= OVERRUN_WARNING_INTERVAL) {
            tracing::warn!("the kernel has overwritten lines of its log before they were read");
            self.last_overrun_warning = Some(Instant::now());
        }
    }

    /// Collects what comes after the position. The earlier lines are read too, since they give the
    /// later ones their meaning. Numbers are not simply compared, because those of a plain file may
    /// start again.
    fn read_backlog(&mut self) -> io::Result<()> {
        let (age, handled) = match self.position {
            Position::Unread => (Age::Old, None),
            Position::After(sequence) => (Age::Missed, sequence),
        };
        let mut batch = Batch::default();
        let mut last = None;
        let mut total = 0;

        // A FIFO has nothing that was read before.
        while self.kind() != Some(Kind::Fifo) && total < BACKLOG_LIMIT {
            let (records, count) = self.fetch()?;
            for record in &records {
                let sequence = Some(record.sequence);
                let has_passed_it = last < handled && handled < sequence;
                if has_passed_it {
                    batch.take();
                }

                let time = self.time_of(record);
                for announcement in self.reader.read(record) {
                    batch.add(Logged::new(announcement, record, age, time));
                }
                if sequence == handled {
                    batch.take();
                }
                last = sequence;
            }
            if count == 0 {
                break;
            }
            total += count;
        }

        self.deliver(batch.take(), Position::After(last));
        Ok(())
    }

    fn time_of(&self, record: &LogRecord) -> Option<SystemTime> {
        if self.kind() != Some(Kind::Kernel) {
            return None;
        }
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).ok()?;
        SystemTime::now().checked_sub(uptime.saturating_sub(record.uptime))
    }

    fn handle_live(&mut self, record: &LogRecord) {
        let mut logged = Vec::new();
        for announcement in self.reader.read(record) {
            logged.push(Logged::new(announcement, record, Age::Live, None));
        }

        // The position moves only with what it would replay, so other lines cause no write.
        if !logged.is_empty() {
            self.deliver(logged, Position::After(Some(record.sequence)));
        }
    }

    fn deliver(&mut self, logged: Vec<Logged>, position: Position) {
        self.position = position;
        self.update(|inbox| {
            for logged in logged {
                inbox.batch.add(logged);
            }
            inbox.position = Some(position);
            true
        });
    }

    fn set_state(&self, state: LogState) {
        self.update(|inbox| std::mem::replace(&mut inbox.state, state.clone()) != state);
    }

    /// `change` returns whether it has changed anything.
    fn update(&self, change: impl FnOnce(&mut Inbox) -> bool) {
        let Some(inbox) = self.inbox.upgrade() else {
            return;
        };
        let mut inbox = lock(&inbox);
        if change(&mut inbox) && !inbox.has_news {
            inbox.has_news = true;
            (self.wake)();
        }
    }
}
