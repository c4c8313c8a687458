//! The agent's socket, and the lock that makes it one agent's.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::mpsc::UnboundedSender;

use crate::base::failure::{Code, Result, cannot};
use crate::base::files;
use crate::daemon::problems::{Problems, Topic};

/// How often the socket is looked for while no command misses it.
const CHECK_SECONDS: u32 = 2;

fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

/// Waits for as long as another agent has the socket.
pub(super) fn lock(socket: &Path) -> Result<File> {
    let name = socket.display();
    if socket
        .symlink_metadata()
        .is_ok_and(|found| !found.file_type().is_socket())
    {
        return Err(Code::Usage.because(format!("{name} exists and is not a socket")));
    }
    if let Err(error) = SocketAddr::from_pathname(socket) {
        return Err(Code::Usage.because(format!("{name} cannot be a socket: {error}")));
    }

    if let Some(folder) = socket.parent()
        && !folder.as_os_str().is_empty()
        && !folder.exists()
    {
        create_public_folder(folder).map_err(cannot("create", folder))?;
    }
    files::lock(&lock_path(socket), || {
        tracing::info!("another agent has {name}; waiting for it to end");
    })
}

fn create_public_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

/// Makes the socket, and makes it again whenever it is deleted.
pub(super) struct SocketKeeper {
    pub path: PathBuf,
    /// The file that [`lock`] has returned.
    pub lock: File,
    /// A command that misses the socket connects to this.
    pub beacon: Option<UnixListener>,
    /// Where each new listener goes.
    pub listeners: UnboundedSender<UnixListener>,
}

impl SocketKeeper {
    pub fn listen(&self) -> Result<()> {
        let listener = bind(&self.path).map_err(cannot("listen at", &self.path))?;
        // This fails only while the agent is stopping.
        let _ = self.listeners.send(listener);
        Ok(())
    }

    pub fn run(mut self, problems: &Problems) {
        loop {
            self.wait_for_next_check();
            // A socket that cannot be looked for may well be there.
            if self.path.try_exists().unwrap_or(true) {
                continue;
            }

            match self.restore() {
                Ok(()) => problems.clear(Topic::Socket),
                Err(failure) => {
                    problems.set(Topic::Socket, "the agent keeps trying", [failure.message]);
                }
            }
        }
    }

    /// Returns early if a command connects to the beacon.
    fn wait_for_next_check(&self) {
        let Some(beacon) = &self.beacon else {
            return std::thread::sleep(Duration::from_secs(CHECK_SECONDS.into()));
        };

        let timeout = Timespec {
            tv_sec: CHECK_SECONDS.into(),
            tv_nsec: 0,
        };
        let ready = poll(&mut [PollFd::new(beacon, PollFlags::IN)], Some(&timeout));
        if ready.is_ok_and(|count| count > 0) {
            // The connection is only a signal, and is closed at once.
            drop(beacon.accept());
        }
    }

    fn restore(&mut self) -> Result<()> {
        if !lock_path(&self.path).exists() {
            self.lock = lock(&self.path)?;
        }
        self.listen()?;
        tracing::warn!(
            "{} was deleted, and has been made again",
            self.path.display()
        );
        Ok(())
    }
}

/// Replaces the last agent's socket in one step, because a command that found none would lease
/// without the agent.
fn bind(socket: &Path) -> io::Result<UnixListener> {
    let draft = socket.with_file_name(format!(".{:x}", std::process::id()));
    // Usually there is no such file, and binding reports any other trouble.
    let _ = fs::remove_file(&draft);

    let listener = UnixListener::bind(&draft)?;
    listener.set_nonblocking(true)?;
    // Any user may connect; each request is judged by the peer's credentials.
    fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
    fs::rename(&draft, socket)?;
    Ok(listener)
}
