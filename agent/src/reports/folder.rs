//! An open folder. Nothing below it is reached through a link, whatever is renamed meanwhile.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fchmod, fstat, mkdirat, openat, readlinkat,
    renameat, statat, unlinkat,
};
use rustix::io::Errno;

use crate::base::process;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const MAX_LINKS: u32 = 16;
/// No report comes near this size.
const MAX_FILE_BYTES: u64 = 8 << 20;

pub struct Folder {
    descriptor: OwnedFd,
    /// For messages.
    pub path: PathBuf,
}

pub struct Entry {
    pub name: String,
    pub kind: FileType,
}

impl Folder {
    /// Opens a folder for a reader, who may name it by any link.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            descriptor: openat(CWD, path, FOLDER, Mode::empty())?,
            path: path.to_owned(),
        })
    }

    /// Follows only the links that root or this process's user has made.
    pub fn open_by_trusted_links(path: &Path) -> io::Result<Self> {
        let path = &std::path::absolute(path)?;
        let mut folder = Self::open(Path::new("/"))?.follow(path, MAX_LINKS)?;
        path.clone_into(&mut folder.path);
        Ok(folder)
    }

    fn follow(mut self, path: &Path, links_left: u32) -> io::Result<Self> {
        for component in path.components() {
            if component == Component::RootDir {
                self = Self::open(Path::new("/"))?;
                continue;
            }
            self = match self.child(component) {
                Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
                    let target = self.trusted_target(component.as_ref())?;
                    self.follow(&target, links_left.checked_sub(1).ok_or(Errno::LOOP)?)?
                }
                result => result?,
            };
        }
        Ok(self)
    }

    fn trusted_target(&self, name: &Path) -> io::Result<PathBuf> {
        let link = openat(
            &self.descriptor,
            name,
            OFlags::PATH | NO_LINK,
            Mode::empty(),
        )?;
        let status = fstat(&link)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
            return Err(Errno::NOTDIR.into());
        }
        if status.st_uid != 0 && status.st_uid != process::own_uid() {
            return Err(io::Error::other(format!(
                "{} is a link that uid {} has made",
                self.path.join(name).display(),
                status.st_uid
            )));
        }

        let target = readlinkat(&link, "", Vec::new())?;
        Ok(std::ffi::OsStr::from_bytes(target.as_bytes()).into())
    }

    pub fn child(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let name = name.as_ref();
        Ok(Self {
            descriptor: openat(&self.descriptor, name, FOLDER | NO_LINK, Mode::empty())?,
            path: self.path.join(name),
        })
    }

    /// Makes the folder if it is not there.
    pub fn make_child(&self, name: &str, mode: u32) -> io::Result<Self> {
        match self.child(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => return result,
        }

        match mkdirat(&self.descriptor, name, Mode::from(mode)) {
            // Another node may have been quicker.
            Ok(()) | Err(Errno::EXIST) => self.child(name),
            Err(error) => Err(error.into()),
        }
    }

    pub fn status(&self) -> io::Result<Stat> {
        Ok(fstat(&self.descriptor)?)
    }

    pub fn status_of(&self, name: &str) -> io::Result<Stat> {
        Ok(statat(&self.descriptor, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// A descriptor that can be listed, locked and given an ACL.
    pub fn reopen(&self) -> io::Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(openat(&self.descriptor, ".", flags, Mode::empty())?.into())
    }

    /// Leaves out the names that start with a dot, such as those of unfinished files.
    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in Dir::new(self.reopen()?)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy();
            if name.starts_with('.') {
                continue;
            }

            let mut kind = entry.file_type();
            // Some file systems do not tell the kind in a listing.
            if kind == FileType::Unknown
                && let Ok(status) = self.status_of(&name)
            {
                kind = FileType::from_raw_mode(status.st_mode);
            }
            entries.push(Entry {
                name: name.into_owned(),
                kind,
            });
        }
        Ok(entries)
    }

    /// Replaces the content of `buffer` with that of a file.
    pub fn read(&self, name: &str, buffer: &mut Vec<u8>) -> io::Result<()> {
        let flags = OFlags::NONBLOCK | NO_LINK;
        let file = File::from(openat(&self.descriptor, name, flags, Mode::empty())?);
        buffer.clear();
        if file.take(MAX_FILE_BYTES).read_to_end(buffer)? as u64 == MAX_FILE_BYTES {
            let mib = MAX_FILE_BYTES >> 20;
            return Err(io::Error::other(format!("it is larger than {mib} MiB")));
        }
        Ok(())
    }

    /// Makes a file that everyone who can reach it may read. It is an error if the name is taken.
    pub fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_LINK;
        let mode = Mode::from(0o644);
        let file = openat(&self.descriptor, name, flags, mode)?;
        // A default ACL on the folder can have given it another mode.
        fchmod(&file, mode)?;
        Ok(file.into())
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(renameat(&self.descriptor, from, &self.descriptor, to)?)
    }

    /// Removes a file, if there is one.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        match unlinkat(&self.descriptor, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes a folder, if there is one and it is empty.
    pub fn remove_if_empty(&self, name: &str) -> io::Result<()> {
        match unlinkat(&self.descriptor, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT | Errno::NOTEMPTY | Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }
}
