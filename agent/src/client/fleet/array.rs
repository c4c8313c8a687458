//! Splits a JSON array into its objects, so that a large array is never in memory as a whole.

use std::{io, mem};

use crate::client::fleet::nesting::Nesting;

/// The limit for one object, together with the separators before it.
const MAX_OBJECT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Array {
    /// The object that has begun and not ended.
    object: Vec<u8>,
    nesting: Nesting,
    bytes_since_object: usize,
}

pub(super) enum Step {
    Object(Vec<u8>),
    NeedsMore,
    End,
}

/// What follows the bracket, if this line starts an array of objects.
pub(super) fn start(line: &[u8]) -> Option<&[u8]> {
    let rest = line.strip_prefix(b"[")?;
    match rest.trim_ascii_start().first() {
        None | Some(b'{') => Some(rest),
        Some(_) => None,
    }
}

impl Array {
    /// Consumes `input` up to the end of the next object, or of the array.
    pub fn step(&mut self, input: &mut &[u8]) -> io::Result<Step> {
        if self.bytes_since_object > MAX_OBJECT_BYTES {
            return Err(io::Error::other(
                "its array has an item of more than 16 MiB",
            ));
        }

        if self.object.is_empty() {
            self.skip_separators(input);
            match input.first() {
                None => return Ok(Step::NeedsMore),
                Some(b'{') => {}
                Some(b']') => {
                    *input = &input[1..];
                    return Ok(Step::End);
                }
                Some(_) => {
                    return Err(io::Error::other(
                        "its array has an item that is not a report",
                    ));
                }
            }
        }

        Ok(self.continue_object(input))
    }

    fn skip_separators(&mut self, input: &mut &[u8]) {
        let count = input
            .iter()
            .take_while(|&&byte| byte.is_ascii_whitespace() || byte == b',')
            .count();
        self.bytes_since_object += count;
        *input = &input[count..];
    }

    fn continue_object(&mut self, input: &mut &[u8]) -> Step {
        let end = self.nesting.find_end(input);
        let (part, rest) = input.split_at(end.unwrap_or(input.len()));
        self.object.extend(part);
        self.bytes_since_object += part.len();
        *input = rest;

        match end {
            Some(_) => Step::Object(mem::take(self).object),
            None => Step::NeedsMore,
        }
    }
}
