//! A tree as a `.tar.gz`. An archive is only ever loaded into memory, so no entry can write anywhere.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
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

/// The archive of a tree. Unpacked with `tar`, it also serves as a root.
pub fn pack(tree: &Tree) -> io::Result<Vec<u8>> {
    let errno = |(path, item): (&String, &Item)| {
        if let Item::Unreadable(errno) = item { Some((path.clone(), *errno)) } else { None }
    };
    let manifest = Manifest { version: VERSION, unreadable: tree.items.iter().filter_map(errno).collect() };
    let manifest = Item::File(serde_json::to_vec_pretty(&manifest)?);
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let items = tree.items.iter().map(|(path, item)| (path.as_str(), item)).filter(|(path, _)| *path != MANIFEST);
    for (path, item) in [(MANIFEST, &manifest)].into_iter().chain(items) {
        let (kind, mode, bytes) = match item {
            Item::Directory => (EntryType::Directory, 0o755, &[][..]),
            Item::File(bytes) => (EntryType::Regular, 0o644, &bytes[..]),
            Item::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
            Item::Node(Access { group: Some(_) }) => (EntryType::Regular, GROUP_MODE, &[][..]),
            Item::Node(_) | Item::Unreadable(_) => (EntryType::Regular, 0o644, &[][..]),
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(if let Item::Node(Access { group: Some(group) }) = item { (*group).into() } else { 0 });
        header.set_size(bytes.len() as u64);
        match item {
            Item::Link(target) => archive.append_link(&mut header, &path[1..], target)?,
            _ => archive.append_data(&mut header, &path[1..], bytes)?,
        }
    }
    archive.into_inner()?.finish()
}

/// Inlined, its 60 kB of stack would be a cost of opening any root.
#[inline(never)]
pub(crate) fn load(path: &Path) -> Result<Tree, SnapshotError> {
    // Some browsers and mail programs unpack the outer layer of a download.
    let file = File::open(path)?;
    let unpacked = GzDecoder::new(file);
    let bytes: Box<dyn Read> =
        if unpacked.header().is_some() { Box::new(unpacked) } else { Box::new(File::open(path)?) };
    let mut archive = tar::Archive::new(bytes.take(SIZE_LIMIT));
    let tree = read_entries(&mut archive);
    // Reading to the end also checks gzip's checksum.
    let mut rest = archive.into_inner();
    let tree = tree.and_then(|tree| Ok(io::copy(&mut rest, &mut io::sink()).map(|_| tree)?));
    let mut tree = if rest.limit() == 0 { Err(SnapshotError::TooLarge) } else { tree }?;
    let manifest: Manifest = match tree.items.get(MANIFEST) {
        Some(Item::File(bytes)) => serde_json::from_slice(bytes).map_err(|_| SnapshotError::NoManifest)?,
        _ => return Err(SnapshotError::NoManifest),
    };
    if manifest.version > VERSION {
        return Err(SnapshotError::Newer(manifest.version));
    }
    for (path, errno) in manifest.unreadable {
        tree.items.entry(path).and_modify(|item| *item = Item::Unreadable(errno));
    }
    Ok(tree)
}

fn read_entries(archive: &mut tar::Archive<impl Read>) -> Result<Tree, SnapshotError> {
    let mut tree = Tree::default();
    let mut size: u64 = 0;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if name.starts_with('/') || name.len() > PATH_LIMIT || name.split('/').any(|part| part == "..") {
            return Err(SnapshotError::BadPath(name.chars().take(PATH_LIMIT).collect()));
        }
        // Each directory above an entry is stored under its whole path, so deep names count as size too.
        size = size.saturating_add(entry.size()).saturating_add((name.len() * name.split('/').count() / 2) as u64);
        if size > SIZE_LIMIT {
            return Err(SnapshotError::TooLarge);
        }
        let item = match entry.header().entry_type() {
            EntryType::Directory => Item::Directory,
            EntryType::Symlink => {
                Item::Link(String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into())
            }
            EntryType::Regular if entry.size() == 0 && entry.header().mode()? == GROUP_MODE => {
                Item::Node(Access { group: entry.header().gid()?.try_into().ok() })
            }
            EntryType::Regular => {
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                Item::File(bytes)
            }
            _ => Item::Node(Access::default()),
        };
        let path: String =
            name.split('/').filter(|part| !matches!(*part, "" | ".")).flat_map(|part| ["/", part]).collect();
        tree.insert(&path, item);
    }
    Ok(tree)
}
