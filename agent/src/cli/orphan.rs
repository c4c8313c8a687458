//! Ends a command that asks for a lease on behalf of a process, once that process has ended. The
//! request would otherwise keep its place in the queue, and hold up those behind it.

use std::thread;
use std::time::Duration;

use crate::base::failure::{Code, Result};
use crate::base::process::Process;
use crate::cli::terminal;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub fn exit_with(pid: u32) -> Result<()> {
    // The request itself is refused if there is no such process.
    let Some(process) = Process::of(pid) else {
        return Ok(());
    };

    thread::Builder::new()
        .spawn(move || {
            thread::sleep(POLL_INTERVAL);
            while process.is_alive() {
                thread::sleep(POLL_INTERVAL);
            }
            terminal::error(format_args!("process {pid} has ended"));
            std::process::exit(Code::Failed.exit_status().into());
        })
        .map_err(|error| Code::Failed.because(format!("cannot start a thread: {error}")))?;
    Ok(())
}
