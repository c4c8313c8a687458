//! Runtime power management: `power/` under a PCI function.

use crate::root::Entry;

/// Whether the kernel suspends the function once it has been idle for some seconds. Each read of a
/// sensor starts that wait again. Reading this file does not.
pub(crate) fn may_sleep(function: &Entry<'_>) -> bool {
    function.join("power/control").text().as_deref() == Some("auto")
}
