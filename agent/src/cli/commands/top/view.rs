//! What the full screen shows, and what each key does to that. It does no I/O.

use std::ops::Range;
use std::time::Duration;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::cli::commands::top::cells::{self, ProcessRow};
use crate::protocol::usage::{DeviceUsage, Usage};

const LONGEST_FILTER: usize = 64;

/// The keys and their effects, for the help.
pub(super) const KEYS: [(&str, &str); 8] = [
    ("Up Down PgUp PgDn Home End", "scroll; j and k do too"),
    ("Tab", "go to the next list, and give it the room"),
    ("s", "sort by the next column"),
    ("r", "reverse the order"),
    ("/", "filter by name, model, user, job or command"),
    ("Esc", "clear the filter"),
    ("? h", "show or hide this help"),
    ("q", "quit"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pane {
    Devices,
    Nics,
    Processes,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Order {
    Name,
    Busy,
    Memory,
    Power,
    Temperature,
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Watching,
    Filtering,
    Help,
}

/// What the session does after a key.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Draw,
    Suspend,
    Quit,
}

pub(super) struct View {
    pub usage: Usage,
    /// The value of `--idle`.
    pub idle: Option<Duration>,
    /// Why the readings on the screen are old.
    pub problem: Option<String>,
    pub mode: Mode,
    pub filter: String,
    pub order: Order,
    pub is_reversed: bool,
    pub focus: Pane,
    /// For each pane, the first row that is on the screen.
    first_rows: [usize; 3],
    /// For each pane, how many rows it last had room for.
    page_sizes: [usize; 3],
}

impl Pane {
    /// From the top of the screen down, which is also their order in an array of one value for
    /// each.
    pub const ALL: [Self; 3] = [Self::Devices, Self::Nics, Self::Processes];

    fn next(self) -> Self {
        match self {
            Self::Devices => Self::Nics,
            Self::Nics => Self::Processes,
            Self::Processes => Self::Devices,
        }
    }
}

impl Order {
    fn next(self) -> Self {
        match self {
            Self::Name => Self::Busy,
            Self::Busy => Self::Memory,
            Self::Memory => Self::Power,
            Self::Power => Self::Temperature,
            Self::Temperature => Self::Idle,
            Self::Idle => Self::Name,
        }
    }

    /// The value to sort by. A device that does not tell it gets the lowest.
    fn key(self, device: &DeviceUsage) -> f64 {
        let value = match self {
            Self::Name => None,
            Self::Busy => device.busy.or_else(|| nic_traffic(device)),
            Self::Memory => device.memory_used_bytes.map(|bytes| bytes as f64),
            Self::Power => device.power_watts,
            Self::Temperature => device.temperature_celsius,
            Self::Idle => device.idle_seconds.map(|seconds| seconds as f64),
        };
        value.unwrap_or(f64::MIN)
    }
}

/// The bytes that a NIC sends and receives in a second.
fn nic_traffic(device: &DeviceUsage) -> Option<f64> {
    if !cells::is_nic(device) {
        return None;
    }
    Some(device.sent_bytes_per_second? + device.received_bytes_per_second?)
}

/// The texts in which the filter is looked for.
fn searchable_texts(device: &DeviceUsage) -> Vec<String> {
    let mut texts = vec![
        device.name.clone(),
        device.model.clone().unwrap_or_default(),
        cells::holders(device).unwrap_or_default(),
        cells::remarks(device).join(" "),
    ];
    for process in &device.processes {
        texts.push(process.pid.to_string());
        texts.push(cells::user(process).unwrap_or_default());
        texts.push(process.command.clone().unwrap_or_default());
    }
    texts
}

impl View {
    pub fn new(usage: Usage, idle: Option<Duration>) -> Self {
        Self {
            usage,
            idle,
            problem: None,
            mode: Mode::Watching,
            filter: String::new(),
            order: Order::Name,
            is_reversed: false,
            focus: Pane::Devices,
            first_rows: [0; 3],
            page_sizes: [1; 3],
        }
    }

    /// Takes new readings. After a failure the old ones stay on the screen.
    pub fn update(&mut self, answer: Result<Usage>) {
        match answer {
            Ok(usage) => {
                self.usage = usage;
                self.problem = None;
            }
            Err(failure) => self.problem = Some(failure.message),
        }
    }

    fn passes_filter(&self, device: &DeviceUsage) -> bool {
        if self.filter.is_empty() {
            return true;
        }
        let wanted = self.filter.to_lowercase();
        searchable_texts(device)
            .iter()
            .any(|text| text.to_lowercase().contains(&wanted))
    }

    /// The devices that pass the filter. The largest value comes first, and equal ones keep the
    /// order of `ls`.
    fn shown(&self) -> Vec<&DeviceUsage> {
        let mut shown = self
            .usage
            .devices
            .iter()
            .filter(|device| self.passes_filter(device))
            .collect_vec();
        shown.sort_by(|a, b| self.order.key(b).total_cmp(&self.order.key(a)));
        if self.is_reversed {
            shown.reverse();
        }
        shown
    }

    pub fn accelerators(&self) -> Vec<&DeviceUsage> {
        let mut devices = self.shown();
        devices.retain(|device| !cells::is_nic(device));
        devices
    }

    pub fn nics(&self) -> Vec<&DeviceUsage> {
        let mut devices = self.shown();
        devices.retain(|device| cells::is_nic(device));
        devices
    }

    pub fn processes(&self) -> Vec<ProcessRow<'_>> {
        cells::process_rows(self.shown())
    }

    pub fn length(&self, pane: Pane) -> usize {
        match pane {
            Pane::Devices => self.accelerators().len(),
            Pane::Nics => self.nics().len(),
            Pane::Processes => self.processes().len(),
        }
    }

    /// The rows to draw of a pane that has `room` lines for them. A pane that has been scrolled
    /// past its end is moved back.
    pub fn window(&mut self, pane: Pane, room: usize) -> Range<usize> {
        let length = self.length(pane);
        let first = self.first_rows[pane as usize].min(length.saturating_sub(room));
        self.first_rows[pane as usize] = first;
        self.page_sizes[pane as usize] = room.max(1);
        first..length.min(first + room)
    }

    /// Moves the focus to the next pane that has rows, if there is one.
    pub fn focus_next(&mut self) {
        for pane in [self.focus.next(), self.focus.next().next()] {
            if self.length(pane) > 0 {
                self.focus = pane;
                return;
            }
        }
    }

    pub fn press(&mut self, key: KeyEvent) -> Next {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match key.code {
                KeyCode::Char('c') => Next::Quit,
                KeyCode::Char('z') => Next::Suspend,
                _ => Next::Draw,
            };
        }
        if self.mode != Mode::Filtering && matches!(key.code, KeyCode::Char('q' | 'Q')) {
            return Next::Quit;
        }

        match self.mode {
            Mode::Watching => self.press_while_watching(key.code),
            Mode::Filtering => self.press_while_filtering(key.code),
            Mode::Help => self.mode = Mode::Watching,
        }
        Next::Draw
    }

    fn press_while_filtering(&mut self, code: KeyCode) {
        match code {
            KeyCode::Enter => self.mode = Mode::Watching,
            KeyCode::Backspace => {
                self.filter.pop();
            }
            KeyCode::Char(letter) => {
                if self.filter.len() < LONGEST_FILTER {
                    self.filter.push(letter);
                }
            }
            _ => self.press_while_watching(code),
        }
    }

    fn press_while_watching(&mut self, code: KeyCode) {
        match code {
            KeyCode::Esc => {
                self.filter.clear();
                self.mode = Mode::Watching;
            }
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.mode = Mode::Help,
            KeyCode::Char('/') => self.mode = Mode::Filtering,
            KeyCode::Char('s') => self.order = self.order.next(),
            KeyCode::Char('r') => self.is_reversed = !self.is_reversed,
            KeyCode::Tab => self.focus_next(),
            _ => self.scroll(code),
        }
    }

    fn scroll(&mut self, code: KeyCode) {
        let pane = self.focus as usize;
        let first = self.first_rows[pane];
        let page = self.page_sizes[pane];
        self.first_rows[pane] = match code {
            KeyCode::Up | KeyCode::Char('k') => first.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => first + 1,
            KeyCode::PageUp => first.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => first + page,
            KeyCode::Home => 0,
            KeyCode::End => self.length(self.focus),
            _ => first,
        };
    }
}

/// Shares `lines` among the panes, up to what each has `wanted`. The pane in focus gets two lines
/// for each that another gets.
pub(super) fn share_lines(wanted: [usize; 3], focus: Pane, lines: usize) -> [usize; 3] {
    let turns = [focus, focus, focus.next(), focus.next().next()];
    let mut given = [0; 3];
    let mut left = lines.min(wanted.iter().sum());

    while left > 0 {
        for pane in turns {
            let pane = pane as usize;
            if left > 0 && given[pane] < wanted[pane] {
                given[pane] += 1;
                left -= 1;
            }
        }
    }
    given
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::base::testing::inventory_of;
    use crate::base::time::Moment;
    use crate::telemetry::readings::Readings;

    /// The first three devices on the screen after these keys.
    fn after_keys(keys: &str) -> String {
        let inventory = inventory_of("h100");
        let samples = devagent_catalog::demo::samples(&inventory, SystemTime::UNIX_EPOCH);
        let mut readings = Readings::default();
        readings.add(&inventory, samples, Moment::at(0));
        let mut view = View::new(
            readings.usage(inventory, |_| &[], true, Moment::at(0)),
            None,
        );

        for key in keys.chars() {
            let code = if key == '\n' {
                KeyCode::Enter
            } else {
                KeyCode::Char(key)
            };
            assert_eq!(view.press(code.into()), Next::Draw);
        }

        let rows = view.window(Pane::Devices, 3);
        view.accelerators()[rows]
            .iter()
            .map(|device| &device.name)
            .join(" ")
    }

    #[test]
    fn keys_sort_filter_and_scroll() {
        assert_eq!(after_keys(""), "gpu0 gpu1 gpu2");
        assert_eq!(after_keys("s"), "gpu6 gpu0 gpu1");
        assert_eq!(after_keys("r"), "gpu7 gpu6 gpu5");
        assert_eq!(after_keys("jjjjjjjjj"), "gpu5 gpu6 gpu7");
        assert_eq!(after_keys("jj/GPU4\n"), "gpu4");
        assert_eq!(after_keys("/q"), "");
    }

    #[test]
    fn the_pane_in_focus_gets_most_and_none_gets_more_than_it_wants() {
        assert_eq!(share_lines([65, 33, 9], Pane::Nics, 20), [5, 10, 5]);
        assert_eq!(share_lines([9, 33, 0], Pane::Devices, 20), [9, 11, 0]);
        assert_eq!(share_lines([3, 0, 2], Pane::Devices, 20), [3, 0, 2]);
    }
}
