//! The log's records. One is a line such as `3,620,55639513,-;text`, and the lines after it that
//! begin with a space.

use std::time::Duration;

use crate::model::pci::PciAddress;

/// The most of a line that is kept. The kernel gives no longer record.
const LINE_LIMIT: usize = 8192;
/// A priority is the facility times 8, plus the level. Only the kernel can use facility 0.
const KERNEL_PRIORITIES: u64 = 8;

/// A record that the kernel itself has written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogRecord {
    pub sequence: u64,
    /// The time since the boot.
    pub uptime: Duration,
    /// A newline, a backslash and any unprintable byte stay as the kernel gives them: `\x0a`.
    pub(crate) text: String,
    /// The record came from a driver's call for one device, which no text can imitate.
    pub(crate) has_device: bool,
    /// That device, if it is a PCI function.
    pub(crate) pci: Option<PciAddress>,
}

/// Finds the records in bytes that arrive in pieces of any size.
#[derive(Debug, Default)]
pub struct LogSplitter {
    /// The line whose end has yet to come.
    line: Vec<u8>,
    /// The last record, to which more lines may belong.
    record: Option<LogRecord>,
}

impl LogSplitter {
    /// Returns the records that are known to be whole by now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<LogRecord> {
        let mut records = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = LINE_LIMIT - self.line.len();
            self.line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                records.extend(self.end_line());
            }
        }
        records
    }

    /// Returns the last record. Call this when there are no more bytes for now.
    pub fn flush(&mut self) -> Option<LogRecord> {
        self.record.take()
    }

    fn end_line(&mut self) -> Option<LogRecord> {
        let line = String::from_utf8_lossy(&self.line);
        let line = line.trim_end();

        let mut finished = None;
        if !line.starts_with(' ') {
            finished = std::mem::replace(&mut self.record, parse(line));
        } else if let Some(device) = line.strip_prefix(" DEVICE=")
            && let Some(record) = &mut self.record
        {
            record.has_device = true;
            record.pci = device.strip_prefix("+pci:").and_then(full_address);
        }

        self.line.clear();
        finished
    }
}

/// `None` for a line that is no record, and for one that a program has written.
fn parse(line: &str) -> Option<LogRecord> {
    let (header, text) = line.split_once(';')?;
    let mut fields = header.split(',');
    let priority = decimal(fields.next()?)?;
    let sequence = decimal(fields.next()?)?;
    let microseconds = decimal(fields.next()?)?;

    // `+` marks the rest of an earlier line, which could begin with any text. `c` cannot be left
    // out as well, because NVIDIA's driver prints each of its lines as a continuation.
    let is_tail = fields.next() == Some("+");
    if priority >= KERNEL_PRIORITIES || is_tail {
        return None;
    }

    Some(LogRecord {
        sequence,
        uptime: Duration::from_micros(microseconds),
        text: text.to_owned(),
        has_device: false,
        pci: None,
    })
}

/// A number that is only digits.
pub(crate) fn decimal(text: &str) -> Option<u64> {
    if text.starts_with('+') {
        return None;
    }
    text.parse().ok()
}

/// An address as the kernel prints it: `0000:3b:00.0`. The shorter spellings are refused, since
/// they would fit into a process's name along with more of a pattern.
pub(crate) fn full_address(text: &str) -> Option<PciAddress> {
    if text.len() < "0000:00:00.0".len() {
        return None;
    }
    text.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(bytes: &[u8], piece_size: usize) -> Vec<LogRecord> {
        let mut splitter = LogSplitter::default();
        let mut records = Vec::new();
        for piece in bytes.chunks(piece_size) {
            records.extend(splitter.push(piece));
        }
        records.extend(splitter.flush());
        records
    }

    fn texts(bytes: &[u8]) -> Vec<String> {
        let records = split(bytes, bytes.len());
        records.into_iter().map(|record| record.text).collect()
    }

    #[test]
    fn a_record_has_its_device_however_the_bytes_are_cut() {
        let bytes = b"3,7,1500000,-,caller=T9;a; b\n SUBSYSTEM=pci\n DEVICE=+pci:0000:3b:00.0\n\
                      4,8,1500001,c;c\n";
        for piece_size in 1..bytes.len() {
            let [first, second] = &split(bytes, piece_size)[..] else {
                panic!("not two records in pieces of {piece_size}");
            };
            assert_eq!(
                (first.sequence, first.uptime.as_millis(), &*first.text),
                (7, 1500, "a; b")
            );
            assert_eq!(first.pci, full_address("0000:3b:00.0"));
            assert!(first.has_device && !second.has_device);
        }
    }

    #[test]
    fn only_the_kernels_own_whole_lines_count() {
        let bytes =
            b"11,1,0,-;user\n8,2,0,-;user\n3,3,0,+;tail\nno header\n\n3,x,0,-;odd\n7,4,0,-;own\n\
              3,5,0,-;half";
        assert_eq!(texts(bytes), ["own"]);
    }

    #[test]
    fn a_device_belongs_to_no_record_but_its_own() {
        let bytes = b"3,1,0,-;a\\x0a DEVICE=+pci:0000:3b:00.0\n11,2,0,-;b\n DEVICE=c1:1\n";
        assert!(!split(bytes, 64)[0].has_device);
    }

    #[test]
    fn a_long_line_is_cut_and_stray_bytes_stop_nothing() {
        let mut bytes = b"3,1,0,-;a\xff\x00b\n3,2,0,-;".to_vec();
        bytes.extend([b'x'; 100_000]);
        bytes.extend(b"\n3,3,0,-;last\n");

        let texts = texts(&bytes);
        assert_eq!([&texts[0], &texts[2]], ["a\u{fffd}\0b", "last"]);
        assert!(texts[1].len() < LINE_LIMIT);
    }
}
