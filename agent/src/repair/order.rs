//! The orders that the privileged process takes, and the agent's way to send one.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;
use std::time::Duration;

use devagent_catalog::ResetScope;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::global::Global;

pub const COMMAND: &str = "internal-repair";
/// This is longer than the process takes for all of its own deadlines.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const MAX_LINE_BYTES: u64 = 64 << 10;

/// It names no path and no program. The process finds those by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    /// An order with the id of the last one gets that one's receipt, and is not carried out again.
    pub id: String,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Reset(ResetScope),
    Reboot,
    /// Asks kured for a reboot.
    RaiseSentinel,
    LowerSentinel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Receipt {
    Done,
    /// Nothing was done, because somebody uses what it would hit.
    Busy(String),
    Failed(String),
}

/// Waits until the order has been carried out.
pub fn send(global: &Global, order: &Order) -> Receipt {
    match exchange(global, order) {
        Ok(receipt) => receipt,
        Err(error) => Receipt::Failed(format!("the privileged process gave no answer: {error}")),
    }
}

fn exchange(global: &Global, order: &Order) -> io::Result<Receipt> {
    let stream = connect(global)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    write_line(&stream, order)?;
    read_line(&stream)
}

/// systemd starts the process for each connection to its socket. An agent that has no such socket
/// beside its own starts the process itself, which then has only the agent's rights.
fn connect(global: &Global) -> io::Result<UnixStream> {
    if global.root.is_none() {
        match UnixStream::connect(global.socket_path().with_file_name("repair.sock")) {
            Err(error) if is_absent(&error) => {}
            result => return result,
        }
    }

    let (ours, theirs) = UnixStream::pair()?;
    let child = global
        .own_command()
        .arg(COMMAND)
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    thread::Builder::new().spawn(move || reap(child))?;
    Ok(ours)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused
    )
}

fn reap(mut child: Child) {
    if let Err(error) = child.wait() {
        tracing::debug!("cannot wait for the privileged process: {error}");
    }
}

pub(super) fn write_line(mut stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub(super) fn read_line<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
