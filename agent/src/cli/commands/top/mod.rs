//! `top`: what the devices are doing, on a full screen or as one answer.

mod cells;
mod once;
mod rows;
mod screen;
mod session;
mod view;

use std::io::{self, IsTerminal};
use std::thread;
use std::time::Duration;

use clap::Args;

use self::view::View;
use crate::base::failure::{Code, Result};
use crate::base::time::parse_time;
use crate::cli::terminal;
use crate::client::notice::Notice;
use crate::client::watcher::Watcher;
use crate::config::global::Global;
use crate::protocol::usage::{DeviceUsage, Usage};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_SCREEN_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Args)]
pub struct Top {
    /// Only these: a name, id, UUID or PCI address, or KIND[:MODEL] as in gpu:h100
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// Print one answer, and end
    #[arg(long)]
    once: bool,
    /// Print one answer as JSON
    #[arg(long)]
    json: bool,
    /// The time between two readings, at least 250ms [default: 2s, or 250ms for one answer]
    #[arg(long, short = 'n', value_name = "TIME", value_parser = parse_interval)]
    interval: Option<Duration>,
    /// Only devices that have been held, and doing nothing, for this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    idle: Option<Duration>,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = parse_time(text).map_err(|error| Code::Usage.because(error))?;
    if interval.is_zero() || interval > LONGEST_INTERVAL {
        return Err(Code::Usage.because("the interval must be more than 0, and at most a day"));
    }
    Ok(interval.max(SHORTEST_INTERVAL))
}

impl Top {
    pub fn execute(self, global: &Global) -> Result<()> {
        let is_full_screen = has_screen() && !self.once && !self.json;
        let mut watcher = Watcher::open(global, notify)?;
        let first = watcher.usage(&self.selectors, Duration::ZERO)?;

        if is_full_screen {
            self.watch(watcher, first)
        } else {
            self.print_once(watcher, first)
        }
    }

    fn watch(self, mut watcher: Watcher, first: Usage) -> Result<()> {
        let interval = self.interval.unwrap_or(DEFAULT_SCREEN_INTERVAL);
        let view = View::new(self.keep_wanted(first), self.idle);
        session::run(view, interval, move || {
            let usage = watcher.usage(&self.selectors, interval / 2)?;
            Ok(self.keep_wanted(usage))
        })
    }

    fn print_once(&self, mut watcher: Watcher, mut usage: Usage) -> Result<()> {
        // A rate takes two readings. An agent usually has an earlier one already.
        let has_no_agent = matches!(watcher, Watcher::Own(_));
        if !usage.demo && (has_no_agent || usage.devices.iter().any(awaits_rate)) {
            thread::sleep(self.interval.unwrap_or(SHORTEST_INTERVAL));
            usage = watcher.usage(&self.selectors, Duration::ZERO)?;
        }

        if !self.json && !usage.devices.is_empty() && !usage.devices.iter().any(has_readings) {
            terminal::note(
                "these devices give no readings; `devagent doctor` says if a driver or a library \
                 is missing",
            );
        }
        if has_no_agent
            && self
                .idle
                .is_some_and(|idle| idle > self.interval.unwrap_or_default())
        {
            terminal::warn(
                "only an agent knows for how long a device has been idle, and none is running",
            );
            if !self.json {
                return Ok(());
            }
        }

        let usage = self.keep_wanted(usage);
        if self.json {
            terminal::print_json(&usage)
        } else {
            terminal::print_styled(&once::render(&usage, self.idle))
        }
    }

    /// Applies `--idle`.
    fn keep_wanted(&self, mut usage: Usage) -> Usage {
        if let Some(idle) = self.idle {
            usage
                .devices
                .retain(|device| is_held_and_idle_for(device, idle));
        }
        usage
    }
}

fn has_screen() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Prints a notice, except while the full screen is up, which a line on stderr would spoil.
fn notify(notice: Notice) {
    if !crossterm::terminal::is_raw_mode_enabled().unwrap_or(false) {
        terminal::notify(notice);
    }
}

fn awaits_rate(device: &DeviceUsage) -> bool {
    device.sent_bytes.is_some() && device.sent_bytes_per_second.is_none()
}

/// That a card is asleep is a reading too, and its row says so.
fn has_readings(device: &DeviceUsage) -> bool {
    device.suspended
        || device.busy.is_some()
        || device.memory_used_bytes.is_some()
        || device.power_watts.is_some()
        || device.sent_bytes.is_some()
}

fn is_held_and_idle_for(device: &DeviceUsage, duration: Duration) -> bool {
    let is_idle = device.is_idle == Some(true)
        && device
            .idle_seconds
            .is_some_and(|seconds| seconds >= duration.as_secs());
    // An older agent also counts the idle time from before a hold began, which is not the holder's
    // doing. So the hold itself must be old enough too.
    let is_held = device.holders.iter().any(|holder| match holder.since {
        Some(since) => since.elapsed().unwrap_or_default() >= duration,
        None => true,
    });
    is_idle && is_held
}
