//! A root on disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::root::barrier::Barrier;
use crate::root::shape::{Access, FILE_LIMIT, Shape, Stamp};

const SYSFS_MAGIC: fs::FsWord = 0x6265_6572;
/// How often `openat2` is tried. The kernel gives up on `..` while anything on the machine is being
/// renamed or mounted.
const CONFINED_OPEN_TRIES: usize = 8;

#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    directory: OwnedFd,
    /// Whether the kernel keeps absolute links inside the folder. That needs `openat2` (Linux 5.6);
    /// without it such a link leads to this process's own files. Sysfs has no absolute links.
    is_confined: bool,
    descriptor_shortages: AtomicU64,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let directory = fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let is_confined = path != Path::new("/")
            && open_confined(&directory, ".", OFlags::PATH | OFlags::CLOEXEC).is_ok();

        Ok(Self {
            path,
            directory,
            is_confined,
            descriptor_shortages: AtomicU64::new(0),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many opens have failed for want of descriptors or memory.
    pub fn descriptor_shortages(&self) -> u64 {
        self.descriptor_shortages.load(Ordering::Relaxed)
    }

    pub fn has_real_sysfs(&self) -> bool {
        self.open_at("sys", OFlags::PATH)
            .and_then(fs::fstatfs)
            .is_ok_and(|stat| stat.f_type == SYSFS_MAGIC)
    }

    /// Opens a host path inside the folder.
    fn open_at(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let result = self.open_relative(path.trim_start_matches('/'), flags | OFlags::CLOEXEC);
        if matches!(result, Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) {
            self.descriptor_shortages.fetch_add(1, Ordering::Relaxed);
        }
        result
    }

    fn open_relative(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        if self.is_confined {
            for _ in 0..CONFINED_OPEN_TRIES {
                let result = open_confined(&self.directory, path, flags);
                if !matches!(result, Err(Errno::AGAIN)) {
                    return result;
                }
            }
        }
        fs::openat(&self.directory, path, flags, Mode::empty())
    }

    fn stat(&self, path: &str) -> Result<fs::Stat, Errno> {
        fs::fstat(self.open_at(path, OFlags::PATH)?)
    }

    /// Reads a whole file, and fails if it has more than [`FILE_LIMIT`] bytes.
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let file = File::from(self.open_at(path, OFlags::NOCTTY)?);
        let mut bytes = Vec::with_capacity(256);

        // Sysfs gives an attribute in one piece, so a short read is all of it.
        if path.starts_with("/sys/") {
            let count = retry_on_intr(|| rustix::io::read(&file, spare_capacity(&mut bytes)))?;
            if count < bytes.capacity() {
                return Ok(bytes);
            }
        }

        // One byte beyond the limit shows that the file is too large.
        let remaining = FILE_LIMIT + 1 - bytes.len();
        file.take(remaining as u64).read_to_end(&mut bytes)?;
        if bytes.len() > FILE_LIMIT {
            return Err(Errno::FBIG.into());
        }
        Ok(bytes)
    }

    pub fn head(&self, path: &str, count: usize) -> io::Result<Vec<u8>> {
        let file = File::from(self.open_at(path, OFlags::NOCTTY)?);
        let mut bytes = Vec::with_capacity(count.min(4096));
        file.take(count as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_at(&self, path: &str, offset: usize, count: usize) -> io::Result<Vec<u8>> {
        let file = File::from(self.open_at(path, OFlags::NOCTTY)?);
        let mut bytes = vec![0; count];
        let length = file.read_at(&mut bytes, offset as u64)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn is_denied(&self, path: &str) -> bool {
        matches!(
            Barrier::under(&self.path, path),
            Some(Barrier::Cgroup | Barrier::Permission)
        )
    }

    /// The names in a directory, as far as it can be read.
    pub fn list(&self, path: &str) -> Vec<String> {
        let mut names = Vec::new();
        match self.read_names(path, &mut names) {
            // Many directories are optional, and those of other users' processes are closed.
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
            Err(error) => tracing::debug!("cannot list {path:?}: {error}"),
        }
        names
    }

    fn read_names(&self, path: &str, names: &mut Vec<String>) -> Result<(), Errno> {
        let directory = self.open_at(path, OFlags::DIRECTORY)?;
        for entry in fs::Dir::new(directory)? {
            let entry = entry?;
            if let Ok(name) = entry.file_name().to_str()
                && name != "."
                && name != ".."
            {
                names.push(name.to_owned());
            }
        }
        Ok(())
    }

    /// Why a directory that is there cannot be listed.
    pub fn list_error(&self, path: &str) -> Option<io::Error> {
        match self.open_at(path, OFlags::DIRECTORY) {
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => None,
            Err(error) => Some(error.into()),
        }
    }

    pub fn shape(&self, path: &str) -> Option<Shape> {
        let entry = self.open_at(path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
        if let Ok(target) = fs::readlinkat(&entry, "", Vec::new()) {
            return target.into_string().ok().map(Shape::Link);
        }

        let stat = fs::fstat(&entry).ok()?;
        if fs::FileType::from_raw_mode(stat.st_mode).is_dir() {
            Some(Shape::Directory)
        } else {
            Some(Shape::Other(access_of(&stat)))
        }
    }

    pub fn access(&self, path: &str) -> Option<Access> {
        let stat = self.stat(path).ok()?;
        Some(access_of(&stat))
    }

    pub fn exists(&self, path: &str) -> bool {
        // `O_PATH` never enters a driver, and a device cgroup does not refuse it.
        self.open_at(path, OFlags::PATH).is_ok()
    }

    pub fn stamp(&self, path: &str) -> Option<Stamp> {
        let metadata = File::from(self.open_at(path, OFlags::PATH).ok()?)
            .metadata()
            .ok()?;
        Some(Stamp {
            size: metadata.len(),
            modified: metadata.modified().ok()?,
        })
    }

    pub fn inode(&self, path: &str) -> Option<u64> {
        let stat = self.stat(path).ok()?;
        Some(stat.st_ino)
    }
}

/// Opens a path as if `directory` were `/`.
fn open_confined(directory: &OwnedFd, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat2(directory, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
}

fn access_of(stat: &fs::Stat) -> Access {
    let group_may_open = stat.st_mode & 0o060 == 0o060;
    let others_may_open = stat.st_mode & 0o006 == 0o006;
    if group_may_open && !others_may_open && stat.st_gid != 0 {
        Access {
            group: Some(stat.st_gid),
        }
    } else {
        Access::default()
    }
}
