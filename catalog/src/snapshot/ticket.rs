//! What a vendor's ticket needs of a snapshot.

use std::io;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::root::tree::Tree;

/// Removes what a scan has read of the devices' processes, which has their names and their users.
pub fn remove_processes(tree: &mut Tree) {
    tree.items.retain(|path, _| {
        let rest = path.strip_prefix("/proc/");
        !rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    });
}

/// A `.tar.gz` of these files, each given by its path and its content. `time` is in Unix seconds.
pub fn pack_files(files: &[(String, Vec<u8>)], time: u64) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(time);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content.as_slice())?;
    }
    archive.into_inner()?.finish()
}
