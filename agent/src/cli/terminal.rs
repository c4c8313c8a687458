//! Prints results to stdout and all else to stderr, and formats sizes and times for people.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anstyle::{AnsiColor, Style};
use devagent_catalog::{HealthState, text};
use itertools::Itertools;
use serde::Serialize;

use crate::base::failure::{Code, Failure, Result};
use crate::client::notice::Notice;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// The width of output that goes to no terminal, or to one that is narrower than [`MIN_WIDTH`].
const DEFAULT_WIDTH: usize = 80;
const MIN_WIDTH: u16 = 40;

const GIB: u64 = 1 << 30;
const MIB: u64 = 1 << 20;

static HAS_PRINTED: AtomicBool = AtomicBool::new(false);

pub fn health_style(state: HealthState) -> Style {
    match state {
        HealthState::Healthy => GOOD,
        HealthState::Unhealthy | HealthState::Missing => BAD,
        _ => DOUBTFUL,
    }
}

/// Prints text as it is. It is no error if the reader has closed the pipe, as `head` does.
pub fn print(text: &str) -> Result<()> {
    deliver(text)?;
    Ok(())
}

/// Prints text with its styles on a terminal, and without them elsewhere.
pub fn print_styled(text: &str) -> Result<()> {
    match anstream::AutoStream::choice(&io::stdout()) {
        anstream::ColorChoice::Never => print(&anstream::adapter::strip_str(text).to_string()),
        _ => print(text),
    }
}

pub fn json(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string_pretty(value).map_err(|error| Code::Failed.because(error))?;
    Ok(json + "\n")
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&json(value)?)
}

/// Prints a failure as the API gives it, unless the command has printed a result of its own.
pub fn print_json_failure(failure: &Failure) {
    if !HAS_PRINTED.load(Ordering::Relaxed)
        && let Err(unprinted) = print_json(failure)
    {
        error(unprinted);
    }
}

/// Prints like [`print`], and returns whether anybody still reads the output.
pub fn deliver(text: &str) -> Result<bool> {
    HAS_PRINTED.store(true, Ordering::Relaxed);
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Code::Failed.because(format!("cannot write the output: {error}"))),
    }
}

/// Prints a message to stderr as one line, behind the program's name.
pub fn note(message: impl Display) {
    raw_note(&format!(
        "devagent: {}",
        text::printable(&message.to_string())
    ));
}

/// Prints a line to stderr as it is. That takes one write, so the lines of many ranks do not mix.
pub fn raw_note(line: &str) {
    // A failure to write to stderr has nowhere else to be reported.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints a notice from a lower layer.
pub fn notify(notice: Notice) {
    match notice {
        Notice::Note(message) => note(message),
        Notice::Warning(message) => warn(message),
    }
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

pub fn error(message: impl Display) {
    note(format_args!("error: {message}"));
}

/// The number of columns that output should fit in.
pub fn width() -> usize {
    match rustix::termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col >= MIN_WIDTH => usize::from(size.ws_col),
        _ => DEFAULT_WIDTH,
    }
}

/// Makes untrusted text printable, and wraps it to fit the terminal. The first line starts with
/// `head`, and the others with `indent` spaces.
pub fn wrapped(head: &str, indent: usize, words: &str) -> String {
    let indent = " ".repeat(indent);
    let options = textwrap::Options::new(width())
        .initial_indent(head)
        .subsequent_indent(&indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);

    let words = text::printable(words);
    textwrap::wrap(&words, options)
        .iter()
        .map(|line| format!("{line}\n"))
        .collect()
}

/// `80 GiB`, or `4.8 GiB`.
pub fn size(bytes: u64) -> String {
    format!("{} GiB", gibibytes(bytes))
}

/// The number of GiB that every view shows. Only a size below 10 GiB gets a decimal.
pub fn gibibytes(bytes: u64) -> String {
    let (bytes, gib) = (u128::from(bytes), u128::from(GIB));
    let tenths = (bytes * 10 + gib / 2) / gib;
    if tenths < 100 && tenths % 10 != 0 {
        format!("{}.{}", tenths / 10, tenths % 10)
    } else {
        ((bytes + gib / 2) / gib).to_string()
    }
}

/// Like [`size`], but in MiB below 1 GiB.
pub fn fine_size(bytes: u64) -> String {
    if bytes < GIB {
        format!("{} MiB", bytes / MIB)
    } else {
        size(bytes)
    }
}

/// `2025-01-31T12:00:00Z`
pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// A time in this process's time zone, formatted by a pattern as for `strftime`.
pub fn local_time(time: SystemTime, pattern: &str) -> String {
    let instant = jiff::Timestamp::try_from(time).unwrap_or_default();
    jiff::tz::TimeZone::system()
        .to_datetime(instant)
        .strftime(pattern)
        .to_string()
}

/// A duration in its two largest units, as in `2h 5m`.
pub fn duration(duration: Duration) -> String {
    let whole_seconds = Duration::from_secs(duration.as_secs());
    let all_units = humantime::format_duration(whole_seconds).to_string();
    all_units.split(' ').take(2).join(" ")
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_rounded_once() {
        assert_eq!(
            [0, 4915, 8188, 10_200, 23_028, 23_040].map(|mib| gibibytes(mib * MIB)),
            ["0", "4.8", "8", "10", "22", "23"]
        );
    }
}
