//! Runtime power management: `power/` under a PCI function.

use crate::root::Entry;

/// Whether the kernel suspends the function once it has been idle for some seconds. Each read of a
/// sensor starts that wait again. Reading this file does not.
pub(crate) fn may_sleep(function: &Entry<'_>) -> bool {
    function.join("power/control").text().as_deref() == Some("auto")
}

/// Whether the function's config space can be read without waking it.
pub(crate) fn is_awake(function: &Entry<'_>) -> bool {
    // A card that has failed to wake has the status `error`, and the kernel does not try again.
    let status = function.join("power/runtime_status").text();
    matches!(
        status.as_deref(),
        None | Some("active" | "unsupported" | "error")
    )
}
