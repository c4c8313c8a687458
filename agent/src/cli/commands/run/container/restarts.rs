//! Keeps a lease while an engine restarts its container.
//!
//! Between two runs, which can be a minute apart, the container has no process. `run` therefore
//! leaves a process of its own behind, which asks the engine whether the container will run again.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::base::failure::{Code, Result};
use crate::base::process::{Process, Variables};
use crate::base::program;
use crate::cli::commands::run::container::line::{Line, Runtime, file_name};
use crate::protocol::leases::{AWAIT_CONTAINER, CONTAINER_MARK, LEASE_VARIABLE};

const PROCESS_POLL_INTERVAL: Duration = Duration::from_millis(250);
const ENGINE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a container must have been stopped for its lease to end. `docker restart` shows a
/// container as stopped for a moment.
const STOPPED_GRACE: Duration = Duration::from_millis(1500);
/// How long a container must have had no process if the engine cannot be asked. Docker waits for at
/// most a minute before a restart.
const NO_ANSWER_GRACE: Duration = Duration::from_secs(70);

/// Whether the line's container can outlive the line, and start again.
pub(super) fn may_restart(line: &Line) -> bool {
    let is_detached = line.options.has(&["-d", "--detach"]);
    let has_restart_policy = line
        .options
        .named(&["--restart"])
        .any(|option| option.text() != "no");
    line.runtime == Runtime::Engine && (is_detached || has_restart_policy)
}

/// The start of a command line that reaches the same engine as the line does.
pub(super) fn engine_command(line: &Line) -> Vec<String> {
    let mut command = Vec::new();
    let mut wrappers = line.wrappers().iter();
    if let Some(sudo) = wrappers.find(|word| matches!(file_name(word), "sudo" | "doas")) {
        // Nobody is there to give a password.
        command.extend([sudo.clone(), "-n".to_owned()]);
    }
    command.extend_from_slice(&line.words[line.program_position..line.global.end]);
    command
}

/// Starts the process that runs [`await_container`].
pub(super) fn spawn_waiter(lease: &str, engine: &[String], variables: &Variables) -> Result<()> {
    match try_spawn_waiter(lease, engine, variables) {
        Ok(_) => Ok(()),
        Err(error) => {
            Err(Code::Failed.because(format!("cannot keep the lease over a restart: {error}")))
        }
    }
}

fn try_spawn_waiter(lease: &str, engine: &[String], variables: &Variables) -> io::Result<Child> {
    let own_pid = std::process::id().to_string();
    Command::new(std::env::current_exe()?)
        .args([AWAIT_CONTAINER, &own_pid, lease, "--"])
        .args(engine)
        .envs(variables)
        .env(LEASE_VARIABLE, lease)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
}

/// Returns once the process `command` has ended, and the lease's container has stopped for good.
pub fn await_container(command: u32, lease: &str, engine: &[String]) {
    if let Some(command) = Process::of(command) {
        wait_for_exit(command);
    }

    let mut last_active = Instant::now();
    let mut has_engine_answered = false;
    loop {
        if let Some(container) = Process::with_mounts_in(CONTAINER_MARK).remove(lease) {
            if query_activity(lease, engine).is_some() {
                has_engine_answered = true;
            }
            wait_for_exit(container);
            last_active = Instant::now();
        }

        match query_activity(lease, engine) {
            Some(Activity::Removed) => return,
            Some(Activity::Stopped) if last_active.elapsed() > STOPPED_GRACE => return,
            Some(Activity::Stopped) => has_engine_answered = true,
            Some(Activity::Active) => {
                has_engine_answered = true;
                last_active = Instant::now();
            }
            // The engine has gone down. It will start its containers again when it comes back.
            None if has_engine_answered => last_active = Instant::now(),
            None if last_active.elapsed() > NO_ANSWER_GRACE => return,
            None => {}
        }
        thread::sleep(ENGINE_POLL_INTERVAL);
    }
}

fn wait_for_exit(process: Process) {
    while process.is_alive() {
        thread::sleep(PROCESS_POLL_INTERVAL);
    }
}

/// What the engine says of the containers that hold a lease.
#[derive(Debug, PartialEq)]
enum Activity {
    Active,
    Stopped,
    Removed,
}

impl Activity {
    /// `statuses` has one line for each container.
    fn parse(statuses: &str) -> Self {
        let statuses = statuses.trim();
        if statuses.is_empty() {
            Self::Removed
        } else if statuses.lines().all(is_stopped) {
            Self::Stopped
        } else {
            Self::Active
        }
    }
}

fn is_stopped(status: &str) -> bool {
    ["Exited", "Created", "Dead", "Removal"]
        .iter()
        .any(|word| status.starts_with(word))
}

/// `None` if the engine does not answer.
fn query_activity(lease: &str, engine: &[String]) -> Option<Activity> {
    let (program, options) = engine.split_first()?;
    let filter = format!("volume={CONTAINER_MARK}/{lease}");
    let mut command = Command::new(program);
    command.args(options);
    command.args([
        "ps",
        "--all",
        "--filter",
        &filter,
        "--format",
        "{{.Status}}",
    ]);

    match program::run(&mut command, ENGINE_TIMEOUT) {
        Ok(output) if output.status.success() => {
            Some(Activity::parse(&String::from_utf8_lossy(&output.stdout)))
        }
        Ok(_) | Err(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::commands::run::container::line::{Start, recognise};

    #[test]
    fn only_a_container_that_can_start_again_is_waited_for() {
        for (command, engine) in [
            ("docker run --rm image", None),
            ("docker run --restart=no image -d", None),
            ("docker run -itd image", Some("docker")),
            (
                "nice sudo -E docker -H unix:///x container run --restart always image",
                Some("sudo -n docker -H unix:///x"),
            ),
        ] {
            let words: Vec<String> = command.split(' ').map(str::to_owned).collect();
            let Some(Start::Line(line)) = recognise(&words) else {
                panic!("{command}")
            };
            assert_eq!(may_restart(&line), engine.is_some(), "{command}");
            if let Some(engine) = engine {
                assert_eq!(engine_command(&line).join(" "), engine, "{command}");
            }
        }
    }

    #[test]
    fn a_container_between_two_runs_is_active() {
        let statuses = [
            "Restarting (1) 20 seconds ago\n",
            "Exited (0) 1 second ago\nUp 2 hours\n",
            "Exited (137) now\n",
            "\n",
        ];
        assert_eq!(
            statuses.map(Activity::parse),
            [
                Activity::Active,
                Activity::Active,
                Activity::Stopped,
                Activity::Removed
            ]
        );
    }
}
