//! What an Intel GPU is doing. Sysfs has no figure for the card's memory in use, so that stays
//! unknown.

use std::collections::{BTreeMap, HashSet};

use crate::family::intel::products::is_max_series;
use crate::family::rules::Sampling;
use crate::kernel::hwmon::Hwmon;
use crate::kernel::power::may_sleep;
use crate::model::device::{Device, Numbering};
use crate::model::sample::{Effort, ProcessUse, Sample, Throttle};
use crate::root::Entry;
use crate::text;

/// The names that one driver gives the files of a graphics unit.
struct Files {
    idle_milliseconds: Option<&'static str>,
    /// The file that has 0 while the idle state is switched off.
    idle_switch: Option<&'static str>,
    clock: &'static str,
    /// What comes before a reason's name in the path of its file.
    throttle_prefix: Option<&'static str>,
}

const I915: Files = Files {
    idle_milliseconds: Some("rc6_residency_ms"),
    idle_switch: Some("rc6_enable"),
    clock: "rps_act_freq_mhz",
    throttle_prefix: Some("throttle_reason_"),
};
/// Before Linux 5.19, i915 has no `gt/` folder, and the files are the DRM card's own.
const OLD_I915: Files = Files {
    idle_milliseconds: Some("power/rc6_residency_ms"),
    idle_switch: Some("power/rc6_enable"),
    clock: "gt_act_freq_mhz",
    throttle_prefix: None,
};
const XE: Files = Files {
    idle_milliseconds: Some("gtidle/idle_residency_ms"),
    idle_switch: None,
    clock: "freq0/act_freq",
    throttle_prefix: Some("freq0/throttle/reason_"),
};
/// xe never lets a Data Center GPU Max into the idle state, so its idle time stands still.
const XE_MAX_SERIES: Files = Files {
    idle_milliseconds: None,
    ..XE
};
const THROTTLE_REASONS: [(&str, Throttle); 5] = [
    ("pl1", Throttle::Power),
    ("pl2", Throttle::Power),
    ("pl4", Throttle::Current),
    ("thermal", Throttle::Thermal),
    ("prochot", Throttle::Hardware),
];

pub(super) fn sample(sampling: &Sampling<'_>, function: &Entry<'_>, device: &Device) -> Sample {
    // Each read delays the card's going to sleep, so a card that nobody holds or watches is left
    // alone.
    if sampling.effort == Effort::Cheap && may_sleep(function) {
        return Sample::default();
    }

    let hwmon = Hwmon::of(function);
    let units = GraphicsUnits::find(function, device);
    Sample {
        idle_seconds: units.mean_idle_seconds(),
        throttled: units.throttle_reasons(),
        energy_joules: hwmon.joules(),
        temperature_celsius: hwmon.celsius(&["pkg"]),
        clock_mhz: units.highest_clock_mhz(),
        processes: users(sampling, device),
        ..Sample::default()
    }
}

/// The graphics unit of each of a GPU's tiles.
struct GraphicsUnits<'r> {
    directories: Vec<Entry<'r>>,
    files: &'static Files,
}

impl<'r> GraphicsUnits<'r> {
    /// Both drivers list a media unit after the graphics units. It is left out.
    fn find(function: &Entry<'r>, device: &Device) -> Self {
        let mut directories = Vec::new();

        let xe_tiles = function.numbered("tile");
        if !xe_tiles.is_empty() {
            for (_, tile) in xe_tiles {
                if let Some((_, unit)) = tile.numbered("gt").into_iter().next() {
                    directories.push(unit);
                }
            }
            let is_max = device.pci_id.is_some_and(|id| is_max_series(id.device));
            return Self {
                directories,
                files: if is_max { &XE_MAX_SERIES } else { &XE },
            };
        }

        if let Some(card) = device.number(Numbering::Card) {
            let card = function.join(format_args!("drm/card{card}"));
            let units = card.join("gt").numbered("gt");
            if units.is_empty() {
                return Self {
                    directories: vec![card],
                    files: &OLD_I915,
                };
            }
            let tile_count = device.cores.unwrap_or(1) as usize;
            directories.extend(units.into_iter().take(tile_count).map(|(_, unit)| unit));
        }
        Self {
            directories,
            files: &I915,
        }
    }

    /// Returns `None` unless every unit counts its idle time, and that can be read.
    fn mean_idle_seconds(&self) -> Option<f64> {
        if self.directories.is_empty() {
            return None;
        }

        let mut total_milliseconds = 0.0;
        for unit in &self.directories {
            if let Some(switch) = self.files.idle_switch
                && unit.join(switch).text().as_deref() == Some("0")
            {
                return None;
            }
            let milliseconds: u64 = unit.join(self.files.idle_milliseconds?).parse()?;
            total_milliseconds += milliseconds as f64;
        }
        Some(total_milliseconds / 1000.0 / self.directories.len() as f64)
    }

    /// The reasons for which any unit is slowed down. Returns `None` if no reason's file can be
    /// read.
    fn throttle_reasons(&self) -> Option<Vec<Throttle>> {
        let prefix = self.files.throttle_prefix?;
        let mut has_read_a_flag = false;
        let mut reasons = Vec::new();
        for unit in &self.directories {
            for (name, reason) in THROTTLE_REASONS {
                let file = unit.join(format_args!("{prefix}{name}"));
                let Some(flag) = file.parse::<u8>() else {
                    continue;
                };
                has_read_a_flag = true;
                if flag != 0 && !reasons.contains(&reason) {
                    reasons.push(reason);
                }
            }
        }

        if has_read_a_flag { Some(reasons) } else { None }
    }

    fn highest_clock_mhz(&self) -> Option<u32> {
        self.directories
            .iter()
            .filter_map(|unit| unit.join(self.files.clock).parse())
            .max()
    }
}

/// The processes that have the GPU open, in the order of their pids.
fn users(sampling: &Sampling<'_>, device: &Device) -> Option<Vec<ProcessUse>> {
    let mut seen_clients = HashSet::new();
    let mut processes = BTreeMap::new();
    for (pid, descriptor) in sampling.open_files.descriptors(&device.nodes)? {
        let file = sampling
            .root
            .proc(format_args!("{pid}/fdinfo/{descriptor}"));
        let fdinfo = file.contents().unwrap_or_default();

        // A process may have one DRM client open as several descriptors.
        let client_id = text::field(&fdinfo, ':', "drm-client-id").map(str::to_owned);
        if !seen_clients.insert((pid, client_id)) {
            continue;
        }

        let process = processes.entry(pid).or_insert(ProcessUse {
            pid,
            memory_bytes: None,
        });
        if let Some(bytes) = resident_bytes(&fdinfo) {
            let total = process.memory_bytes.get_or_insert(0);
            *total = total.saturating_add(bytes);
        }
    }
    Some(processes.into_values().collect())
}

/// How much of the card's own memory a client uses.
fn resident_bytes(fdinfo: &str) -> Option<u64> {
    fdinfo
        .lines()
        .filter_map(parse_resident_line)
        .reduce(u64::saturating_add)
}

/// Returns the bytes of a line such as `drm-resident-vram0: 1024 KiB`.
fn parse_resident_line(line: &str) -> Option<u64> {
    let (key, value) = line.split_once(':')?;
    if !key.starts_with("drm-resident-vram") && !key.starts_with("drm-resident-local") {
        return None;
    }

    let value = value.trim();
    let (number, unit) = value.split_once(' ').unwrap_or((value, ""));
    let unit_bytes = match unit {
        "" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::open_files::OpenFiles;
    use crate::root::Root;
    use crate::root::tree::{Item, Tree};
    use crate::tests::inventory_of;

    /// The sample of a GPU with this product id and these files, whose DRM card is `card1`.
    fn sample_of(product: u16, effort: Effort, files: &[(&str, &str)]) -> Sample {
        let mut tree = Tree::default();
        for &(name, text) in files {
            tree.insert(&format!("/card/{name}"), Item::File(text.into()));
        }
        let root = Root::from(tree);
        let mut device = inventory_of("intel-xe").devices.remove(0);
        device.numbers.insert(Numbering::Card, 1);
        device.pci_id.as_mut().unwrap().device = product;

        let sampling = Sampling {
            root: &root,
            effort,
            probed: &[],
            open_files: &OpenFiles::default(),
        };
        sample(&sampling, &root.at("/card"), &device)
    }

    #[test]
    fn an_energy_counter_that_is_0_is_passed_over() {
        for (card, package, joules) in [
            ("7000000", "5000000", Some(7.0)),
            ("0", "5000000", Some(5.0)),
            ("0", "0", None),
        ] {
            let files = [
                ("hwmon/hwmon2/energy1_input", card),
                ("hwmon/hwmon2/energy2_input", package),
            ];
            let sample = sample_of(0xe20b, Effort::Full, &files);
            assert_eq!(sample.energy_joules, joules);
        }
    }

    #[test]
    fn an_old_i915_has_its_files_in_the_drm_card() {
        for (switch, idle_seconds) in [("1", Some(2.5)), ("0", None)] {
            let files = [
                ("drm/card1/gt_act_freq_mhz", "350"),
                ("drm/card1/power/rc6_residency_ms", "2500"),
                ("drm/card1/power/rc6_enable", switch),
            ];
            let sample = sample_of(0x9bc4, Effort::Full, &files);
            assert_eq!(sample.clock_mhz, Some(350));
            assert_eq!(sample.idle_seconds, idle_seconds);
        }
    }

    #[test]
    fn a_max_series_card_under_xe_tells_no_idle_time() {
        let files = [
            ("tile0/gt0/gtidle/idle_residency_ms", "4000"),
            ("tile0/gt0/freq0/act_freq", "1600"),
        ];
        let [arc, max] = [0xe20b, 0x0bd5].map(|id| sample_of(id, Effort::Full, &files));
        assert_eq!(arc.idle_seconds, Some(4.0));
        assert_eq!((max.idle_seconds, max.clock_mhz), (None, Some(1600)));
    }

    #[test]
    fn a_card_that_may_sleep_is_read_only_while_it_is_held_or_watched() {
        let files = [
            ("power/control", "auto"),
            ("tile0/gt0/freq0/act_freq", "1600"),
        ];
        let clocks =
            [Effort::Cheap, Effort::Held].map(|effort| sample_of(0xe20b, effort, &files).clock_mhz);
        assert_eq!(clocks, [None, Some(1600)]);
    }

    #[test]
    fn only_the_cards_own_memory_counts() {
        let fdinfo = "drm-resident-system:\t9 MiB\n\
                      drm-resident-vram0:\t2 KiB\n\
                      drm-resident-vram1:\t5\n\
                      drm-total-vram0:\t7 MiB\n";
        assert_eq!(resident_bytes(fdinfo), Some(2053));
        assert_eq!(resident_bytes("pos:\t0"), None);
    }
}
