//! Ids for leases, tokens and places in the queue.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::base::process;

/// Ten random hex digits. They come from the clock if the kernel gives no random bytes.
pub fn new_id() -> String {
    let mut bytes = [0_u8; 5];
    if getrandom(&mut bytes, GetRandomFlags::empty()).is_err() {
        bytes.copy_from_slice(&process::uptime().as_nanos().to_le_bytes()[..5]);
    }
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
