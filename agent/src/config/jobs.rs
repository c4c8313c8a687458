//! The config's `[jobs]` section.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::config::period::{self, DAY};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobsConfig {
    /// The folder that the compute and login nodes share.
    #[serde(deserialize_with = "deserialize_folder")]
    pub reports: Option<PathBuf>,
    /// How long after its end a report is removed. Without it, none is.
    #[serde(deserialize_with = "deserialize_keep")]
    pub keep: Option<Duration>,
}

fn deserialize_folder<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<PathBuf>, D::Error> {
    let path = PathBuf::deserialize(deserializer)?;
    if !path.is_absolute() {
        return Err(D::Error::custom(format!(
            "jobs.reports must be an absolute path, not {path:?}"
        )));
    }
    Ok(Some(path))
}

fn deserialize_keep<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    // Elsewhere a bare number is seconds. Someone who means 90 days would lose all reports to that.
    let value = toml::Value::deserialize(deserializer)?;
    let has_unit = value
        .as_str()
        .is_some_and(|text| text.trim().parse::<f64>().is_err());
    if !has_unit {
        return Err(D::Error::custom("jobs.keep needs a unit, as in \"90d\""));
    }
    // Elsewhere `M` is minutes too, but here it is more likely meant as months.
    if value
        .as_str()
        .is_some_and(|text| text.trim().ends_with('M'))
    {
        return Err(D::Error::custom(
            "in jobs.keep, write \"months\" or \"min\" in place of \"M\"",
        ));
    }

    match period::deserialize_up_to(value, 36_500 * DAY) {
        Ok(time) => Ok(Some(time)),
        Err(error) => Err(D::Error::custom(error.message())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep(value: &str) -> Option<Duration> {
        let config: JobsConfig = toml::from_str(&format!("keep = {value}")).ok()?;
        config.keep
    }

    #[test]
    fn a_time_to_keep_that_could_be_misread_is_refused() {
        assert_eq!(keep("'90d'"), Some(90 * DAY));
        assert!(keep("'6months'").unwrap() > 180 * DAY);
        assert_eq!(["90", "'90'", "'6M'", "'0d'"].map(keep), [None; 4]);
    }
}
