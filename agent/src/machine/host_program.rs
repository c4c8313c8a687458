//! Runs a program of the host from a container, whose image lacks it or has another release of it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use devagent_catalog::Root;

use crate::base::failure::{Failure, cannot};
use crate::base::program;

pub const COMMAND: &str = "internal-chroot";

/// A command for the program at this path of the machine. `None` if the root is no folder.
pub fn command(root: &Root, path: &str) -> Option<Command> {
    if root.is_host() {
        return Some(Command::new(path));
    }
    Some(command_in(root.folder()?, path))
}

/// A command that runs a program through [`exec_in`].
pub fn command_in(root: &Path, path: &str) -> Command {
    let mut command = program::own();
    command.arg(COMMAND).arg(root).arg("--").arg(path);
    command
}

/// Becomes a program of the host, whose files are at `root`. It returns only if that fails.
pub fn exec_in(root: &Path, program: &Path, arguments: &[String]) -> Failure {
    if let Err(error) = enter(root) {
        return cannot("enter", root)(error);
    }
    let error = Command::new(program).args(arguments).exec();
    cannot("run", program)(error)
}

fn enter(root: &Path) -> rustix::io::Result<()> {
    rustix::process::chroot(root)?;
    rustix::process::chdir("/")
}
