//! The name under which devagent is known to Kubernetes and to container engines.

/// The domain of labels, CDI kinds and the DRA driver.
pub(crate) const DOMAIN: &str = "devagent.io";

pub(crate) const SUMMARY_ANNOTATION: &str = "devagent.io/summary";
pub(crate) const CORDON_ANNOTATION: &str = "devagent.io/cordon";
pub(crate) const FORGET_ANNOTATION: &str = "devagent.io/forget";
/// Names the boot that a repair asks the cloud to end.
pub(crate) const REBOOT_ANNOTATION: &str = "devagent.io/reboot";
/// The key of the taint that a Node has during its turn to be repaired.
pub(crate) const REPAIR_TAINT: &str = "devagent.io/repairing";
/// Lists what a Node has for as long as its agent runs: resources, or the DRA driver.
pub(crate) const OFFERS_ANNOTATION: &str = "devagent.io/offers";
/// Lists the vendors' labels that devagent has written, so that it removes no other labeller's.
pub(crate) const LABELS_ANNOTATION: &str = "devagent.io/vendor-labels";
