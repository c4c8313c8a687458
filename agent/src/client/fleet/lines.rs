//! Cuts one input into lines, and into the objects of JSON arrays, and hands those on.

use std::io::{self, BufRead, Read};

use crate::client::fleet::array::{self, Array, Step};
use crate::client::fleet::collector::Collector;
use crate::client::fleet::fan_out::FanOut;
use crate::client::fleet::gathered::{Gathered, Label};
use crate::client::fleet::limits::{MAX_LINE_BYTES, MAX_UNFINISHED_BYTES};
use crate::client::fleet::pieces::Pieces;

struct Reader<'a, R> {
    input: R,
    line_number: usize,
    fan_out: FanOut<'a>,
}

/// `source` names the input in messages. `file` stands for the node of an ansible result that has
/// no header.
pub(super) fn read(
    gathered: &mut Gathered,
    input: impl BufRead,
    source: &str,
    file: &Label,
) -> io::Result<()> {
    let fan_out = FanOut::new(Collector::new(gathered, source, file));
    Reader {
        input,
        line_number: 0,
        fan_out,
    }
    .read_all()
}

impl<R: BufRead> Reader<'_, R> {
    fn read_all(mut self) -> io::Result<()> {
        let mut pieces = Pieces::new(MAX_LINE_BYTES, MAX_UNFINISHED_BYTES);
        let mut chunk = Vec::new();
        while self.read_chunk(&mut chunk)? {
            self.line_number += 1;
            if let Some(start) = array::start(&chunk) {
                self.read_array(start)?;
            } else if chunk.len() > MAX_LINE_BYTES && !chunk.ends_with(b"\n") {
                self.skip_long_line()?;
            } else if let Some(line) = pieces.join(self.line_number, &chunk) {
                self.fan_out.handle_line(line.number, &line.bytes)?;
            }
        }

        for line in pieces.into_unfinished() {
            self.fan_out.handle_line(line.number, &line.bytes)?;
        }
        self.fan_out.finish()
    }

    /// Reads up to the next line break, or to just past the limit for a line. Returns `false` at
    /// the end of the input.
    fn read_chunk(&mut self, chunk: &mut Vec<u8>) -> io::Result<bool> {
        chunk.clear();
        let length = self
            .input
            .by_ref()
            .take(MAX_LINE_BYTES as u64 + 1)
            .read_until(b'\n', chunk)?;

        self.fan_out.collector.budget.count_bytes(length);
        Ok(length > 0)
    }

    fn skip_long_line(&mut self) -> io::Result<()> {
        let number = self.line_number;
        // An input with no line break in it may have no end either.
        let skipped = self
            .input
            .by_ref()
            .take(MAX_UNFINISHED_BYTES as u64)
            .skip_until(b'\n')?;
        if skipped == MAX_UNFINISHED_BYTES {
            return Err(io::Error::other(format!(
                "line {number} is longer than 64 MiB"
            )));
        }

        let collector = &mut self.fan_out.collector;
        collector.budget.count_bytes(skipped);
        collector.budget.count_item(1)?;
        collector.record_loss(number, &[], "it is longer than 1 MiB");
        Ok(())
    }

    /// Reads to the end of an array. `start` is what has been read after its opening bracket.
    fn read_array(&mut self, start: &[u8]) -> io::Result<()> {
        let mut array = Array::default();
        let mut chunk = Vec::new();
        let mut rest = start;
        loop {
            match array.step(&mut rest)? {
                Step::Object(json) => {
                    let json = String::from_utf8_lossy(&json);
                    self.fan_out
                        .collector
                        .add_json(self.line_number, &[], &json)?;
                }
                Step::End => return self.fan_out.handle_line(self.line_number, rest),
                Step::NeedsMore => {
                    if !self.read_chunk(&mut chunk)? {
                        return Err(io::Error::other("its array is cut short"));
                    }
                    if chunk.ends_with(b"\n") {
                        self.line_number += 1;
                    }
                    rest = &chunk;
                }
            }
        }
    }
}
