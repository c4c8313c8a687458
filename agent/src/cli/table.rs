//! Aligned columns for a terminal.

use std::iter::repeat_n;

use anstyle::Style;
use devagent_catalog::text;
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use crate::cli::cut;
use crate::cli::terminal::BOLD;

const GAP: &str = "  ";
/// What a cell shows for a value that is unknown.
const UNKNOWN: &str = "-";
/// No column is cut below this width.
const MIN_CUT_WIDTH: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    Left,
    Right,
    /// Aligned to the left, and cut where the table would be too wide.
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
    /// The first cell has the title.
    cells: Vec<Cell>,
}

impl Cell {
    pub fn styled(text: impl ToString, style: Style) -> Self {
        Self::new(&text.to_string(), style)
    }

    fn new(text: &str, style: Style) -> Self {
        let text = text::printable(text);
        Self {
            width: text.width(),
            text,
            style,
        }
    }

    /// Appends the cell to `line`, cut or padded to `width`.
    fn append(&self, line: &mut String, fit: Fit, width: usize) {
        if self.width > width {
            Self::new(&cut::name(&self.text, width), self.style).append_padded(line, fit, width);
        } else {
            self.append_padded(line, fit, width);
        }
    }

    fn append_padded(&self, line: &mut String, fit: Fit, width: usize) {
        let padding = repeat_n(' ', width.saturating_sub(self.width));
        if fit == Fit::Right {
            line.extend(padding);
            self.append_styled(line);
        } else {
            self.append_styled(line);
            line.extend(padding);
        }
    }

    fn append_styled(&self, line: &mut String) {
        let Self { text, style, .. } = self;
        if style.is_plain() {
            *line += text;
        } else {
            *line += &format!("{style}{text}{style:#}");
        }
    }
}

impl<T: ToString> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        match value {
            Some(value) => Self::styled(value, Style::new()),
            None => Self::new(UNKNOWN, Style::new()),
        }
    }
}

impl Column {
    pub fn new<R, C: Into<Cell>>(
        title: &'static str,
        fit: Fit,
        rows: &[R],
        cell: impl Fn(&R) -> C,
    ) -> Self {
        let mut cells = vec![Cell::styled(title, BOLD)];
        cells.extend(rows.iter().map(|row| cell(row).into()));
        Self { title, fit, cells }
    }

    /// Whether no row has a value in this column.
    pub fn is_empty(&self) -> bool {
        self.cells[1..].iter().all(|cell| cell.text == UNKNOWN)
    }

    fn full_width(&self) -> usize {
        self.cells.iter().map(|cell| cell.width).max().unwrap_or(0)
    }

    fn least_width(&self) -> usize {
        if self.fit != Fit::Cut {
            return self.full_width();
        }
        let of_cells = self.cells.iter().map(|cell| cut::least_width(&cell.text));
        of_cells.fold(MIN_CUT_WIDTH.max(self.title.len()), usize::max)
    }
}

/// Lays the columns out side by side. With a `max_width`, those that may be cut are cut to fit it.
pub fn render(columns: &[Column], max_width: Option<usize>) -> String {
    let Some(first) = columns.first() else {
        return String::new();
    };
    let mut widths = columns.iter().map(Column::full_width).collect_vec();
    if let Some(max_width) = max_width {
        shrink(&mut widths, columns, max_width);
    }

    let mut table = String::new();
    let mut line = String::new();
    for row in 0..first.cells.len() {
        line.clear();
        for (column, &width) in columns.iter().zip(&widths) {
            column.cells[row].append(&mut line, column.fit, width);
            line += GAP;
        }
        table += line.trim_end();
        table.push('\n');
    }
    table
}

/// Narrows the widest column that may be cut, again and again, until the table fits or none can be
/// narrowed.
fn shrink(widths: &mut [usize], columns: &[Column], max_width: usize) {
    let total = widths.iter().sum::<usize>() + GAP.len() * columns.len().saturating_sub(1);
    let least = columns.iter().map(Column::least_width).collect_vec();
    for _ in 0..total.saturating_sub(max_width) {
        let widest = (0..columns.len())
            .filter(|&index| widths[index] > least[index])
            .max_by_key(|&index| widths[index]);
        let Some(widest) = widest else {
            break;
        };
        widths[widest] -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_neighbour_leaves_a_partition_its_profile() {
        let models = ["NVIDIA H200 MIG 2c.3g.71gb", "NVIDIA H200 MIG 1g.18gb"];
        let columns = [
            Column::new("MODEL", Fit::Cut, &models, |model| Some(*model)),
            Column::new("HELD BY", Fit::Left, &models, |_| Some("x".repeat(80))),
        ];
        let table = render(&columns, Some(80));
        assert!(table.contains("\nH200~2c.3g.71gb  x"), "{table}");
        assert!(table.contains("\nH200~1g.18gb     x"), "{table}");
    }
}
