//! Joins the pieces of a long line. `srun -l` breaks a line after every 1024 bytes, and puts the
//! task's number before each piece.

use std::borrow::Cow;
use std::collections::HashMap;

use itertools::Itertools;

const PIECE_BYTES: usize = 1024;

/// A line with no line break at its end.
pub(super) struct Line<'a> {
    /// The number of the input's line that had the first piece.
    pub number: usize,
    pub bytes: Cow<'a, [u8]>,
}

pub(super) struct Pieces {
    /// The lines of which more is to come, by their labels.
    unfinished: HashMap<Vec<u8>, Line<'static>>,
    /// How many more bytes may be kept.
    room: usize,
    line_limit: usize,
}

impl Pieces {
    /// A line that would pass one of these limits is handed on unfinished.
    pub fn new(line_limit: usize, total_limit: usize) -> Self {
        Self {
            unfinished: HashMap::new(),
            room: total_limit,
            line_limit,
        }
    }

    /// Takes one line of the input. Returns the whole line that it completes, or `None` if more
    /// pieces are to come.
    pub fn join<'a>(&mut self, number: usize, input: &'a [u8]) -> Option<Line<'a>> {
        let input = without_line_break(input);
        let Some((label, piece)) = split_task_label(input) else {
            return Some(Line {
                number,
                bytes: Cow::Borrowed(input),
            });
        };

        let mut line = match self.unfinished.remove(label) {
            Some(line) => {
                self.room += line.bytes.len();
                line
            }
            None => Line {
                number,
                bytes: Cow::Owned(label.to_owned()),
            },
        };
        line.bytes.to_mut().extend(piece);

        let is_last_piece = piece.len() != PIECE_BYTES;
        if is_last_piece || line.bytes.len() > self.room.min(self.line_limit) {
            return Some(line);
        }

        self.room -= line.bytes.len();
        self.unfinished.insert(label.to_owned(), line);
        None
    }

    /// The lines that the input has left unfinished, in the order in which they began.
    pub fn into_unfinished(self) -> impl Iterator<Item = Line<'static>> {
        self.unfinished
            .into_values()
            .sorted_by_key(|line| line.number)
    }
}

fn without_line_break(line: &[u8]) -> &[u8] {
    match line {
        [text @ .., b'\r', b'\n'] | [text @ .., b'\n'] => text,
        _ => line,
    }
}

/// Splits ` 7: text` into its label, which includes the colon and the space, and its text.
fn split_task_label(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = line
        .iter()
        .position(|&byte| !byte.is_ascii_digit() && byte != b' ')?;
    if !line[colon..].starts_with(b": ") {
        return None;
    }
    Some(line.split_at(colon + 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(label: &str, text: &[u8]) -> Vec<u8> {
        [label.as_bytes(), text, b"\n"].concat()
    }

    #[test]
    fn each_tasks_pieces_are_joined_however_they_are_mixed() {
        let full = "é ".repeat(400).into_bytes()[..PIECE_BYTES].to_vec();
        let input = [
            labelled(" 1: ", &full),
            labelled("10: ", &full),
            labelled("n1: ", &full),
            labelled(" 1: ", b" end"),
            labelled(" 2: ", b""),
        ];

        let mut pieces = Pieces::new(1 << 20, 1 << 20);
        let mut lines = input
            .iter()
            .enumerate()
            .filter_map(|(number, line)| pieces.join(number, line))
            .collect_vec();
        for line in pieces.into_unfinished() {
            lines.push(line);
        }

        let lengths = lines
            .iter()
            .map(|line| (line.number, line.bytes.len()))
            .collect_vec();
        assert_eq!(lengths, [(2, 1028), (0, 1032), (4, 4), (1, 1028)]);
    }
}
