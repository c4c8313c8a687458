//! The parts of NVML's report that tell of wear, and of what holds a job back. A count in them is
//! rounded or left out, because each change of the report causes a scan.

use serde::{Deserialize, Serialize};

/// What is known of a card's ECC errors, beyond its remapped rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Ecc {
    /// The corrected errors since the last reset, where they amount to a storm. Otherwise 0.
    pub storm: u64,
    /// The uncorrected SRAM errors since the last reset, on a card that remaps rows.
    pub sram_errors: u64,
    /// There were uncorrected errors since the last reset, which no remapped row explains.
    pub has_unplaced_errors: bool,
    pub is_over_sram_threshold: bool,
    /// The driver tells only root of the SRAM threshold, and has refused this process.
    pub is_sram_status_denied: bool,
    pub is_unrepairable: bool,
    pub channel_repair_pending: bool,
    pub tpc_repair_pending: bool,
}

/// Why a GPU's NVLink fabric works less well than it should.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FabricLimit {
    #[strum(to_string = "has degraded bandwidth")]
    Bandwidth,
    #[strum(to_string = "has limited capacity")]
    Capacity,
    #[strum(to_string = "is recovering from an error")]
    Recovery,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LinkError {
    #[strum(to_string = "flow control CRC errors")]
    FlitCrc,
    #[strum(to_string = "data CRC errors")]
    DataCrc,
    #[strum(to_string = "replays")]
    Replay,
    #[strum(to_string = "recoveries")]
    Recovery,
    #[strum(to_string = "symbol errors")]
    Symbol,
}

/// Memory that is in use, and that no listed process accounts for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Leak {
    /// `None` for a whole card.
    pub gpu_instance: Option<u32>,
    pub bytes: u64,
    /// The card does no work either, so that no hidden process explains the memory.
    pub is_certain: bool,
}

/// The generation of a card's PCIe link when the card was last busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BusyGeneration {
    pub generation: u32,
    pub best: u32,
    /// The card is busy now, and its link is below its best.
    pub is_slow_now: bool,
}

/// Rounds a count above 10 down to a power of ten.
pub(super) fn rounded(count: u64) -> u64 {
    if count < 10 {
        count
    } else {
        10_u64.pow(count.ilog10())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growing_count_seldom_changes() {
        let counts = [0, 9, 10, 99, 9_600_000_000];
        assert_eq!(counts.map(rounded), [0, 9, 10, 10, 1_000_000_000]);
    }
}
