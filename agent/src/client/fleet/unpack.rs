//! Turns an input into UTF-8 text. It unpacks gzip, and decodes according to a byte order mark.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// The most that one gzip file may unpack to.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// How much of an input is read in order to tell its format.
const HEAD_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 1 << 16;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// How xz, zstd, bzip2 and zip files start.
const UNSUPPORTED_MAGICS: [&[u8]; 4] = [b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04"];
const TAR_MAGIC: &[u8] = b"ustar";
const TAR_MAGIC_OFFSET: usize = 257;

pub(super) enum Content<'a> {
    Text(Box<dyn BufRead + 'a>),
    Archive,
}

/// Unlike `io::Take`, this reader fails at its limit, so that the end of an input is never lost
/// silently.
struct Limited<R> {
    input: R,
    left: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let Some(left) = self.left.checked_sub(count as u64) else {
            return Err(io::Error::other("it unpacks to more than 1 GiB"));
        };
        self.left = left;
        Ok(count)
    }
}

pub(super) fn open<'a>(input: impl Read + 'a) -> io::Result<Content<'a>> {
    let mut input: Box<dyn Read + 'a> = Box::new(input);
    let mut head = read_head(&mut input)?;
    if head.starts_with(GZIP_MAGIC) {
        let unpacked = MultiGzDecoder::new(Cursor::new(head).chain(input));
        input = Box::new(Limited {
            input: unpacked,
            left: MAX_UNPACKED_BYTES,
        });
        head = read_head(&mut input)?;
    }

    if head.starts_with(GZIP_MAGIC) {
        return Err(io::Error::other(
            "it is compressed more than once; unpack it first",
        ));
    }
    if UNSUPPORTED_MAGICS
        .iter()
        .any(|magic| head.starts_with(magic))
    {
        return Err(io::Error::other(
            "it is compressed, but not with gzip; unpack it first",
        ));
    }
    if is_tar(&head) {
        return Ok(Content::Archive);
    }

    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(Cursor::new(head).chain(input));
    let text = BufReader::with_capacity(BUFFER_BYTES, text);
    Ok(Content::Text(Box::new(text)))
}

fn read_head(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    input.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}

/// Text could have the magic word at the same offset, but only an archive also has zero bytes.
fn is_tar(head: &[u8]) -> bool {
    let at_offset = head.get(TAR_MAGIC_OFFSET..).unwrap_or_default();
    at_offset.starts_with(TAR_MAGIC) && head.contains(&0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_up_to_three(input: &[u8]) -> io::Result<String> {
        io::read_to_string(Limited { input, left: 3 })
    }

    #[test]
    fn an_input_may_reach_its_limit_but_not_pass_it() {
        assert_eq!(read_up_to_three(b"abc").unwrap(), "abc");
        assert!(read_up_to_three(b"abcd").is_err());
    }
}
