//! A time in the config.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::base::time::parse_time;

const MIN_TIME: Duration = Duration::from_millis(10);
pub const DAY: Duration = Duration::from_secs(86_400);

/// A time from 10 ms to a day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);

impl Period {
    pub(super) fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_up_to(deserializer, DAY).map(Self)
    }
}

/// Reads a time of up to a year, or 0, which turns a setting off.
pub(super) fn deserialize_or_off<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    if value.as_integer() == Some(0) || matches!(value.as_str(), Some("0" | "0s")) {
        return Ok(None);
    }
    let time =
        deserialize_up_to(value, 365 * DAY).map_err(|error| D::Error::custom(error.message()))?;
    Ok(Some(time))
}

/// Reads a time from 10 ms to `max`, which is written as text or as a number of seconds.
pub(super) fn deserialize_up_to<'de, D: Deserializer<'de>>(
    deserializer: D,
    max: Duration,
) -> Result<Duration, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        number => number.to_string(),
    };

    let time = parse_time(&text).map_err(D::Error::custom)?;
    if !(MIN_TIME..=max).contains(&time) {
        let min = humantime::format_duration(MIN_TIME);
        let max_days = max.as_secs() / DAY.as_secs();
        return Err(D::Error::custom(format!(
            "{text:?} is not between {min} and {max_days}d"
        )));
    }
    Ok(time)
}
