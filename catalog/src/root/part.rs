//! Reads a few bytes from the middle of a file.

use crate::root::Entry;

impl Entry<'_> {
    /// `None` unless all of the bytes can be read. A snapshot keeps these bytes, and no others.
    pub fn bytes_at<const COUNT: usize>(&self, offset: usize) -> Option<[u8; COUNT]> {
        let result = self.watched(|| self.root.source.read_at(&self.path, offset, COUNT));
        let Ok(bytes) = &result else {
            self.record_read(&result);
            return None;
        };

        tracing::trace!("read {} bytes at {offset} of {:?}", bytes.len(), self.path);
        if let Some(read_log) = &self.root.read_log {
            read_log.record_part(&self.path, offset, bytes);
        }
        bytes.first_chunk().copied()
    }
}
