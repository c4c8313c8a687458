//! The pages of a card's memory that the driver has found bad: `ras/gpu_vram_bad_pages`.
//!
//! Before Linux 6.10, the driver looks a page up by the wrong address, and so lists one that it has
//! retired as one that it has failed to retire.

use crate::model::device::Device;
use crate::model::problem::Problem;
use crate::root::{Entry, Root};
use crate::text;

const FIRST_TRUTHFUL_RELEASE: (u32, u32) = (6, 10);
/// The vendor fact that has the release of Linux from which a card's driver comes.
const DRIVER_RELEASE: &str = "driver-release";

/// Only AMD's own builds of the driver have a version, which is that of the Linux they come from.
pub(super) fn note_driver_release(root: &Root, card: &mut Device) {
    let release = match &card.driver_version {
        Some(version) => Some(version.clone()),
        None => root.proc("sys/kernel/osrelease").text(),
    };
    card.set_vendor_fact(DRIVER_RELEASE, release);
}

/// How many pages the driver is known to have failed to retire. `None` if the list cannot be read.
pub(super) fn unretired(function: &Entry<'_>, card: &Device) -> Option<usize> {
    let count = listed_as_failed(function)?;
    if count > 0 && !is_truthful(card) {
        return Some(0);
    }
    Some(count)
}

/// A note on the pages of which this driver cannot tell whether it has retired them.
pub(super) fn doubt(function: &Entry<'_>, card: &Device) -> Option<Problem> {
    let count = listed_as_failed(function)?;
    if count == 0 || is_truthful(card) {
        return None;
    }
    Some(Problem::note(
        format!(
            "it has {}, and this driver does not tell whether a page is retired",
            text::counted(count, "bad page")
        ),
        "the page most likely is; the amdgpu of Linux 6.10 or later tells",
    ))
}

/// A page's line is like `0x00000001 : 0x00001000 : R`. The letter stands for reserved, pending or
/// failed.
fn listed_as_failed(function: &Entry<'_>) -> Option<usize> {
    let pages = function.join("ras/gpu_vram_bad_pages").contents().ok()?;
    let failed = pages
        .lines()
        .filter(|page| page.trim_end().ends_with(": F"));
    Some(failed.count())
}

fn is_truthful(card: &Device) -> bool {
    card.vendor_fact(DRIVER_RELEASE)
        .as_deref()
        .and_then(major_and_minor)
        .is_some_and(|release| release >= FIRST_TRUTHFUL_RELEASE)
}

/// The first two numbers of a release such as `6.8.0-45-generic`.
fn major_and_minor(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
