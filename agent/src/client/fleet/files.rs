//! Reads standard input, saved reports, snapshots, and folders of them.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use devagent_catalog::Root;
use walkdir::{DirEntry, WalkDir};

use crate::base::failure::{Result, cannot};
use crate::client::fleet::gathered::{Answer, Gathered, Label};
use crate::client::fleet::lines;
use crate::client::fleet::unpack::{self, Content};

const MAX_DEPTH: usize = 32;
/// These extensions are no part of the name of the node whose answer a file holds.
const EXTENSIONS: [&str; 10] = [
    "gz", "tgz", "tar", "json", "jsonl", "ndjson", "txt", "out", "err", "log",
];
/// A folder that has one of these is an unpacked snapshot.
const SNAPSHOT_FOLDERS: [&str; 3] = ["sys/bus", "sys/class", "sys/devices"];
/// The host name in every anonymised snapshot.
const ANONYMOUS_HOST: &str = "node";

#[derive(PartialEq, Eq, Hash)]
struct FolderId {
    device: u64,
    inode: u64,
}

enum Visit {
    /// The entry is a folder whose own entries are still to be read.
    Enter,
    Done,
}

pub fn read_stdin(gathered: &mut Gathered) -> Result<()> {
    let result = match unpack::open(io::stdin().lock()) {
        Ok(Content::Text(text)) => {
            lines::read(gathered, text, "stdin", &Label::Node("stdin".to_owned()))
        }
        Ok(Content::Archive) => Err(io::Error::other(
            "it is an archive; name a snapshot as a file",
        )),
        Err(error) => Err(error),
    };
    result.map_err(cannot("read", Path::new("standard input")))
}

/// A file that cannot be read counts as an unreadable node, but a path that does not exist is an
/// error.
pub fn read(gathered: &mut Gathered, path: &Path) -> Result<()> {
    let metadata = path.metadata().map_err(cannot("read", path))?;
    if metadata.is_dir() {
        read_folder(gathered, path);
    } else if let Err(error) = read_file(gathered, path) {
        record_unreadable(gathered, path, &error);
    }
    Ok(())
}

fn read_folder(gathered: &mut Gathered, folder: &Path) {
    let mut visited = HashSet::new();
    // A file that is still being written has a name that starts with a dot.
    let mut entries = WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry));

    while let Some(entry) = entries.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                record_walk_error(gathered, folder, error);
                continue;
            }
        };

        match visit(gathered, &entry, &mut visited) {
            Ok(Visit::Enter) => continue,
            Ok(Visit::Done) => {}
            Err(error) => record_unreadable(gathered, entry.path(), &error),
        }
        if entry.file_type().is_dir() {
            entries.skip_current_dir();
        }
    }
}

fn is_hidden(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".")
}

/// `visited` has the folders so far, since links can lead to one folder in very many ways.
fn visit(
    gathered: &mut Gathered,
    entry: &DirEntry,
    visited: &mut HashSet<FolderId>,
) -> io::Result<Visit> {
    let path = entry.path();
    let metadata = path.metadata()?;
    if metadata.is_file() {
        read_file(gathered, path)?;
        return Ok(Visit::Done);
    }
    if !metadata.is_dir() {
        return Err(io::Error::other("it is neither a file nor a folder"));
    }

    let is_new = visited.insert(FolderId {
        device: metadata.dev(),
        inode: metadata.ino(),
    });
    if !is_new {
        return Ok(Visit::Done);
    }
    if SNAPSHOT_FOLDERS
        .iter()
        .any(|folder| path.join(folder).is_dir())
    {
        read_snapshot(gathered, path)?;
        return Ok(Visit::Done);
    }

    if entry.depth() >= MAX_DEPTH {
        return Err(io::Error::other(format!("it is {MAX_DEPTH} folders deep")));
    }
    if path.read_dir()?.next().is_none() {
        return Err(io::Error::other("it is empty"));
    }
    Ok(Visit::Enter)
}

fn read_file(gathered: &mut Gathered, path: &Path) -> io::Result<()> {
    let mut text = match unpack::open(File::open(path)?)? {
        Content::Text(text) => text,
        Content::Archive => return read_snapshot(gathered, path),
    };
    let label = label_of(path);
    if text.fill_buf()?.is_empty() {
        gathered.skip(path.display(), "it is empty");
        gathered.expect_report(label, "its file is empty");
        return Ok(());
    }

    let answers_before = gathered.answers.len();
    let mentions_before = gathered.mentions.len();
    lines::read(gathered, text, &path.to_string_lossy(), &label)?;

    // A file that labels no node holds one node's answer, and its path is that node's label.
    let has_named_nodes = gathered.mentions.len() > mentions_before;
    match &mut gathered.answers[answers_before..] {
        [] if !has_named_nodes => gathered.expect_report(label, "its file holds no report"),
        [only] if only.label.is_none() => only.label = Some(label),
        _ => {}
    }
    Ok(())
}

fn read_snapshot(gathered: &mut Gathered, path: &Path) -> io::Result<()> {
    let root = Root::open(path).map_err(io::Error::other)?;
    let inventory = devagent_catalog::scan(&root, None);
    let mut report = gathered
        .parser
        .report_of(&inventory)
        .map_err(io::Error::other)?;
    if report.node.as_deref() == Some(ANONYMOUS_HOST) {
        report.node = None;
    }

    gathered.answers.push(Answer {
        report,
        label: Some(label_of(path)),
        source: path.display().to_string(),
        is_summary: false,
    });
    Ok(())
}

fn record_walk_error(gathered: &mut Gathered, folder: &Path, error: walkdir::Error) {
    let path = error.path().unwrap_or(folder).to_owned();
    let cause = error
        .into_io_error()
        .unwrap_or_else(|| io::Error::other("it is a loop of links"));
    record_unreadable(gathered, &path, &cause);
}

fn record_unreadable(gathered: &mut Gathered, path: &Path, error: &io::Error) {
    gathered.skip(path.display(), error);
    gathered.fail(label_of(path), &error.to_string());
}

/// The path without a trailing slash and without the known extensions.
fn label_of(path: &Path) -> Label {
    let mut path = path.components().as_path().to_owned();
    while let Some(extension) = path.extension()
        && EXTENSIONS
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
    {
        path.set_extension("");
    }
    Label::Node(path.to_string_lossy().into_owned())
}
