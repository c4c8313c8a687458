//! Runs another program, with a deadline.

use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use rustix::process::{Pid, Signal, kill_process};

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it did not end within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
}

/// Returns what the program prints, and how it ends. After the timeout it is killed and not waited
/// for, since a process that is stuck in a driver cannot even die.
pub fn run(command: &mut Command, timeout: Duration) -> Result<Output, ProgramError> {
    let program = command.get_program().to_owned();
    tracing::debug!(
        "running {program:?} with {:?}",
        Vec::from_iter(command.get_args())
    );
    let child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let pid = Pid::from_child(&child);

    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(child.wait_with_output()))?;
    let Ok(output) = receiver.recv_timeout(timeout) else {
        tracing::debug!("killing {program:?}, which has had {timeout:?}");
        // The kill fails if the program has ended just now.
        let _ = kill_process(pid, Signal::KILL);
        return Err(ProgramError::TimedOut(timeout));
    };

    let output = output?;
    tracing::debug!(
        stderr = ?String::from_utf8_lossy(&output.stderr),
        "{program:?} ended with {}",
        output.status
    );
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(line: &str, timeout: Duration) -> Result<Output, ProgramError> {
        run(Command::new("sh").args(["-c", line]), timeout)
    }

    #[test]
    fn a_program_that_does_not_end_is_given_up() {
        let output = shell("echo done", Duration::from_secs(120)).unwrap();
        assert_eq!(output.stdout, b"done\n");

        let result = shell("exec sleep 600", Duration::from_millis(10));
        assert!(matches!(result, Err(ProgramError::TimedOut(_))));
    }
}
