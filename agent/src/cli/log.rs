//! The log, on stderr. In the agent a thread of its own writes it, so a reader that has stalled
//! holds up no other thread.

use std::backtrace::Backtrace;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use devagent_catalog::text;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::base::failure::{Code, Result};
use crate::config::global::LogLevel;

/// How much of the log may wait for its reader. Later lines are dropped, and counted.
const BACKLOG_BYTES: usize = 1 << 20;
/// How long an agent that ends waits for its last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum Message {
    Line {
        bytes: Vec<u8>,
        /// How many lines were dropped just before this one.
        dropped_before: usize,
    },
    /// Asks for an answer once all earlier lines are written.
    Flush(mpsc::Sender<()>),
}

pub(super) struct Log {
    messages: mpsc::Sender<Message>,
    waiting_bytes: Arc<AtomicUsize>,
    dropped_lines: AtomicUsize,
}

/// Makes every panic print its backtrace, whatever `RUST_BACKTRACE` says, since the panic may not
/// happen a second time.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        let report = format!(
            "devagent {}: the thread {} {panic}\n{}\
             This is a bug. Please report it in the project's issue tracker.\n",
            env!("DEVAGENT_VERSION"),
            thread.name().unwrap_or("with no name"),
            Backtrace::force_capture()
        );
        // A failure to write to stderr has nowhere else to be reported.
        let _ = io::stderr().write_all(report.as_bytes());
    }));
}

/// Starts a command's log. It writes directly, since its lines must be out before the command
/// becomes another program.
pub fn start_for_command(level: LogLevel) {
    subscribe(level, io::stderr);
}

fn subscribe(level: LogLevel, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let level = match level {
        LogLevel::Unset | LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };

    // The libraries' debug lines are many, and can have the API server's credentials in them.
    let targets = Targets::new()
        .with_target("devagent", level)
        .with_default(level.min(LevelFilter::INFO));
    let registry = tracing_subscriber::registry().with(targets);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);

    // The journal adds its own times.
    if std::env::var_os("JOURNAL_STREAM").is_some() && !io::stderr().is_terminal() {
        registry.with(lines.without_time()).init();
    } else {
        registry.with(lines).init();
    }
}

impl Log {
    /// Starts the agent's log.
    pub fn start(level: LogLevel) -> Result<Arc<Self>> {
        let log = Arc::new(Self::writing_to(io::stderr())?);
        subscribe(level, log.clone());
        Ok(log)
    }

    fn writing_to(output: impl Write + Send + 'static) -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        let waiting_bytes = Arc::<AtomicUsize>::default();
        let log = Self {
            messages: sender,
            waiting_bytes: waiting_bytes.clone(),
            dropped_lines: AtomicUsize::new(0),
        };

        thread::Builder::new()
            .name("log".to_owned())
            .spawn(move || write_lines(&messages, &waiting_bytes, output))
            .map_err(|error| Code::Failed.because(format!("cannot start the log: {error}")))?;
        Ok(log)
    }

    /// Waits until the lines so far are written, for at most [`FLUSH_TIMEOUT`].
    pub fn finish(&self) {
        let (done, written) = mpsc::channel();
        if self.messages.send(Message::Flush(done)).is_ok() {
            // A timeout means that the log's reader has stalled, so it cannot be reported.
            let _ = written.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

/// Each write is one whole line.
impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.waiting_bytes.load(Ordering::Relaxed) >= BACKLOG_BYTES {
            self.dropped_lines.fetch_add(1, Ordering::Relaxed);
            return Ok(line.len());
        }

        self.waiting_bytes.fetch_add(line.len(), Ordering::Relaxed);
        let message = Message::Line {
            bytes: line.to_vec(),
            dropped_before: self.dropped_lines.swap(0, Ordering::Relaxed),
        };
        self.messages
            .send(message)
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The log's thread. A line that cannot be written is lost, since there is nowhere to report that.
fn write_lines(
    messages: &mpsc::Receiver<Message>,
    waiting_bytes: &AtomicUsize,
    mut output: impl Write,
) {
    for message in messages {
        match message {
            Message::Line {
                bytes,
                dropped_before,
            } => {
                if dropped_before > 0 {
                    let lines = text::counted(dropped_before, "line");
                    let notice = format!("the log lacks {lines} here, because nobody read it\n");
                    let _ = output.write_all(notice.as_bytes());
                }
                let _ = output.write_all(&bytes);
                waiting_bytes.fetch_sub(bytes.len(), Ordering::Relaxed);
            }
            Message::Flush(done) => {
                // This fails only if the agent has stopped waiting.
                let _ = done.send(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_nobody_and_is_told_what_it_missed() {
        let (reader, writer) = io::pipe().unwrap();
        let log = Log::writing_to(writer).unwrap();
        let line = "x".repeat(1023) + "\n";
        for _ in 0..4096 {
            (&log).write_all(line.as_bytes()).unwrap();
        }

        let reading = thread::spawn(|| {
            BufReader::new(reader)
                .lines()
                .map(Result::unwrap)
                .collect::<Vec<_>>()
        });
        while log.waiting_bytes.load(Ordering::Relaxed) > 0 {
            thread::yield_now();
        }
        (&log).write_all(b"last\n").unwrap();
        drop(log);

        let lines = reading.join().unwrap();
        let mut missed = 0;
        for line in &lines {
            if let Some(rest) = line.strip_prefix("the log lacks ") {
                missed += rest.split(' ').next().unwrap().parse::<usize>().unwrap();
            }
        }
        let read = lines.iter().filter(|line| line.starts_with('x')).count();
        assert!(missed > 0 && lines.last().unwrap() == "last");
        assert_eq!(read + missed, 4096);
    }
}
