//! Decodes `gpu_metrics`, the binary table of `kgd_pp_interface.h` in the driver's source.
//!
//! Revisions 1.3 to 1.8 have fixed offsets, and 1.9 is a list of tagged values. The driver writes
//! all ones where it has no value.

use crate::model::sample::Throttle;

/// The unit of an Instinct card's energy counter.
const JOULES_PER_STEP: f64 = 15.259e-6;
const XGMI_LINKS: usize = 8;

// The ids of revision 1.9's values.
const ENERGY_ID: u64 = 7;
const FIRST_RESIDENCY_ID: u64 = 10;
const RECEIVED_ID: u64 = 29;
const SENT_ID: u64 = 30;

/// The counters of the time spent throttled, in the order of both their offsets and their ids.
pub(super) const RESIDENCIES: [(&str, Throttle); 5] = [
    ("prochot", Throttle::Hardware),
    ("ppt", Throttle::Power),
    ("socket_thm", Throttle::Thermal),
    ("vr_thm", Throttle::Thermal),
    ("hbm_thm", Throttle::Thermal),
];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Metrics {
    pub energy_joules: Option<f64>,
    pub received_bytes: Option<u64>,
    pub sent_bytes: Option<u64>,
    /// Only revision 1.3 has these bits, and the hotspot is read only beside them.
    pub throttle_bits: Option<u64>,
    pub hotspot_celsius: Option<f64>,
    /// The value of each of [`RESIDENCIES`], from revision 1.6 on.
    pub residencies: [Option<u64>; RESIDENCIES.len()],
}

/// The offsets of the values in one of the revisions 1.4 to 1.8.
struct Layout {
    energy: usize,
    residencies: Option<usize>,
    /// The table has each link's received kilobytes here, and then each link's sent kilobytes.
    link_traffic: usize,
}

impl Layout {
    fn of(revision: u8) -> Option<Self> {
        let (energy, residencies, link_traffic) = match revision {
            4 => (24, None, 104),
            5 => (88, None, 176),
            6 => (16, Some(36), 128),
            7 | 8 => (24, Some(44), 136),
            _ => return None,
        };
        Some(Self {
            energy,
            residencies,
            link_traffic,
        })
    }
}

impl Metrics {
    /// Gives `None` for an unknown revision, and for a table that is shorter than its header says
    /// or than its revision needs.
    pub fn decode(file: &[u8], is_instinct: bool) -> Option<Self> {
        let &[size_low, size_high, 1, revision] = file.first_chunk()? else {
            return None;
        };
        let table = file.get(..usize::from(u16::from_le_bytes([size_low, size_high])))?;
        match revision {
            3 => Self::decode_revision_3(table, is_instinct),
            9 => Self::decode_tagged(table),
            _ => Self::decode_fixed(table, &Layout::of(revision)?),
        }
    }

    /// Radeons share this revision with the MI100 and MI200, but count energy in other steps, which
    /// are not published.
    fn decode_revision_3(table: &[u8], is_instinct: bool) -> Option<Self> {
        let energy = joules(table.get(24..32)?);
        Some(Self {
            energy_joules: if is_instinct { energy } else { None },
            throttle_bits: number(table.get(112..120)?),
            hotspot_celsius: number(table.get(6..8)?).map(|celsius| celsius as f64),
            ..Self::default()
        })
    }

    fn decode_fixed(table: &[u8], layout: &Layout) -> Option<Self> {
        let length = XGMI_LINKS * size_of::<u64>();
        let traffic = table.get(layout.link_traffic..)?.get(..2 * length)?;
        let (received, sent) = traffic.split_at(length);
        let mut metrics = Self {
            energy_joules: joules(table.get(layout.energy..)?.get(..size_of::<u64>())?),
            received_bytes: traffic_bytes(received, size_of::<u64>()),
            sent_bytes: traffic_bytes(sent, size_of::<u64>()),
            ..Self::default()
        };

        if let Some(offset) = layout.residencies {
            let counters = table.get(offset..)?.chunks_exact(size_of::<u32>());
            for (residency, counter) in metrics.residencies.iter_mut().zip(counters) {
                *residency = number(counter);
            }
        }
        Some(metrics)
    }

    /// The header is followed by the number of entries. Each entry is a tag and its values, with no
    /// padding.
    fn decode_tagged(table: &[u8]) -> Option<Self> {
        let (count, mut rest) = table.get(4..)?.split_first_chunk()?;
        let mut metrics = Self::default();
        for _ in 0..u32::from_le_bytes(*count) {
            let (tag, after_tag) = rest.split_first_chunk()?;
            let tag = Tag::parse(u64::from_le_bytes(*tag))?;
            let (values, after_values) = after_tag.split_at_checked(tag.width * tag.count)?;
            metrics.take_tagged(&tag, values);
            rest = after_values;
        }
        Some(metrics)
    }

    fn take_tagged(&mut self, tag: &Tag, values: &[u8]) {
        let Some(first) = values.get(..tag.width) else {
            return;
        };
        match tag.id {
            ENERGY_ID => self.energy_joules = joules(first),
            RECEIVED_ID => self.received_bytes = traffic_bytes(values, tag.width),
            SENT_ID => self.sent_bytes = traffic_bytes(values, tag.width),
            _ => {
                for (id, residency) in (FIRST_RESIDENCY_ID..).zip(&mut self.residencies) {
                    if id == tag.id {
                        *residency = number(first);
                    }
                }
            }
        }
    }
}

/// What an entry of revision 1.9 holds: `count` values of `width` bytes each.
struct Tag {
    id: u64,
    width: usize,
    count: usize,
}

impl Tag {
    /// Gives `None` for an unknown type, which hides where the next entry starts.
    fn parse(bits: u64) -> Option<Self> {
        let width = match (bits >> 20) & 0xf {
            0 | 1 => 1,
            2 | 3 => 2,
            4 | 5 => 4,
            6 | 7 => 8,
            _ => return None,
        };
        Some(Self {
            id: (bits >> 10) & 0x3ff,
            width,
            count: usize::try_from(bits & 0x3ff).ok()?,
        })
    }
}

/// A little-endian number of up to 8 bytes, unless it is all ones.
fn number(bytes: &[u8]) -> Option<u64> {
    if bytes.iter().all(|&byte| byte == u8::MAX) {
        return None;
    }
    let mut value = 0;
    for &byte in bytes.iter().rev() {
        value = (value << 8) | u64::from(byte);
    }
    Some(value)
}

/// A chip that has no energy counter leaves it at 0.
fn joules(counter: &[u8]) -> Option<f64> {
    let steps = number(counter).filter(|&steps| steps > 0)?;
    Some(steps as f64 * JOULES_PER_STEP)
}

/// Adds up the counters of all links, each of which is in kilobytes.
fn traffic_bytes(counters: &[u8], width: usize) -> Option<u64> {
    let kilobytes = counters
        .chunks_exact(width)
        .filter_map(number)
        .reduce(u64::saturating_add)?;
    kilobytes.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS_PER_JOULE: u64 = 1 << 16;

    /// A table that has only these 64-bit values, each given with its offset.
    fn table(revision: u8, size: u16, values: &[(usize, u64)]) -> Vec<u8> {
        let mut table = vec![0xff; size.into()];
        table[..2].copy_from_slice(&size.to_le_bytes());
        table[2..4].copy_from_slice(&[1, revision]);
        for &(offset, value) in values {
            table[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
        }
        table
    }

    /// A table of revision 1.9. Each entry is given as its id, its type and its values.
    fn tagged(entries: &[(u64, u64, &[u64])]) -> Vec<u8> {
        let mut table = vec![0, 0, 1, 9];
        table.extend(u32::try_from(entries.len()).unwrap().to_le_bytes());
        for &(id, kind, values) in entries {
            let tag = (9 << 24) | (kind << 20) | (id << 10) | values.len() as u64;
            table.extend(tag.to_le_bytes());
            for value in values {
                table.extend(&value.to_le_bytes()[..1 << (kind / 2 % 4)]);
            }
        }
        let size = u16::try_from(table.len()).unwrap();
        table[..2].copy_from_slice(&size.to_le_bytes());
        table
    }

    fn totals(metrics: &Metrics) -> (Option<f64>, Option<u64>, Option<u64>) {
        let energy = metrics.energy_joules.map(f64::round);
        (energy, metrics.received_bytes, metrics.sent_bytes)
    }

    #[test]
    fn each_fixed_revision_has_energy_and_traffic() {
        for (revision, size, energy, received, sent) in [
            (4, 288, 24, 104, 168),
            (5, 360, 88, 176, 240),
            (6, 1664, 16, 128, 192),
            (7, 2208, 24, 136, 200),
            (8, 3872, 24, 136, 200),
        ] {
            let values = [
                (energy, 50 * STEPS_PER_JOULE),
                (received, 1),
                (received + 56, 2),
                (sent + 56, 5),
            ];
            let metrics = Metrics::decode(&table(revision, size, &values), true).unwrap();
            assert_eq!(totals(&metrics), (Some(50.0), Some(3072), Some(5120)));
            assert_eq!(metrics.residencies, [None; 5], "1.{revision}");
        }
    }

    #[test]
    fn residencies_follow_the_cycle_counter() {
        for (revision, cycles) in [(6, 32), (7, 40), (8, 40)] {
            let values = [(cycles, (1 << 32) | 99), (cycles + 16, (5 << 32) | 4)];
            let metrics = Metrics::decode(&table(revision, 1664, &values), true).unwrap();
            assert_eq!(metrics.residencies, [Some(1), None, None, Some(4), Some(5)]);
        }
    }

    #[test]
    fn a_radeons_energy_has_no_known_unit() {
        let table = table(3, 120, &[(24, STEPS_PER_JOULE)]);
        let energies = [true, false].map(|is_instinct| {
            let metrics = Metrics::decode(&table, is_instinct).unwrap();
            metrics.energy_joules.map(f64::round)
        });
        assert_eq!(energies, [Some(1.0), None]);
    }

    #[test]
    fn tagged_values_are_found_in_any_order_and_width() {
        let table = tagged(&[
            (0, 2, &[61]),
            (30, 6, &[u64::MAX, 4, 1]),
            (700, 0, &[1, 2, 3]),
            (11, 4, &[12]),
            (12, 4, &[u64::MAX]),
            (13, 4, &[]),
            (14, 6, &[1 << 40]),
            (7, 6, &[8 * STEPS_PER_JOULE]),
            (29, 6, &[2]),
        ]);
        let metrics = Metrics::decode(&table, true).unwrap();
        assert_eq!(totals(&metrics), (Some(8.0), Some(2048), Some(5120)));
        assert_eq!(
            metrics.residencies,
            [None, Some(12), None, None, Some(1 << 40)]
        );
    }

    #[test]
    fn a_short_or_unknown_table_is_refused() {
        let mut of_an_apu = table(3, 120, &[]);
        of_an_apu[2] = 2;
        let mut with_too_few_entries = tagged(&[(7, 6, &[1])]);
        with_too_few_entries[4] = 2;

        for refused in [
            Vec::new(),
            of_an_apu,
            with_too_few_entries,
            tagged(&[(7, 6, &[1]), (1, 8, &[1])]),
            table(2, 120, &[(24, 1)]),
            table(10, 4000, &[(24, 1)]),
            table(3, 112, &[(24, 1)]),
            table(7, 256, &[(24, 1)]),
            table(7, 2208, &[(24, 1)])[..1000].to_vec(),
        ] {
            assert_eq!(Metrics::decode(&refused, true), None, "{refused:?}");
        }
    }
}
