//! The forms that a gres.conf can have for devices that work in groups, and which of them an
//! existing file has.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::formats::slurm::conf::{GresConf, GresDevice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// The lines are in the order of the groups, and have nothing that steers Slurm. Every release
    /// then takes the first free devices, which are a group if all jobs are of one size.
    GroupOrder,
    /// `Cores=` and `Links=` describe the hardware.
    Hardware,
    /// `Links=` describes the groups. From 24.05, Slurm takes the least linked device first, so no
    /// new file gets this form.
    GroupLinks,
}

/// How much two files have in common. In the derived order, the fields count before their values,
/// and those before the order of the lines.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Similarity {
    /// How often `Cores=` or `Links=` is on a device's line in both files, or in neither.
    same_fields: usize,
    /// How many devices have the same value of `Links=`.
    same_links: usize,
    /// How many devices are in the same place.
    same_places: usize,
}

/// The place among `forms` of the text that is most like an existing gres.conf. The first one wins
/// a tie.
pub fn nearest_form(existing: &str, forms: &[&str]) -> Option<usize> {
    let existing = GresConf::parse(existing, &|_| None);
    (0..forms.len()).min_by_key(|&place| {
        let candidate = GresConf::parse(forms[place], &|_| None);
        Reverse(similarity(&existing.devices, &candidate.devices))
    })
}

fn similarity(existing: &[GresDevice], candidate: &[GresDevice]) -> Similarity {
    let mut similarity = Similarity::default();
    for (old_place, old) in existing.iter().enumerate() {
        let found = candidate
            .iter()
            .find_position(|new| new.files.first() == old.files.first());
        let Some((new_place, new)) = found else {
            continue;
        };

        if old.has_cores == new.has_cores {
            similarity.same_fields += 1;
        }
        if old.links.is_some() == new.links.is_some() {
            similarity.same_fields += 1;
        }
        if old.links == new.links {
            similarity.same_links += 1;
        }
        if old_place == new_place {
            similarity.same_places += 1;
        }
    }
    similarity
}
