//! Runs a command as a child, so that its launcher sees little difference: the child gets this
//! process's signals, and this process ends as the child did.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

use rustix::process::{self, DumpableBehavior, Pid, Signal};
use signal_hook::consts::signal::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2,
    SIGWINCH, SIGXCPU,
};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// The signals by which users and schedulers speak to a job. Those that stop a process reach the
/// child through its process group.
const PASSED_ON: [c_int; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG, SIGWINCH, SIGCONT,
];
/// A terminal sends these to the child too.
const FROM_TERMINAL: [c_int; 3] = [SIGINT, SIGQUIT, SIGWINCH];

pub(super) struct Parent {
    child: Child,
    signals: SignalsInfo<WithRawSiginfo>,
}

impl Parent {
    /// The child is killed when the calling thread ends, so that `kill -9` leaves no command on
    /// devices whose lease has ended.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        // With a handler here, the child would no longer ignore what `nohup` has had ignored.
        let caught = PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal));
        let signals = SignalsInfo::new(caught.chain([SIGCHLD]))?;

        let own_pid = process::getpid();
        #[allow(unsafe_code)]
        // SAFETY: between the fork and the exec, this only makes system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                if process::getppid() != Some(own_pid) {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                Ok(())
            });
        }

        let child = command.spawn()?;
        Ok(Self { child, signals })
    }

    /// Passes signals on until the child has ended.
    pub fn wait(mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            for info in self.signals.wait() {
                let has_it =
                    info.si_code == libc::SI_KERNEL && FROM_TERMINAL.contains(&info.si_signo);
                if info.si_signo != SIGCHLD && !has_it {
                    pass_on(&self.child, info.si_signo);
                }
            }
        }
    }
}

/// The child has not been waited for, so its pid is still its own.
fn pass_on(child: &Child, number: c_int) {
    if let Some(signal) = Signal::from_named_raw(number)
        && let Err(error) = process::kill_process(Pid::from_child(child), signal)
    {
        tracing::debug!("cannot pass on signal {number}: {error}");
    }
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    #[allow(unsafe_code)]
    // SAFETY: With no new action, the call only writes the present one. All zeros are a valid action.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// The exit status of a command that has exited. If a signal has killed the command, it kills this
/// process too.
pub(super) fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        let code = status.code().and_then(|code| u8::try_from(code).ok());
        return ExitCode::from(code.unwrap_or(u8::MAX));
    };

    // This process's core would replace the command's.
    if let Err(error) = process::set_dumpable_behavior(DumpableBehavior::NotDumpable) {
        tracing::debug!("cannot turn off the core dump: {error}");
    }
    #[allow(unsafe_code)]
    // SAFETY: The calls take numbers, and install no handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    // The signal is blocked, so the status is the one that a shell would give.
    ExitCode::from(u8::try_from(128 + signal).unwrap_or(u8::MAX))
}
