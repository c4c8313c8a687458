//! A root on disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::root::barrier::Barrier;
use crate::root::shape::{Access, Shape};

#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    directory: OwnedFd,
    /// Whether the kernel keeps absolute links inside the folder. That needs `openat2` (Linux 5.6); without it such a
    /// link leads to this process's own files. Sysfs has none.
    confined: bool,
    /// How many opens have failed for want of descriptors or memory.
    pub lacks: AtomicU64,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let directory = fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let confined = path != Path::new("/")
            && fs::openat2(&directory, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)
                .is_ok();
        Ok(Self { path, directory, confined, lacks: AtomicU64::new(0) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_real_sysfs(&self) -> bool {
        const SYSFS_MAGIC: fs::FsWord = 0x6265_6572;
        self.at("sys", OFlags::PATH).and_then(fs::fstatfs).is_ok_and(|stat| stat.f_type == SYSFS_MAGIC)
    }

    fn at(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let result = self.open_at(path, flags);
        if matches!(result, Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) {
            self.lacks.fetch_add(1, Ordering::Relaxed);
        }
        result
    }

    fn open_at(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let path = path.trim_start_matches('/');
        let flags = flags | OFlags::CLOEXEC;
        if self.confined {
            // The kernel gives up on `..` while anything on the machine is being renamed or mounted.
            let mut tries =
                (0..8).map(|_| fs::openat2(&self.directory, path, flags, Mode::empty(), ResolveFlags::IN_ROOT));
            if let Some(result) = tries.find(|result| !matches!(result, Err(Errno::AGAIN))) {
                return result;
            }
        }
        fs::openat(&self.directory, path, flags, Mode::empty())
    }

    pub fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let file = File::from(self.at(path, OFlags::NOCTTY)?);
        let mut bytes = Vec::with_capacity(256);
        // Sysfs gives an attribute in one piece, so a short read is all of it.
        let is_whole = path.starts_with("/sys/")
            && retry_on_intr(|| rustix::io::read(&file, spare_capacity(&mut bytes)))? < bytes.capacity();
        if !is_whole {
            file.take((limit + 1 - bytes.len()) as u64).read_to_end(&mut bytes)?;
        }
        if bytes.len() > limit { Err(Errno::FBIG.into()) } else { Ok(bytes) }
    }

    pub fn head(&self, path: &str, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        File::from(self.at(path, OFlags::NOCTTY)?).take(count as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn is_denied(&self, path: &str) -> bool {
        matches!(Barrier::under(&self.path, path), Some(Barrier::Cgroup | Barrier::Permission))
    }

    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = self.at(path, OFlags::DIRECTORY).and_then(fs::Dir::new).into_iter().flatten();
        let names =
            entries.map_while(Result::ok).filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
        names.filter(|name| name != "." && name != "..").collect()
    }

    pub fn open_error(&self, path: &str) -> Option<io::Error> {
        self.at(path, OFlags::DIRECTORY)
            .err()
            .filter(|error| ![Errno::NOENT, Errno::NOTDIR].contains(error))
            .map(Into::into)
    }

    pub fn shape(&self, path: &str) -> Option<Shape> {
        let entry = self.at(path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
        if let Ok(target) = fs::readlinkat(&entry, "", Vec::new()) {
            return target.into_string().ok().map(Shape::Link);
        }
        let stat = fs::fstat(&entry).ok()?;
        Some(if fs::FileType::from_raw_mode(stat.st_mode).is_dir() {
            Shape::Directory
        } else {
            Shape::Other(access(&stat))
        })
    }

    pub fn access(&self, path: &str) -> Option<Access> {
        self.at(path, OFlags::PATH).and_then(fs::fstat).ok().as_ref().map(access)
    }

    /// `O_PATH` never enters a driver, and a device cgroup does not refuse it.
    pub fn exists(&self, path: &str) -> bool {
        self.at(path, OFlags::PATH).is_ok()
    }

    pub fn inode(&self, path: &str) -> Option<u64> {
        self.at(path, OFlags::PATH).and_then(fs::fstat).ok().map(|stat| stat.st_ino)
    }
}

fn access(stat: &fs::Stat) -> Access {
    let is_for_group = stat.st_mode & 0o060 == 0o060 && stat.st_mode & 0o006 != 0o006;
    Access { group: Some(stat.st_gid).filter(|&group| is_for_group && group != 0) }
}
