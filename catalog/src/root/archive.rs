//! A tree as a `.tar.gz`. An archive is only ever loaded into memory, so no entry can write
//! anywhere.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::root::shape::Access;
use crate::root::tree::{Item, Tree};

pub(super) const MANIFEST: &str = "/snapshot.json";
const VERSION: u32 = 1;
/// The most that an archive may unpack to.
const SIZE_LIMIT: u64 = 256 << 20;
const PATH_LIMIT: usize = 1024;
/// Nodes are stored as empty files. This mode marks one that only its group may open.
const GROUP_MODE: u32 = 0o660;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("it is not a whole .tar.gz archive ({0})")]
    Damaged(#[from] io::Error),
    #[error("it unpacks to more than {} MiB", SIZE_LIMIT >> 20)]
    TooLarge,
    #[error("its entry {0:?} is not a plain path inside the archive")]
    BadPath(String),
    #[error("it has no valid snapshot.json, so `devagent snapshot` did not make it")]
    NoManifest,
    #[error("it has format version {0}, and this devagent reads up to {VERSION}")]
    Newer(u32),
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// The errno of each file that could not be read.
    #[serde(default)]
    unreadable: BTreeMap<String, i32>,
}

impl Manifest {
    fn describe(tree: &Tree) -> Self {
        let mut unreadable = BTreeMap::new();
        for (path, item) in &tree.items {
            if let Item::Unreadable(errno) = item {
                unreadable.insert(path.clone(), *errno);
            }
        }
        Self {
            version: VERSION,
            unreadable,
        }
    }

    /// Parses the manifest that an unpacked archive has among its files.
    fn read(tree: &Tree) -> Result<Self, SnapshotError> {
        let Some(Item::File(bytes)) = tree.items.get(MANIFEST) else {
            return Err(SnapshotError::NoManifest);
        };
        let manifest: Self =
            serde_json::from_slice(bytes).map_err(|_| SnapshotError::NoManifest)?;
        if manifest.version > VERSION {
            return Err(SnapshotError::Newer(manifest.version));
        }
        Ok(manifest)
    }
}

/// The archive of a tree. Unpacked with `tar`, it also serves as a root.
pub fn pack(tree: &Tree) -> io::Result<Vec<u8>> {
    let manifest = serde_json::to_vec_pretty(&Manifest::describe(tree))?;

    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    append(&mut archive, MANIFEST, &Item::File(manifest))?;
    for (path, item) in &tree.items {
        if path != MANIFEST {
            append(&mut archive, path, item)?;
        }
    }
    archive.into_inner()?.finish()
}

fn append(archive: &mut tar::Builder<impl Write>, host_path: &str, item: &Item) -> io::Result<()> {
    let name = &host_path[1..];
    let mut header = header_for(item);
    match item {
        Item::Link(target) => archive.append_link(&mut header, name, target),
        Item::File(bytes) => archive.append_data(&mut header, name, bytes.as_slice()),
        Item::Directory | Item::Node(_) | Item::Unreadable(_) => {
            archive.append_data(&mut header, name, io::empty())
        }
    }
}

fn header_for(item: &Item) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);

    match item {
        Item::Directory => {
            header.set_entry_type(EntryType::Directory);
            header.set_mode(0o755);
        }
        Item::File(bytes) => header.set_size(bytes.len() as u64),
        Item::Link(_) => {
            header.set_entry_type(EntryType::Symlink);
            header.set_mode(0o777);
        }
        Item::Node(Access { group: Some(group) }) => {
            header.set_mode(GROUP_MODE);
            header.set_gid(u64::from(*group));
        }
        Item::Node(_) | Item::Unreadable(_) => {}
    }
    header
}

/// Loads a snapshot into memory.
// If this were inlined, its 60 kB of stack would be a cost of opening any root.
#[inline(never)]
pub(crate) fn load(path: &Path) -> Result<Tree, SnapshotError> {
    let mut stream = open_tar(path)?.take(SIZE_LIMIT);
    let unpacked = unpack(&mut stream);
    // A stream that was cut off at the limit looks damaged, so the limit is checked first.
    if stream.limit() == 0 {
        return Err(SnapshotError::TooLarge);
    }
    let mut tree = unpacked?;

    let manifest = Manifest::read(&tree)?;
    for (path, errno) in manifest.unreadable {
        if let Some(item) = tree.items.get_mut(&path) {
            *item = Item::Unreadable(errno);
        }
    }
    Ok(tree)
}

/// Opens a `.tar.gz` or a plain `.tar`, since some browsers and mail programs unpack the outer
/// layer of a download.
fn open_tar(path: &Path) -> io::Result<Box<dyn Read>> {
    let decoder = GzDecoder::new(File::open(path)?);
    if decoder.header().is_some() {
        Ok(Box::new(decoder))
    } else {
        Ok(Box::new(File::open(path)?))
    }
}

fn unpack(stream: impl Read) -> Result<Tree, SnapshotError> {
    let mut archive = tar::Archive::new(stream);
    let mut tree = Tree::default();
    let mut size: u64 = 0;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path = host_path(&name)?;

        // Each directory above an entry is stored under its whole path, so deep names count as size
        // too.
        let size_of_parents = name.len() * name.split('/').count() / 2;
        size = size
            .saturating_add(entry.size())
            .saturating_add(size_of_parents as u64);
        if size > SIZE_LIMIT {
            return Err(SnapshotError::TooLarge);
        }

        tree.insert(&path, read_item(&mut entry)?);
    }

    // Reading to the end also checks gzip's checksum.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(tree)
}

/// Turns the name of an entry, such as `./sys/class/`, into its host path, `/sys/class`.
fn host_path(name: &str) -> Result<String, SnapshotError> {
    if name.starts_with('/') || name.len() > PATH_LIMIT || name.split('/').any(|part| part == "..")
    {
        return Err(SnapshotError::BadPath(
            name.chars().take(PATH_LIMIT).collect(),
        ));
    }

    let mut path = String::new();
    for part in name.split('/') {
        if !part.is_empty() && part != "." {
            path.push('/');
            path.push_str(part);
        }
    }
    Ok(path)
}

fn read_item(entry: &mut tar::Entry<'_, impl Read>) -> io::Result<Item> {
    let item = match entry.header().entry_type() {
        EntryType::Directory => Item::Directory,
        EntryType::Symlink => {
            let target = entry.link_name_bytes().unwrap_or_default();
            Item::Link(String::from_utf8_lossy(&target).into_owned())
        }
        EntryType::Regular if entry.size() == 0 && entry.header().mode()? == GROUP_MODE => {
            let group = u32::try_from(entry.header().gid()?).ok();
            Item::Node(Access { group })
        }
        EntryType::Regular => {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            Item::File(bytes)
        }
        _ => Item::Node(Access::default()),
    };
    Ok(item)
}
