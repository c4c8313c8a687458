//! Times as people write them, and the present moment.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;

use crate::base::process;

/// A number from this one up is a Unix time. It lies in 2001, and nobody counts so many seconds
/// back.
const MIN_UNIX_TIME: i64 = 1_000_000_000;

/// Parses `90`, `1.5`, `30s` or `2h 30m`. A bare number is seconds. Case does not matter, so `30M`
/// is minutes, never months.
pub fn parse_time(text: &str) -> Result<Duration, NotATime> {
    if let Ok(seconds) = text.parse::<f64>()
        && let Ok(time) = Duration::try_from_secs_f64(seconds)
    {
        return Ok(time);
    }
    humantime::parse_duration(&text.to_ascii_lowercase()).map_err(|_| NotATime(text.to_owned()))
}

/// Parses a time back from `now`, as in `2h`, or a date. A date with no offset is in this process's
/// time zone.
pub fn parse_past(text: &str, now: SystemTime) -> Result<SystemTime, NotADate> {
    let text = text.trim();
    if let Some(date) = parse_date(text, now)
        && let Ok(time) = SystemTime::try_from(date)
    {
        return Ok(time);
    }

    // A bare number of this size is more likely a year than so many seconds.
    let is_year = text
        .parse()
        .is_ok_and(|year: u32| (1970..2100).contains(&year));
    if is_year {
        return Err(NotADate(text.to_owned()));
    }

    match parse_time(text.trim_end_matches("ago").trim_end()) {
        Ok(span) => Ok(now.checked_sub(span).unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) => Err(NotADate(text.to_owned())),
    }
}

fn parse_date(text: &str, now: SystemTime) -> Option<Timestamp> {
    let now = Timestamp::try_from(now).ok()?;
    if text.eq_ignore_ascii_case("now") {
        return Some(now);
    }
    if let Ok(seconds) = text.parse::<i64>()
        && seconds >= MIN_UNIX_TIME
    {
        return Timestamp::from_second(seconds).ok();
    }
    if let Ok(with_offset) = text.parse::<Timestamp>() {
        return Some(with_offset);
    }

    let zone = TimeZone::system();
    let today = zone.to_datetime(now).date();
    zone.to_timestamp(parse_local_date(text, today)?).ok()
}

/// Parses `today`, `yesterday`, a time of today, or a date with no offset.
fn parse_local_date(text: &str, today: Date) -> Option<DateTime> {
    if text.eq_ignore_ascii_case("today") {
        return Some(today.into());
    }
    if text.eq_ignore_ascii_case("yesterday") {
        return Some(today.yesterday().ok()?.into());
    }

    let is_time_of_day = text.contains(':') && !text.contains('-');
    if is_time_of_day {
        return Some(today.to_datetime(text.parse().ok()?));
    }
    text.parse().ok()
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is neither a time back from now, such as 2h, nor a date, such as 2026-12-24 or \
     \"2026-12-24 18:00\""
)]
pub struct NotADate(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a time such as 30s, 5m or 2h")]
pub struct NotATime(String);

/// One moment on both clocks. Code that makes decisions is handed a moment, so that its tests need
/// not wait.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// The wall clock, which is for people to read.
    pub time: SystemTime,
    /// The clock for deadlines. It counts from the boot, and is not moved by setting the clock.
    pub uptime: Duration,
}

impl Moment {
    pub fn now() -> Self {
        Self {
            time: SystemTime::now(),
            uptime: process::uptime(),
        }
    }

    #[cfg(test)]
    pub fn at(seconds: u64) -> Self {
        let uptime = Duration::from_secs(seconds);
        Self {
            time: SystemTime::UNIX_EPOCH + uptime,
            uptime,
        }
    }
}

/// A time as a record has it: in RFC 3339, with milliseconds.
pub fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// This is 0 if `to` is the earlier.
pub fn seconds_between(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds_back(text: &str) -> Option<u64> {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_596_000);
        let time = parse_past(text, now).ok()?;
        Some(now.duration_since(time).unwrap().as_secs())
    }

    fn seconds(text: &str) -> Option<u64> {
        Some(parse_time(text).ok()?.as_secs())
    }

    #[test]
    fn a_past_time_is_a_date_a_word_or_a_span() {
        assert_eq!(
            ["now", "90", "2h ago", "1798595990", "2026"].map(seconds_back),
            [Some(0), Some(90), Some(7200), Some(10), None]
        );
        assert_eq!(seconds_back("Today"), seconds_back("00:00"));
        assert_eq!(
            seconds_back("yesterday"),
            seconds_back("today").map(|seconds| seconds + 86_400)
        );
    }

    #[test]
    fn a_time_reads_as_people_mean_it_or_is_refused() {
        assert_eq!(
            ["30M", "30m", "1H", "30S", "1h 30M", "2D", "90"].map(seconds),
            [1800, 1800, 3600, 30, 5400, 172_800, 90].map(Some)
        );
        assert_eq!(["1:30", "-1", "", "5x", "inf"].map(seconds), [None; 5]);
    }
}
