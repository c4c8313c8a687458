//! Aligned columns for a terminal.

use std::iter::repeat_n;

use anstyle::Style;
use devagent_catalog::text;
use itertools::Itertools;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::cli::terminal::BOLD;

const GAP: &str = "  ";
/// No column is cut below this.
const NARROWEST: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    Left,
    Right,
    /// Left, and cut where the table would be too wide.
    Cut,
}

pub struct Cell {
    text: String,
    width: usize,
    style: Style,
}

pub struct Column {
    title: &'static str,
    fit: Fit,
    cells: Vec<Cell>,
}

impl Cell {
    pub fn styled(text: impl ToString, style: Style) -> Self {
        Self::new(&text.to_string(), style)
    }

    fn new(text: &str, style: Style) -> Self {
        let text = text::printable(text);
        Self { width: text.width(), text, style }
    }

    fn append(&self, table: &mut String, fit: Fit, width: usize) {
        let shortened = (self.width > width).then(|| Self::new(&cut(&self.text, width), self.style));
        let Self { text, width: used, style } = shortened.as_ref().unwrap_or(self);
        let padding = width.saturating_sub(*used);
        let (before, after) = if fit == Fit::Right { (padding, 0) } else { (0, padding) };
        table.extend(repeat_n(' ', before));
        if style.is_plain() {
            *table += text
        } else {
            *table += &format!("{style}{text}{style:#}")
        }
        table.extend(repeat_n(' ', after));
    }
}

/// Unknown is `-`.
impl<T: ToString> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or_else(|| Self::new("-", Style::new()), |value| Self::styled(value, Style::new()))
    }
}

impl Column {
    pub fn new<R, C: Into<Cell>>(title: &'static str, fit: Fit, rows: &[R], cell: impl Fn(&R) -> C) -> Self {
        let cells = [Cell::styled(title, BOLD)].into_iter().chain(rows.iter().map(|row| cell(row).into()));
        Self { title, fit, cells: cells.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.cells[1..].iter().all(|cell| cell.text == "-")
    }
}

/// With a `limit`, the widest of the columns that may be cut give way until the table fits.
pub fn render(columns: &[Column], limit: Option<usize>) -> String {
    let mut widths =
        columns.iter().map(|column| column.cells.iter().map(|cell| cell.width).max().unwrap_or(0)).collect_vec();
    let total = widths.iter().sum::<usize>() + GAP.len() * columns.len().saturating_sub(1);
    for _ in limit.unwrap_or(total)..total {
        let yielding = widths
            .iter_mut()
            .zip(columns)
            .filter(|(width, column)| column.fit == Fit::Cut && **width > NARROWEST.max(column.title.len()));
        let Some((width, _)) = yielding.max_by_key(|(width, _)| **width) else { break };
        *width -= 1;
    }
    let mut table = String::new();
    for row in 0..columns.first().map_or(0, |column| column.cells.len()) {
        let start = table.len();
        for (column, &width) in columns.iter().zip(&widths) {
            column.cells[row].append(&mut table, column.fit, width);
            table += GAP;
        }
        table.truncate(start + table[start..].trim_end().len());
        table.push('\n');
    }
    table
}

/// Drops a brand or a pod's namespace first. Then takes out the middle, since both ends of a name tell it from others.
fn cut(text: &str, width: usize) -> String {
    fn take(characters: impl Iterator<Item = char>, width: usize) -> Vec<char> {
        let fits = |used: &mut usize, c: char| {
            *used += c.width().unwrap_or(0);
            (*used <= width).then_some(c)
        };
        characters.scan(0, fits).collect()
    }
    if text.width() <= width {
        return text.to_owned();
    }
    if let Some((head, rest)) = text.split_once([' ', '/'])
        && (text[head.len()..].starts_with('/')
            || (head.chars().all(char::is_alphabetic) && rest.contains(char::is_numeric)))
    {
        return cut(rest, width);
    }
    // The last word may be a partition's profile, which is of no use in part.
    let last_word = text.rsplit_once(' ').map(|(_, word)| word.width() + 1).filter(|&length| length + 5 <= width);
    let tail = last_word.unwrap_or(0).max((width - 1) * 2 / 5);
    take(text.chars(), width - 1 - tail)
        .into_iter()
        .chain(['~'])
        .chain(take(text.chars().rev(), tail).into_iter().rev())
        .collect()
}
