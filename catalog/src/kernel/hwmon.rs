//! A device's sensors, in the units of `Documentation/hwmon/sysfs-interface.rst`.

use crate::root::Entry;

pub(crate) struct Hwmon<'r> {
    folders: Vec<Entry<'r>>,
}

/// One temperature sensor.
struct Channel<'r> {
    input: Entry<'r>,
    critical: Entry<'r>,
    label: Option<String>,
}

impl Channel<'_> {
    fn millidegrees(&self) -> Option<i32> {
        self.input.parse()
    }
}

impl<'r> Hwmon<'r> {
    pub fn of(device: &Entry<'r>) -> Self {
        Self {
            folders: device.join("hwmon").list(),
        }
    }

    /// The value of the first of these files that has one.
    fn first_value(&self, files: &[&str]) -> Option<u64> {
        for file in files {
            for folder in &self.folders {
                if let Some(value) = folder.join(file).parse() {
                    return Some(value);
                }
            }
        }
        None
    }

    pub fn watts(&self) -> Option<f64> {
        let microwatts = self.first_value(&["power1_average", "power1_input"])?;
        Some(microwatts as f64 / 1e6)
    }

    pub fn limit_watts(&self) -> Option<u32> {
        let watts = self.first_value(&["power1_cap"])? / 1_000_000;
        u32::try_from(watts).ok().filter(|&watts| watts > 0)
    }

    /// The card's energy, or else its package's. A card that lacks a counter may leave it at 0.
    pub fn joules(&self) -> Option<f64> {
        let microjoules = ["energy1_input", "energy2_input"]
            .into_iter()
            .filter_map(|file| self.first_value(&[file]))
            .find(|&microjoules| microjoules > 0)?;
        Some(microjoules as f64 / 1e6)
    }

    pub fn megahertz(&self, file: &str) -> Option<u32> {
        for folder in &self.folders {
            if let Some(hertz) = folder.join(file).parse::<u64>()
                && let Ok(megahertz) = u32::try_from(hertz / 1_000_000)
            {
                return Some(megahertz);
            }
        }
        None
    }

    /// The temperature with the first of these labels that has one, or else the hottest.
    pub fn celsius(&self, labels: &[&str]) -> Option<f64> {
        let channels = self.temperature_channels();
        let millidegrees = match first_labelled(&channels, labels) {
            Some(millidegrees) => millidegrees,
            None => channels.iter().filter_map(Channel::millidegrees).max()?,
        };
        Some(f64::from(millidegrees) / 1000.0)
    }

    /// The limit of the temperature with this label, if the driver states one.
    pub fn critical_celsius(&self, label: &str) -> Option<f64> {
        let channel = self
            .temperature_channels()
            .into_iter()
            .find(|channel| channel.label.as_deref() == Some(label))?;
        let millidegrees: i32 = channel.critical.parse().filter(|&limit| limit > 0)?;
        Some(f64::from(millidegrees) / 1000.0)
    }

    fn temperature_channels(&self) -> Vec<Channel<'r>> {
        let mut channels = Vec::new();
        for folder in &self.folders {
            for file in folder.list() {
                if let Some(name) = file.name().strip_suffix("_input")
                    && name.starts_with("temp")
                {
                    let label = folder.join(format_args!("{name}_label")).text();
                    let critical = folder.join(format_args!("{name}_crit"));
                    channels.push(Channel {
                        input: file,
                        critical,
                        label,
                    });
                }
            }
        }
        channels
    }
}

/// The reading, in millidegrees, of the first of these labels that has one.
fn first_labelled(channels: &[Channel<'_>], labels: &[&str]) -> Option<i32> {
    for &label in labels {
        for channel in channels {
            if channel.label.as_deref() == Some(label)
                && let Some(millidegrees) = channel.millidegrees()
            {
                return Some(millidegrees);
            }
        }
    }
    None
}
