//! The capabilities in a function's config space (`include/uapi/linux/pci_regs.h`).
//!
//! Without `CAP_SYS_ADMIN` the file ends after 64 bytes, before any capability. Each word is a read
//! of the hardware, so only the links of a list are read, and never the whole file.

use crate::kernel::power::is_awake;
use crate::root::Entry;

const STATUS: usize = 0x06;
const STATUS_HAS_CAPABILITIES: u16 = 0x10;
const FIRST_CAPABILITY_POINTER: usize = 0x34;
const END_OF_HEADER: usize = 0x40;
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
/// A list that is longer than this has a loop.
const MAX_CAPABILITIES: usize = 64;

const EXPRESS: u8 = 0x10;
const EXPRESS_DEVICE_CONTROL: usize = 8;

const ACS: u32 = 0x0d;
const ACS_CONTROL: usize = 6;
const ACS_REQUEST_REDIRECT: u16 = 0x04;
const ACS_COMPLETION_REDIRECT: u16 = 0x08;
const ACS_EGRESS_CONTROL: u16 = 0x20;

/// Whether a bridge's Access Control Services send the traffic between peers up to the root.
pub(crate) fn redirects_peers(bridge: &Entry<'_>) -> Option<bool> {
    if !is_awake(bridge) {
        return None;
    }

    let config = bridge.join("config");
    let mut offset = FIRST_EXTENDED_CAPABILITY;
    for _ in 0..MAX_CAPABILITIES {
        let header = u32::from_le_bytes(config.bytes_at(offset)?);
        if header == u32::MAX {
            return None;
        }
        if header & 0xffff == ACS {
            let redirects = ACS_REQUEST_REDIRECT | ACS_COMPLETION_REDIRECT | ACS_EGRESS_CONTROL;
            return Some(word(&config, offset + ACS_CONTROL)? & redirects != 0);
        }

        offset = (header >> 20) as usize & !3;
        if offset < FIRST_EXTENDED_CAPABILITY {
            return Some(false);
        }
    }
    None
}

/// The most that a function asks for in one read, which `lspci` calls MaxReadReq.
pub(crate) fn read_request_bytes(function: &Entry<'_>) -> Option<u32> {
    let config = function.join("config");
    if !is_awake(function) || word(&config, STATUS)? & STATUS_HAS_CAPABILITIES == 0 {
        return None;
    }

    let [mut pointer] = config.bytes_at(FIRST_CAPABILITY_POINTER)?;
    for _ in 0..MAX_CAPABILITIES {
        let offset = usize::from(pointer) & !3;
        if offset < END_OF_HEADER {
            return None;
        }
        let [id, next] = config.bytes_at(offset)?;
        if id == EXPRESS {
            let exponent = (word(&config, offset + EXPRESS_DEVICE_CONTROL)? >> 12) & 7;
            // The two highest values are reserved.
            return (exponent <= 5).then(|| 128 << exponent);
        }
        pointer = next;
    }
    None
}

/// A read that nothing answers gives all ones.
fn word(config: &Entry<'_>, offset: usize) -> Option<u16> {
    let word = u16::from_le_bytes(config.bytes_at(offset)?);
    (word != u16::MAX).then_some(word)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::Root;
    use crate::root::tree::{Item, Tree};

    /// A function at `/f` whose config space has this length, and these bytes at these offsets.
    fn function(length: usize, parts: &[(usize, &[u8])], status: &str) -> Root {
        let mut config = vec![0; 4096];
        for (offset, bytes) in parts {
            config[*offset..offset + bytes.len()].copy_from_slice(bytes);
        }
        config.truncate(length);

        let mut tree = Tree::default();
        tree.insert("/f/config", Item::File(config));
        tree.insert("/f/power/runtime_status", Item::File(status.into()));
        tree.into()
    }

    /// ACS comes second in the list, after AER.
    fn redirects(length: usize, control: u8, status: &str) -> Option<bool> {
        let parts: [(usize, &[u8]); 2] = [
            (0x100, &[0x01, 0, 0x82, 0x14]),
            (0x148, &[0x0d, 0, 1, 0, 0x5f, 0, control, 0]),
        ];
        redirects_peers(&function(length, &parts, status).at("/f"))
    }

    #[test]
    fn only_the_bits_that_redirect_count() {
        let found = [0x1d, 0x04, 0x08, 0x20, 0x11, 0].map(|bits| redirects(4096, bits, "active"));
        assert_eq!(found, [true, true, true, true, false, false].map(Some));
        let without_acs = function(4096, &[], "active");
        assert_eq!(redirects_peers(&without_acs.at("/f")), Some(false));
    }

    #[test]
    fn a_short_sleeping_silent_or_looping_config_space_is_unknown() {
        assert_eq!(redirects(64, 0x1d, "active"), None);
        assert_eq!(redirects(4096, 0x1d, "suspended"), None);
        for header in [[0xff; 4], [0x01, 0, 0x01, 0x10]] {
            let root = function(4096, &[(0x100, &header)], "active");
            assert_eq!(redirects_peers(&root.at("/f")), None);
        }
    }

    #[test]
    fn the_read_request_size_is_found_behind_another_capability() {
        let parts: [(usize, &[u8]); 5] = [
            (0x06, &[0x10]),
            (0x34, &[0x48]),
            (0x48, &[0x03, 0x60]),
            (0x60, &[0x10, 0]),
            (0x68, &[0x3f, 0x59]),
        ];
        let sizes = [256, 64]
            .map(|length| read_request_bytes(&function(length, &parts, "active").at("/f")));
        assert_eq!(sizes, [Some(4096), None]);
    }
}
