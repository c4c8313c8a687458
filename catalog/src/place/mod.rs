//! Placement: a pure function of the inventory, what is free and the request.

mod attempt;
mod core_quota;
mod cpus;
mod devices;
mod fabric;
mod gang;
mod groups;
mod nics;
pub(crate) mod offer;
pub(crate) mod outcome;
mod rule;
mod search;
mod shortage;
mod terms;
mod units;

pub use self::cpus::{Binding, RankSite, plan_cores};
pub use self::fabric::{lost_fabric, usual_nics};
pub use self::gang::{count_fits, place_bound_gang, place_gang, place_plan};
pub use self::offer::{Offer, Units};
pub use self::outcome::{Outlook, Placement, PlacementOptions, Refusal};
pub use self::rule::{broken_group, broken_rule};
pub use self::terms::place;
