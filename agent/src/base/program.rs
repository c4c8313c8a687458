//! Runs another program, with a deadline.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, ExitStatus, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::text;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, kill_process, kill_process_group, set_parent_process_death_signal,
    test_kill_process_group,
};

/// How much of the end of a process group's stderr is kept.
const STDERR_TAIL_BYTES: usize = 1024;
/// How much of a failed program's words an error has.
const REASON_CHARS: usize = 200;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it did not end within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("it was stopped before its end")]
    Cancelled,
    #[error("it ended with {status}: {reason}")]
    Failed { status: ExitStatus, reason: String },
}

/// How a program that [`run_in_group`] has started has ended.
#[derive(Debug)]
pub struct GroupOutput {
    pub status: Result<ExitStatus, ProgramError>,
    pub stderr_tail: Vec<u8>,
}

/// This very program, even if its file has been replaced since.
pub fn own() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("devagent");
    command
}

/// Like [`run`], for a program that must succeed.
pub fn stdout_of(command: &mut Command, timeout: Duration) -> Result<Vec<u8>, ProgramError> {
    let output = run(command, timeout)?;
    if output.status.success() {
        return Ok(output.stdout);
    }

    // nvidia-smi explains its failures on stdout.
    let words = [output.stderr, output.stdout].join(&b'\n');
    let words = String::from_utf8_lossy(&words);
    let first_line = words.trim().lines().next().unwrap_or_default();
    let reason: String = first_line.chars().take(REASON_CHARS).collect();
    Err(ProgramError::Failed {
        status: output.status,
        reason: text::printable(&reason),
    })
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

/// Runs a program that may do anything, with `input` on its stdin and its stdout discarded. It
/// gets a process group of its own, and the run lasts until that group is empty. The whole group is
/// killed after the timeout, or once `cancel` is set. An error means that it has not started.
///
/// Unlike [`run`], this waits for the killed program, so that those which cannot die do not pile up.
pub fn run_in_group(
    mut command: Command,
    input: &[u8],
    timeout: Duration,
    cancel: &AtomicBool,
) -> io::Result<GroupOutput> {
    isolate(&mut command)?;
    let mut child = command
        .stdin(file_with(input)?)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;

    let mut stderr = Tail {
        pipe: child.stderr.take(),
        bytes: Vec::new(),
    };
    let status = wait_for_group(&mut child, &mut stderr, timeout, cancel);
    if status.is_err() {
        // The kills fail if all have ended just now. The program may have left its group.
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.kill();
        if let Err(error) = child.wait() {
            tracing::debug!("cannot wait for {:?}: {error}", command.get_program());
        }
    }

    Ok(GroupOutput {
        status,
        stderr_tail: stderr.bytes,
    })
}

/// Gives the program its own process group and none of this process's descriptors, and has it die
/// with the calling thread.
fn isolate(command: &mut Command) -> io::Result<()> {
    // Those that this process has inherited, or that a C library has opened, may lack `FD_CLOEXEC`.
    let mut descriptors: Vec<RawFd> = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor) = entry?.file_name().to_string_lossy().parse()
            && descriptor > libc::STDERR_FILENO
        {
            descriptors.push(descriptor);
        }
    }

    command.process_group(0);
    #[allow(unsafe_code)]
    // SAFETY: between the fork and the exec, this only makes system calls and allocates nothing.
    // `fcntl` fails harmlessly on a descriptor that has been closed since it was listed.
    unsafe {
        command.pre_exec(move || {
            for &descriptor in &descriptors {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    Ok(())
}

/// A file in memory. Unlike a pipe, it blocks nobody if the program never reads it.
fn file_with(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

fn wait_for_group(
    leader: &mut Child,
    stderr: &mut Tail,
    timeout: Duration,
    cancel: &AtomicBool,
) -> Result<ExitStatus, ProgramError> {
    let group = Pid::from_child(leader);
    let start = Instant::now();
    loop {
        if let Some(status) = leader.try_wait()?
            && test_kill_process_group(group) == Err(Errno::SRCH)
        {
            stderr.read_or_wait(Duration::ZERO)?;
            return Ok(status);
        }
        if cancel.load(Ordering::Relaxed) {
            return Err(ProgramError::Cancelled);
        }
        if start.elapsed() >= timeout {
            return Err(ProgramError::TimedOut(timeout));
        }

        let interval = start.elapsed() / 10;
        stderr.read_or_wait(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))?;
    }
}

/// The last bytes that have come through a pipe.
struct Tail {
    /// `None` once all writers have closed it.
    pipe: Option<ChildStderr>,
    bytes: Vec<u8>,
}

impl Tail {
    /// Reads what the pipe holds, after waiting up to `timeout` for it to hold anything.
    fn read_or_wait(&mut self, timeout: Duration) -> io::Result<()> {
        let Some(pipe) = &mut self.pipe else {
            thread::sleep(timeout);
            return Ok(());
        };

        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => return Ok(()),
            Ok(_) => {}
            Err(error) => return Err(error.into()),
        }

        let mut chunk = vec![0; 64 << 10];
        let length = pipe.read(&mut chunk)?;
        if length == 0 {
            self.pipe = None;
        }
        self.bytes.extend_from_slice(&chunk[..length]);
        let excess = self.bytes.len().saturating_sub(STDERR_TAIL_BYTES);
        self.bytes.drain(..excess);
        Ok(())
    }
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

    #[test]
    fn a_failure_has_the_programs_first_line_as_text() {
        let line = r"printf '\nno \033 GPU\nusage' >&2; echo out; exit 3";
        let error = stdout_of(
            Command::new("sh").args(["-c", line]),
            Duration::from_secs(120),
        );
        let message = error.unwrap_err().to_string();
        assert!(
            message.starts_with("it ended with exit status: 3: no "),
            "{message}"
        );
        assert!(
            message.ends_with(" GPU") && !message.contains('\x1b'),
            "{message}"
        );
    }

    fn shell_in_group(line: &str, input: &[u8], timeout: Duration) -> GroupOutput {
        let mut command = Command::new("sh");
        command.args(["-c", line]);
        run_in_group(command, input, timeout, &AtomicBool::new(false)).unwrap()
    }

    #[test]
    fn only_the_end_of_a_flood_is_kept_and_unread_input_blocks_nothing() {
        let line = "head -c 5000000 /dev/zero | tee /dev/stderr; echo last words >&2; exit 3";
        let output = shell_in_group(line, &vec![b'x'; 1 << 20], Duration::from_secs(120));

        assert_eq!(output.status.unwrap().code(), Some(3));
        assert_eq!(output.stderr_tail.len(), STDERR_TAIL_BYTES);
        assert!(output.stderr_tail.ends_with(b"last words\n"));
    }

    #[test]
    fn a_child_in_the_background_may_finish_but_not_outlast_the_timeout() {
        let line = "input=$(cat); (sleep 0.1; echo $input >&2) &";
        let output = shell_in_group(line, b"event", Duration::from_secs(120));
        assert!(output.status.unwrap().success());
        assert_eq!(output.stderr_tail, b"event\n");

        let output = shell_in_group("sleep 600 2>&- &", b"", Duration::from_millis(100));
        assert!(matches!(output.status, Err(ProgramError::TimedOut(_))));
    }
}
