//! Why one term of a request cannot be served.

use crate::model::family::{Kind, Vendor};
use crate::text;

#[derive(Debug, thiserror::Error)]
pub(super) enum Shortage {
    #[error("{0}")]
    NoneMatches(String),
    #[error("{0}")]
    TooFew(String),
    #[error("{0}")]
    GroupingRule(String),
    #[error("a {} cannot be shared: {why}", kind.noun())]
    Unshareable { kind: Kind, why: &'static str },
    #[error("only part of it is in the caller's scope")]
    PartlyInScope,
    #[error("it is not free")]
    NotFree,
    #[error(
        "one term cannot mix {}; name one, as in {example}",
        text::listed(vendors, "and")
    )]
    MixedVendors {
        vendors: Vec<Vendor>,
        example: String,
    },
    #[error("{free} of {usable} usable devices are free")]
    NotAllFree { free: usize, usable: usize },
    #[error("the devices' core count is unknown")]
    UnknownUnits,
    #[error("no device has {} free in a row", text::counted(*.0 as usize, "core"))]
    NoRunOfUnits(u32),
}
