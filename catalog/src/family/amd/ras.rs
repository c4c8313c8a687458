//! A card's error counters: `ras/` under its PCI function (`Documentation/gpu/amdgpu/ras.rst`).
//! Only cards with ECC have that folder.

use crate::family::rules::unreadable;
use crate::model::health::{Counts, Health};
use crate::root::Entry;
use crate::text;

pub(super) fn check(function: &Entry<'_>) -> Health {
    let folder = function.join("ras");
    let files = folder.list();
    if files.is_empty() {
        return match folder.list_error() {
            Some(error) => Health::unknown(format!("cannot list its RAS counters: {error}")),
            None => Health::healthy_with_zeroes(Vec::new()),
        };
    }

    // Reading any of the files would wake the card.
    if is_suspended(function) {
        return Health::unchecked();
    }
    if has_unretired_page(&folder) {
        return Health::unhealthy(
            "the driver could not retire a bad page of its memory",
            "the page is retired",
        );
    }
    check_counters(&files)
}

/// The hardware block whose errors a file counts, or `None` for a file that is no counter. On an
/// MI300, newer drivers take the counts from ACA banks, and name the files after those.
pub(super) fn block_of<'a>(file: &'a Entry<'_>) -> Option<&'a str> {
    let name = file.name();
    name.strip_suffix("_err_count")
        .or_else(|| name.strip_prefix("aca_"))
}

fn is_suspended(function: &Entry<'_>) -> bool {
    let status = function.join("power/runtime_status").text();
    status.is_some_and(|status| status.starts_with("suspend"))
}

/// A page's line is like `0x00000001 : 0x00001000 : R`. The letter stands for reserved, pending or
/// failed.
fn has_unretired_page(folder: &Entry<'_>) -> bool {
    let Ok(pages) = folder.join("gpu_vram_bad_pages").contents() else {
        return false;
    };
    pages.lines().any(|page| page.trim_end().ends_with(": F"))
}

/// An uncorrected error in one block counts for more than another block's unreadable counter.
fn check_counters(files: &[Entry<'_>]) -> Health {
    let mut errors = Vec::new();
    let mut counts = Counts::new();
    let mut blocks_at_zero = Vec::new();
    let mut unknown = None;

    for file in files {
        let Some(block) = block_of(file) else {
            continue;
        };
        let contents = file.read();
        let count = match &contents {
            Ok(contents) => parse_uncorrected(contents),
            Err(_) => None,
        };

        match count {
            Some(0) => blocks_at_zero.push(block.to_owned()),
            Some(count) => {
                errors.push(format!(
                    "{} in {block}",
                    text::counted(count, "uncorrected error")
                ));
                counts.insert(block.to_owned(), count as u64);
            }
            None => {
                unknown = Some(unreadable(
                    &format!("its RAS counter for {block}"),
                    &contents,
                ))
            }
        }
    }

    if !errors.is_empty() {
        let reason = format!("RAS: {}", errors.join(", "));
        return Health::counted(reason, "the counters return to 0", counts);
    }
    unknown.unwrap_or_else(|| Health::healthy_with_zeroes(blocks_at_zero))
}

/// A counter's file has the lines `ue: 0` and `ce: 0`. During a reset, it has a sentence instead.
fn parse_uncorrected(contents: &str) -> Option<usize> {
    text::field(contents, ':', "ue")?.parse().ok()
}
