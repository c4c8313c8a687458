//! Draws the full screen: a head line, a list each of devices, NICs and processes, and a line of
//! keys.

use std::ops::Range;

use devagent_catalog::text;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::{Block, Borders};

use crate::cli::commands::top::view::{KEYS, Mode, Pane, View, share_lines};
use crate::cli::commands::top::{cells, rows};
use crate::cli::{cut, terminal};

/// The lines above a pane's rows: one for its title, and one for its columns' titles.
const PANE_HEAD: usize = 2;

const LEGEND: [&str; 3] = [
    "  RECENT graphs BUSY over the last readings, or a NIC's share of its rate.",
    "  A dash stands for what the device cannot tell.",
    "  A divided card's power is on its first partition.",
];

pub(super) fn draw(frame: &mut Frame<'_>, view: &mut View) {
    let layout = Layout::vertical([
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ]);
    let [head, body, foot] = layout.areas(frame.area());

    draw_head(frame, view, head);
    if view.mode == Mode::Help {
        frame.render_widget(help(), body);
    } else {
        draw_panes(frame, view, body);
    }
    frame.render_widget(foot_line(view), foot);
}

pub(super) fn remove_colour(frame: &mut Frame<'_>) {
    for cell in &mut frame.buffer_mut().content {
        cell.fg = Color::Reset;
    }
}

fn draw_head(frame: &mut Frame<'_>, view: &View, area: Rect) {
    let summary = text::printable(&cells::summary(&view.usage));
    let mut corner = Line::default();
    if view.usage.demo {
        corner.push_span(format!(" {} ", cells::DEMO).yellow().reversed());
    }
    corner.push_span(format!(
        " {}",
        terminal::local_time(view.usage.time, "%H:%M:%S")
    ));

    let corner_width = u16::try_from(corner.width()).unwrap_or(0);
    let [left, right] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Length(corner_width)]).areas(area);
    frame.render_widget(cut::end(&summary, usize::from(left.width)).bold(), left);
    frame.render_widget(corner, right);
}

fn draw_panes(frame: &mut Frame<'_>, view: &mut View, area: Rect) {
    let lengths = Pane::ALL.map(|pane| view.length(pane));
    if lengths == [0; 3] {
        frame.render_widget(explain_empty_screen(view), area);
        return;
    }
    if lengths[view.focus as usize] == 0 {
        view.focus_next();
    }

    let panes_with_rows = lengths.iter().filter(|&&length| length > 0).count();
    let lines = usize::from(area.height).saturating_sub(PANE_HEAD * panes_with_rows);
    let rooms = share_lines(lengths, view.focus, lines);
    let areas: [Rect; 3] = Layout::vertical(rooms.map(pane_height)).areas(area);

    for pane in Pane::ALL {
        let index = pane as usize;
        let window = view.window(pane, rooms[index]);
        let block = pane_block(pane, view.focus, &window, lengths[index]);
        let width = usize::from(areas[index].width);
        let table = match pane {
            Pane::Devices => rows::of_devices(&view.accelerators(), window, width),
            Pane::Nics => rows::of_nics(&view.nics(), window, width),
            Pane::Processes => rows::of_processes(&view.processes(), window, width),
        };
        frame.render_widget(table.block(block), areas[index]);
    }
}

fn explain_empty_screen(view: &View) -> Text<'static> {
    let reason = if view.filter.is_empty() {
        cells::nothing_to_show(view.idle)
    } else {
        "No device matches the filter.".to_owned()
    };
    Text::from(vec![Line::default(), Line::from(reason)])
}

/// A pane that has no room for a row gets none for its head either.
fn pane_height(room: usize) -> Constraint {
    if room == 0 {
        return Constraint::Length(0);
    }
    Constraint::Length(u16::try_from(room + PANE_HEAD).unwrap_or(0))
}

/// The rule above a pane. It has the pane's name and, unless all rows are shown, says which are.
fn pane_block(pane: Pane, focus: Pane, window: &Range<usize>, length: usize) -> Block<'static> {
    let name = match pane {
        Pane::Devices => "Devices",
        Pane::Nics => "NICs",
        Pane::Processes => "Processes",
    };
    let mut title = format!(" {name} ");
    if window.len() < length {
        title += &format!("{}-{} of {length} ", window.start + 1, window.end);
    }

    let mut style = Style::new().not_dim();
    if pane == focus {
        style = style.reversed();
    }
    Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(Line::styled(title, style))
}

fn help() -> Text<'static> {
    let mut lines = vec![Line::default()];
    for (keys, effect) in KEYS {
        lines.push(Line::from(vec![
            format!("{keys:>28}  ").bold(),
            effect.into(),
        ]));
    }
    lines.push(Line::default());
    lines.extend(LEGEND.map(Line::from));
    Text::from(lines)
}

fn foot_line(view: &View) -> Line<'static> {
    if view.mode == Mode::Filtering {
        return Line::from(vec![
            "Filter: ".bold(),
            text::printable(&view.filter).into(),
            " ".reversed(),
            "  Enter keeps it, Esc clears it".dim(),
        ]);
    }
    if let Some(problem) = &view.problem {
        let message = text::printable(&format!("These readings are old: {problem}"));
        return Line::from(message.red().reversed());
    }
    key_hints(view)
}

fn key_hints(view: &View) -> Line<'static> {
    let mut order = format!("sort: {}", view.order);
    if view.is_reversed {
        order += ", reversed";
    }
    let mut filter = "filter".to_owned();
    if !view.filter.is_empty() {
        filter += &format!(": {}", text::printable(&view.filter));
    }
    let hints = [
        ("q", "quit"),
        ("?", "help"),
        ("Tab", "next list"),
        ("s", &order),
        ("/", &filter),
    ];

    let mut line = Line::default();
    for (key, effect) in hints {
        line.push_span(key.bold());
        line.push_span(Span::raw(format!(" {effect}   ")));
    }
    line
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::base::testing::inventory_of;
    use crate::base::time::Moment;
    use crate::protocol::usage::ProcessEntry;
    use crate::telemetry::readings::Readings;

    fn drawn(view: &mut View, columns: u16, rows: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal.draw(|frame| draw(frame, view)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn a_large_node_fits_any_screen_and_outside_text_stays_text() {
        let process = [ProcessEntry {
            pid: 7,
            command: Some("a\x1b[2Jb".to_owned()),
            ..ProcessEntry::default()
        }];
        let inventory = inventory_of("mi300x-cpx");
        let mut usage = Readings::default().usage(inventory, |_| &process, false, Moment::at(0));
        let (nics, partitions): (Vec<_>, Vec<_>) =
            usage.devices.into_iter().partition(cells::is_nic);
        usage.devices = partitions.into_iter().cycle().take(64).collect();
        usage.devices.extend(nics.into_iter().cycle().take(32));
        let mut view = View::new(usage, None);

        let usual = drawn(&mut view, 80, 24);
        for part in ["Devices 1-8 of 64", "NICs 1-4 of 32", "a\\u{1b}[2Jb"] {
            assert!(usual.contains(part), "{usual}");
        }
        for (columns, rows) in [(1, 1), (20, 5), (400, 200)] {
            assert!(!drawn(&mut view, columns, rows).contains('\x1b'));
        }
    }

    #[test]
    fn no_width_shows_a_part_of_a_profile_or_a_size() {
        let mut inventory = inventory_of("h100");
        inventory.devices.truncate(1);
        inventory.devices[0].model = Some("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me".to_owned());
        let usage = Readings::default().usage(inventory, |_| &[], false, Moment::at(0));
        let mut view = View::new(usage, None);

        assert!(drawn(&mut view, 200, 8).contains(" H100 80GB HBM3~1g.10gb+me "));
        for columns in 1..200 {
            let screen = drawn(&mut view, columns, 8);
            assert_eq!(
                screen.contains("1g."),
                screen.contains("1g.10gb+me"),
                "{screen}"
            );
            assert_eq!(screen.contains("-/8"), screen.contains("-/80G"), "{screen}");
        }
    }
}
