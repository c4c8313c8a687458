//! A card's error counters: `ras/` under its PCI function (`Documentation/gpu/amdgpu/ras.rst`).
//! Only cards with ECC have that folder.
//!
//! Reading these files does not put off a card's sleep.

use crate::family::amd::bad_pages;
use crate::family::rules::unreadable;
use crate::model::device::Device;
use crate::model::fault::{Counts, Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::problem::{Problem, ProblemCode};
use crate::root::Entry;
use crate::text;

/// The name of the unretired pages among a fault's counts.
const BAD_PAGES: &str = "bad_pages";
/// Healthy memory has a few errors corrected over the months, and stays far below this.
const CORRECTED_MILLIONS_LIMIT: u64 = 10;

/// One block's counter file, which has the lines `ue: 0` and `ce: 0`, and on newer drivers `de: 0`.
/// During a reset, it has a sentence instead.
#[derive(Default)]
pub(super) struct BlockErrors {
    pub uncorrected: Option<u64>,
    pub corrected: Option<u64>,
    /// The uncorrectable errors that an MI300 has marked in its memory and that no program has
    /// read.
    pub deferred: Option<u64>,
}

/// What a register gives when the chip does not answer, at either of its widths.
const ALL_ONES: [u64; 2] = [u32::MAX as u64, u64::MAX];

impl BlockErrors {
    /// One query gives all of a block's counts, so one count of all ones leaves them all unknown.
    pub fn parse(contents: &str) -> Self {
        let counts = ["ue", "ce", "de"].map(|key| parse_count(contents, key));
        if counts
            .iter()
            .flatten()
            .any(|count| ALL_ONES.contains(count))
        {
            return Self::default();
        }

        let [uncorrected, corrected, deferred] = counts;
        Self {
            uncorrected,
            corrected,
            deferred,
        }
    }
}

fn parse_count(contents: &str, key: &str) -> Option<u64> {
    text::field(contents, ':', key)?.parse().ok()
}

/// The hardware block whose errors a file counts, or `None` for a file that is no counter. On an
/// MI300, newer drivers take the counts from ACA banks, and name the files after those.
pub(super) fn block_of<'a>(file: &'a Entry<'_>) -> Option<&'a str> {
    let name = file.name();
    name.strip_suffix("_err_count")
        .or_else(|| name.strip_prefix("aca_"))
}

/// Also replaces the card's warnings, unless its counters cannot be read.
pub(super) fn check(function: &Entry<'_>, card: &mut Device) -> Health {
    let folder = function.join("ras");
    let files = folder.list();
    if files.is_empty() {
        return match folder.list_error() {
            Some(error) => Health::unknown(format!("cannot list its RAS counters: {error}")),
            None => Health::healthy_with_zeroes(Vec::new()),
        };
    }

    // The driver would query the chip without waking it first.
    if is_suspended(function) {
        return Health::unchecked();
    }

    let mut findings = Findings::default();
    for file in &files {
        if let Some(block) = block_of(file) {
            findings.add_block(block, file);
        }
    }
    if let Some(count) = bad_pages::unretired(function, card) {
        findings.add_unretired_pages(count);
    }

    let warnings = findings.warnings();
    if findings.unknown.is_none() || !warnings.is_empty() {
        card.driver_warnings = warnings;
    }
    findings.into_health()
}

fn is_suspended(function: &Entry<'_>) -> bool {
    let status = function.join("power/runtime_status").text();
    status.is_some_and(|status| status.starts_with("suspend"))
}

/// What a card's files have said so far.
#[derive(Default)]
struct Findings {
    faults: Vec<String>,
    /// The counts behind the faults.
    counts: Counts,
    zeroes: Vec<String>,
    /// The health for a counter that cannot be read.
    unknown: Option<Health>,
    corrected: u64,
    has_deferred: bool,
}

impl Findings {
    fn add_block(&mut self, block: &str, file: &Entry<'_>) {
        let contents = file.read();
        let errors = BlockErrors::parse(contents.as_deref().unwrap_or_default());

        match errors.uncorrected {
            Some(0) => self.zeroes.push(block.to_owned()),
            Some(count) => {
                let noun = if count == 1 { "error" } else { "errors" };
                self.faults
                    .push(format!("{count} uncorrected {noun} in {block}"));
                self.counts.insert(block.to_owned(), count);
            }
            None => {
                let what = format!("its RAS counter for {block}");
                self.unknown = Some(unreadable(&what, &contents));
            }
        }
        if let Some(count) = errors.corrected {
            self.corrected = self.corrected.saturating_add(count);
        }
        if errors.deferred.is_some_and(|count| count > 0) {
            self.has_deferred = true;
        }
    }

    fn add_unretired_pages(&mut self, count: usize) {
        if count == 0 {
            self.zeroes.push(BAD_PAGES.to_owned());
            return;
        }
        let pages = text::counted(count, "bad page");
        self.faults
            .push(format!("{pages} that the driver could not retire"));
        self.counts.insert(BAD_PAGES.to_owned(), count as u64);
    }

    /// The messages have no counts, since each change of one would make a new inventory.
    fn warnings(&self) -> Vec<Problem> {
        let mut warnings = Vec::new();
        if self.has_deferred {
            warnings.push(Problem::warning(
                ProblemCode::Memory,
                "it has had uncorrectable errors that the driver has deferred (ecc_deferred)",
            ));
        }
        if self.corrected >= CORRECTED_MILLIONS_LIMIT * 1_000_000 {
            warnings.push(Problem::warning(
                ProblemCode::Memory,
                format!(
                    "it has corrected {CORRECTED_MILLIONS_LIMIT} million errors or more \
                     (ecc_corrected)"
                ),
            ));
        }
        warnings
    }

    /// A fault counts for more than an unreadable counter.
    fn into_health(self) -> Health {
        if !self.faults.is_empty() {
            let reason = format!("RAS: {}", self.faults.join(", "));
            let (code, remedy) = if self.counts.contains_key(BAD_PAGES) {
                (FaultCode::BadPages, Remedy::Replace)
            } else {
                (FaultCode::Ecc, Remedy::Reset)
            };
            let fault = Fault::new(code, remedy, reason, "the counters return to 0");
            return Health::faulty(fault.counted(self.counts));
        }
        match self.unknown {
            Some(unknown) => unknown,
            None => Health::healthy_with_zeroes(self.zeroes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::health::HealthState;
    use crate::root::Root;
    use crate::root::tree::{Item, Tree};
    use crate::tests::inventory_of;

    const PAGES: &str = "/card/ras/gpu_vram_bad_pages";
    const COUNTER: &str = "/card/ras/aca_umc";
    const FAILED_PAGES: &str = "0x00000011 : 0x00001000 : F\n\
                                0x00000012 : 0x00001000 : R\n\
                                0x00000013 : 0x00001000 : F\n";

    fn card() -> Device {
        inventory_of("mi300x").devices.remove(0)
    }

    fn check_files(card: &mut Device, files: &[(&str, &str)]) -> Health {
        let mut tree = Tree::default();
        for &(path, text) in files {
            tree.insert(path, Item::File(text.into()));
        }
        let root = Root::from(tree);
        bad_pages::note_driver_release(&root, card);
        check(&root.at("/card"), card)
    }

    #[test]
    fn a_failed_page_is_a_fault_only_from_a_driver_that_can_tell() {
        for (kernel, module, is_fault) in [
            ("6.1.0-37-amd64", None, false),
            ("6.9.12", None, false),
            ("", None, false),
            ("6.12.0", Some("6.7.0"), false),
            ("6.10-rc1", None, true),
            ("7.0.3", None, true),
            ("5.15.0-91-generic", Some("6.10.5"), true),
        ] {
            let mut card = card();
            card.vendor_facts.clear();
            card.driver_version = module.map(str::to_owned);
            let files = [
                (PAGES, FAILED_PAGES),
                ("/proc/sys/kernel/osrelease", kernel),
            ];
            let health = check_files(&mut card, &files);
            assert_eq!(!health.is_usable(), is_fault, "{kernel} {module:?}");
            assert_eq!(card.driver_warnings, []);
        }
    }

    #[test]
    fn failed_pages_are_counted_beside_uncorrected_errors() {
        let card = &mut card();
        let fault = check_files(card, &[(PAGES, FAILED_PAGES), (COUNTER, "ue: 1")]);
        assert_eq!(
            fault.reason.as_deref(),
            Some("RAS: 1 uncorrected error in umc, 2 bad pages that the driver could not retire")
        );
        assert_eq!(
            fault.counts,
            [("umc".to_owned(), 1), (BAD_PAGES.to_owned(), 2)].into()
        );

        assert!(!check_files(card, &[(COUNTER, "ue: 0")]).disproves(&fault.faults[0]));
        assert!(check_files(card, &[(PAGES, ""), (COUNTER, "ue: 0")]).disproves(&fault.faults[0]));
    }

    #[test]
    fn warnings_are_replaced_and_stay_alike_while_counters_grow() {
        let card = &mut card();
        check_files(card, &[(COUNTER, "ue: 0\nce: 5000\nde: 0\n")]);
        assert_eq!(card.driver_warnings, []);

        let health = check_files(card, &[(COUNTER, "ue: 0\nce: 10000000\nde: 1\n")]);
        assert_eq!(health.state, HealthState::Healthy);
        let warnings = card.driver_warnings.clone();
        assert_eq!(warnings.len(), 2);

        for text in ["ue: 0\nce: 9000000000\nde: 40\n", "Query inaccessible\n"] {
            check_files(card, &[(COUNTER, text)]);
            assert_eq!(card.driver_warnings, warnings);
        }
        check_files(card, &[(COUNTER, "ue: 0\nce: 0\nde: 0\n")]);
        assert_eq!(card.driver_warnings, []);
    }
}
