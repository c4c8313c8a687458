//! What a self-test is asked to do, and what it finds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a test has measured, by names that end in their unit.
pub type Figures = BTreeMap<String, f64>;

/// The figure by which a test's speed is judged.
pub const SPEED: &str = "gb_per_second";
/// The most that the link or the memory could give.
pub const RATED_SPEED: &str = "rated_gb_per_second";

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TestLevel {
    #[default]
    Quick,
    Full,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BuiltInTest {
    Memory,
    Compute,
    Bandwidth,
    HostCopy,
    PeerCopy,
    Transfer,
    Datagrams,
    PeerTransfer,
}

/// A family's own tests.
#[derive(Clone, Copy, Debug)]
pub struct TestSuite {
    /// In the order in which they run.
    pub tests: &'static [BuiltInTest],
    pub library: TestLibrary,
}

/// The libraries through which devices are tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum TestLibrary {
    Cuda,
    Hip,
    Verbs,
}

/// Why a test has not passed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TestError {
    /// The device is at fault.
    Failed(String),
    /// The test could not be made, which says nothing of the device.
    Skipped(String),
    /// The device could not be reached or is in use, so a later try may get further.
    Unready(String),
}

pub type Tested<T = Figures> = Result<T, TestError>;

impl TestError {
    pub fn reason(&self) -> &str {
        match self {
            Self::Failed(reason) | Self::Skipped(reason) | Self::Unready(reason) => reason,
        }
    }
}

impl TestLevel {
    pub fn choose<T>(self, quick: T, full: T) -> T {
        match self {
            Self::Quick => quick,
            Self::Full => full,
        }
    }
}

impl BuiltInTest {
    /// Whether it runs between two devices.
    pub fn needs_peer(self) -> bool {
        matches!(self, Self::PeerCopy | Self::PeerTransfer)
    }

    /// Whether it times a link that devices share, so that they must take turns.
    pub fn runs_alone(self) -> bool {
        !matches!(self, Self::Memory | Self::Compute | Self::Datagrams)
    }
}
