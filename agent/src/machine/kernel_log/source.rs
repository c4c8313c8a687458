//! The file behind `dev/kmsg`: the kernel's own device, or a plain file or a FIFO in its place.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

const KMSG: rustix::fs::Dev = libc::makedev(1, 11);
/// How much of a plain file is compared to tell whether it has been rewritten.
const TAIL_LENGTH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Kernel,
    Plain,
    Fifo,
}

pub(super) struct Source {
    pub kind: Kind,
    file: File,
    /// How much of a plain file has been read, and the last of that.
    offset: u64,
    tail: Vec<u8>,
}

impl Source {
    /// `None` for a recording that has no log of its own. A link or a device file there could lead
    /// to the host's.
    pub fn open(path: &Path, is_live: bool) -> io::Result<Option<Self>> {
        let kind = match fs::symlink_metadata(path) {
            Ok(metadata) => kind_of(&metadata),
            Err(error) if !is_live && is_absent(&error) => return Ok(None),
            Err(error) => return Err(error),
        };
        let kind = match kind {
            None if !is_live && path.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            None | Some(Kind::Kernel) if !is_live => return Ok(None),
            None => return Err(io::Error::other("it is not the kernel's log")),
            Some(kind) => kind,
        };

        // A FIFO with no writer would always be ready. Nothing is written to it.
        let file = File::options()
            .read(true)
            .write(kind == Kind::Fifo)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
            .open(path)?;
        if kind_of(&file.metadata()?) != Some(kind) {
            return Err(io::Error::other("it was replaced while it was opened"));
        }

        Ok(Some(Self {
            kind,
            file,
            offset: 0,
            tail: Vec::new(),
        }))
    }

    /// Returns 0 if there is nothing more for now, and `BrokenPipe` once if the kernel has
    /// overwritten records that were not read.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.file.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            result => result?,
        };

        if self.kind == Kind::Plain {
            self.offset += count as u64;
            self.tail.extend_from_slice(&buffer[..count]);
            let excess = self.tail.len().saturating_sub(TAIL_LENGTH);
            self.tail.drain(..excess);
        }
        Ok(count)
    }

    /// What can be polled for more. A plain file is always ready.
    pub fn pollable(&self) -> Option<BorrowedFd<'_>> {
        (self.kind != Kind::Plain).then(|| self.file.as_fd())
    }

    /// Whether `path` is still this file, and what has been read is still in it.
    pub fn is_current(&self, path: &Path) -> io::Result<bool> {
        if self.kind == Kind::Kernel {
            return Ok(true);
        }
        let found = match fs::symlink_metadata(path) {
            Err(error) if is_absent(&error) => return Ok(false),
            result => result?,
        };
        let own = self.file.metadata()?;
        let is_same_file = (found.dev(), found.ino()) == (own.dev(), own.ino());
        Ok(is_same_file && self.has_tail_of(self)?)
    }

    /// Goes on where `earlier` stopped, if this file is a longer copy of it. Returns whether it is.
    pub fn resume(&mut self, earlier: &Self) -> io::Result<bool> {
        let is_longer = self.file.metadata()?.len() > earlier.offset;
        if earlier.kind != Kind::Plain || !is_longer || !self.has_tail_of(earlier)? {
            return Ok(false);
        }
        self.offset = self.file.seek(io::SeekFrom::Start(earlier.offset))?;
        self.tail.clone_from(&earlier.tail);
        Ok(true)
    }

    fn has_tail_of(&self, other: &Self) -> io::Result<bool> {
        let mut found = vec![0; other.tail.len()];
        let start = other.offset - other.tail.len() as u64;
        match self.file.read_exact_at(&mut found, start) {
            Ok(()) => Ok(found == other.tail),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            Err(error) => Err(error),
        }
    }
}

fn kind_of(metadata: &Metadata) -> Option<Kind> {
    let file_type = metadata.file_type();
    if file_type.is_file() {
        Some(Kind::Plain)
    } else if file_type.is_fifo() {
        Some(Kind::Fifo)
    } else if file_type.is_char_device() && metadata.rdev() == KMSG {
        Some(Kind::Kernel)
    } else {
        None
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
