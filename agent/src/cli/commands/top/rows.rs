//! The columns of each list on the full screen. Those that do not fit are left out.

use std::ops::Range;

use devagent_catalog::text;
use itertools::Itertools;
use ratatui::layout::{Alignment, Constraint};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};

use crate::cli::commands::top::cells::{self, ProcessRow};
use crate::cli::{cut, terminal};
use crate::protocol::usage::{DeviceUsage, ProcessEntry};

/// The width that is kept for the last column, which also takes all that the others leave.
const LAST_COLUMN_WIDTH: usize = 17;
const LONGEST_NAME: usize = 16;
const LONGEST_MODEL: usize = 26;
const LONGEST_USER: usize = 12;
const GRAPH_LEVELS: [&str; 8] = ["_", "▁", "▂", "▃", "▄", "▅", "▆", "▇"];

struct Column {
    title: &'static str,
    cells: Vec<Line<'static>>,
    alignment: Alignment,
    /// Where the columns do not fit, the one with the highest rank is left out first. A column with
    /// no rank always stays.
    drop_rank: Option<u8>,
    /// Only a column of names has one.
    max_width: Option<usize>,
}

impl Column {
    fn new<R>(title: &'static str, rows: &[R], cell: impl Fn(&R) -> Line<'static>) -> Self {
        Self {
            title,
            cells: rows.iter().map(cell).collect(),
            alignment: Alignment::Left,
            drop_rank: None,
            max_width: None,
        }
    }

    /// A column of untrusted text.
    fn text<R>(title: &'static str, rows: &[R], cell: impl Fn(&R) -> Option<String>) -> Self {
        Self::new(title, rows, |row| text_cell(cell(row)))
    }

    /// A column of numbers. `min_width` keeps the columns still while their numbers change.
    fn numbers<R>(
        title: &'static str,
        min_width: usize,
        rows: &[R],
        cell: impl Fn(&R) -> Option<String>,
    ) -> Self {
        let mut column = Self::new(title, rows, |row| {
            let number = cell(row);
            Line::from(format!("{:>min_width$}", number.as_deref().unwrap_or("-")))
        });
        column.alignment = Alignment::Right;
        column
    }

    fn optional(self, drop_rank: u8) -> Self {
        Self {
            drop_rank: Some(drop_rank),
            ..self
        }
    }

    fn cut_at(self, max_width: usize) -> Self {
        Self {
            max_width: Some(max_width),
            ..self
        }
    }

    fn width(&self) -> usize {
        let widest_cell = self.cells.iter().map(Line::width).max().unwrap_or(0);
        let full_width = widest_cell.max(self.title.len());
        full_width.min(self.max_width.unwrap_or(usize::MAX))
    }

    /// A cell, shortened to `width`. The screen would cut it off anywhere, and with no mark.
    fn cell(&self, index: usize, width: usize) -> Line<'static> {
        let mut line = self.cells[index].clone().alignment(self.alignment);
        let mut left = width;
        for mut span in std::mem::take(&mut line.spans) {
            if span.width() <= left {
                left -= span.width();
                line.push_span(span);
                continue;
            }

            span.content = match self.max_width {
                Some(_) => cut::name(&span.content, left).into(),
                None => cut::end(&span.content, left).into(),
            };
            line.push_span(span);
            break;
        }
        line
    }
}

pub(super) fn of_devices(
    devices: &[&DeviceUsage],
    window: Range<usize>,
    width: usize,
) -> Table<'static> {
    let busy_bar_width = (width / 10).min(20);
    let memory_bar_width = busy_bar_width * 3 / 4;

    let mut columns = vec![
        Column::text("NAME", devices, |device| Some(device.name.clone())).cut_at(LONGEST_NAME),
        Column::text("MODEL", devices, |device| device.model.clone())
            .cut_at(LONGEST_MODEL)
            .optional(6),
        Column::numbers("BUSY", 4, devices, |device| {
            device.busy.map(terminal::percent)
        }),
        Column::new("", devices, |device| bar(device.busy, busy_bar_width)).optional(3),
        Column::new("RECENT", devices, |device| graph(device, width)).optional(4),
        Column::numbers("MEMORY", 8, devices, |device| cells::memory(device)),
        Column::new("", devices, |device| {
            bar(cells::memory_share(device), memory_bar_width)
        })
        .optional(5),
        Column::numbers("POWER", 5, devices, |device| cells::power(device)).optional(1),
        Column::numbers("TEMP", 4, devices, |device| cells::temperature(device)).optional(2),
        Column::numbers("MHZ", 4, devices, |device| {
            device.clock_mhz.map(|clock| clock.to_string())
        })
        .optional(7),
    ];
    if devices.iter().any(|device| device.sent_bytes.is_some()) {
        let sent = Column::numbers("LINKS OUT", 10, devices, |device| {
            cells::traffic(device.sent_bytes_per_second)
        });
        columns.push(sent.optional(8));
    }
    columns.push(Column::new("HELD BY", devices, |device| {
        holders_and_remarks(device)
    }));
    table(columns, window, width)
}

pub(super) fn of_nics(nics: &[&DeviceUsage], window: Range<usize>, width: usize) -> Table<'static> {
    let columns = vec![
        Column::text("NAME", nics, |nic| Some(nic.name.clone())).cut_at(LONGEST_NAME),
        Column::text("MODEL", nics, |nic| nic.model.clone())
            .cut_at(LONGEST_MODEL)
            .optional(3),
        Column::numbers("SENT", 10, nics, |nic| {
            cells::traffic(nic.sent_bytes_per_second)
        }),
        Column::numbers("RECEIVED", 10, nics, |nic| {
            cells::traffic(nic.received_bytes_per_second)
        }),
        Column::new("RECENT", nics, |nic| graph(nic, width)).optional(2),
        Column::numbers("ERRORS", 6, nics, |nic| {
            cells::errors(nic).map(|count| count.to_string())
        })
        .optional(1),
        Column::new("HELD BY", nics, |nic| holders_and_remarks(nic)),
    ];
    table(columns, window, width)
}

pub(super) fn of_processes(
    rows: &[ProcessRow<'_>],
    window: Range<usize>,
    width: usize,
) -> Table<'static> {
    let columns = vec![
        Column::text("DEVICE", rows, |row| Some(row.device.name.clone())).cut_at(LONGEST_NAME),
        Column::numbers("PID", 7, rows, |row| Some(row.process.pid.to_string())),
        Column::text("USER", rows, |row| cells::user(row.process)).cut_at(LONGEST_USER),
        Column::numbers("MEMORY", 8, rows, |row| {
            row.process.memory_bytes.map(terminal::fine_size)
        })
        .optional(1),
        Column::new("BELONGS TO", rows, |row| owner_cell(row.process))
            .cut_at(width * 3 / 10)
            .optional(2),
        Column::text("COMMAND", rows, |row| row.process.command.clone()),
    ];
    table(columns, window, width)
}

/// A table of the rows in `window`, with as many of the columns as fit in `width`.
fn table(mut columns: Vec<Column>, window: Range<usize>, width: usize) -> Table<'static> {
    while needed_width(&columns) > width
        && let Some(index) = next_to_drop(&columns)
    {
        columns.remove(index);
    }

    let widths = share_width(&columns, width);
    let titles = columns.iter().zip(&widths).map(|(column, &width)| {
        Line::from(cut::end(column.title, width)).alignment(column.alignment)
    });
    let header = Row::new(titles).bold();

    let rows = window.map(|index| table_row(&columns, &widths, index));
    let constraints = widths
        .iter()
        .map(|&width| Constraint::Length(u16::try_from(width).unwrap_or(u16::MAX)));
    Table::new(rows, constraints).header(header)
}

/// The width of each column that there is room for. The last takes all that the others leave.
fn share_width(columns: &[Column], width: usize) -> Vec<usize> {
    let mut widths = Vec::new();
    let mut left = width;
    for column in columns.iter().dropping_back(1) {
        if column.width() + 1 >= left {
            break;
        }
        widths.push(column.width());
        left -= column.width() + 1;
    }
    widths.push(left);
    widths
}

/// The width of the columns, with a space between each two.
fn needed_width(columns: &[Column]) -> usize {
    let before_last: usize = columns
        .iter()
        .dropping_back(1)
        .map(|column| column.width() + 1)
        .sum();
    before_last + LAST_COLUMN_WIDTH
}

fn next_to_drop(columns: &[Column]) -> Option<usize> {
    let highest = columns.iter().filter_map(|column| column.drop_rank).max()?;
    columns
        .iter()
        .position(|column| column.drop_rank == Some(highest))
}

fn table_row(columns: &[Column], widths: &[usize], index: usize) -> Row<'static> {
    let cells = columns.iter().zip(widths);
    Row::new(cells.map(|(column, &width)| column.cell(index, width)))
}

fn text_cell(words: Option<String>) -> Line<'static> {
    Line::from(text::printable(words.as_deref().unwrap_or("-")))
}

fn owner_cell(process: &ProcessEntry) -> Line<'static> {
    let colour = if process.trespass_on.is_some() {
        Color::Red
    } else {
        Color::Reset
    };
    text_cell(cells::owner(process)).fg(colour)
}

fn holders_and_remarks(device: &DeviceUsage) -> Line<'static> {
    let is_fault = cells::is_unusable(device) || cells::has_trespass(device);
    let colour = if is_fault { Color::Red } else { Color::Yellow };
    let mut remarks = Vec::new();
    for remark in cells::remarks(device) {
        remarks.push(format!("[{}] ", text::printable(&remark)).fg(colour));
    }
    let Some(holders) = cells::holders(device) else {
        return Line::from(remarks);
    };
    let holders = Span::raw(text::printable(&holders));

    // The end of the line may be cut off. A fault must never be, and a lesser remark must not hide
    // the holder.
    let spans = if is_fault {
        [remarks, vec![holders]]
    } else {
        [vec![holders, Span::raw(" ")], remarks]
    };
    Line::from(spans.concat())
}

fn bar(share: Option<f64>, width: usize) -> Line<'static> {
    let Some(share) = share else {
        return Line::from(" ".repeat(width));
    };
    let full = steps_of(share, width);
    Line::from(vec![
        "■".repeat(full).fg(share_colour(share)),
        "·".repeat(width - full).dim(),
    ])
}

/// A graph of how busy the device has been, with the newest reading on the right. A round without a
/// reading is a gap.
fn graph(device: &DeviceUsage, pane_width: usize) -> Line<'static> {
    let width = (pane_width / 8).min(30);
    let recent = &device.recent_busy[device.recent_busy.len().saturating_sub(width)..];

    let mut marks = vec![Span::raw(" "); width - recent.len()];
    marks.extend(recent.iter().copied().map(graph_mark));
    Line::from(marks)
}

fn graph_mark(share: Option<f64>) -> Span<'static> {
    let Some(share) = share else {
        return Span::raw(" ");
    };
    let level = steps_of(share, GRAPH_LEVELS.len() - 1);
    GRAPH_LEVELS[level].fg(share_colour(share))
}

fn share_colour(share: f64) -> Color {
    match share {
        ..0.5 => Color::Green,
        ..0.9 => Color::Cyan,
        _ => Color::Magenta,
    }
}

/// How many of `steps` a share fills. It rounds up, so that the least use shows.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the result is at most `steps`"
)]
fn steps_of(share: f64, steps: usize) -> usize {
    (share.clamp(0.0, 1.0) * steps as f64).ceil() as usize
}
