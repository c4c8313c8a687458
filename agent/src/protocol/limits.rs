//! The bounds of times and texts in a request.

use std::time::Duration;

use crate::base::failure::{Code, Result};

/// The longest wait or TTL, so that no sum of times overflows.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);
/// The longest text of a request that the ledger stores.
pub const TEXT_LIMIT: usize = 256;
/// The most ranks of one launch on a node, and the most times that a request is counted to fit.
pub const MAX_RANKS: u32 = 1024;

/// Converts the seconds in a request's field to a time of at most [`FOREVER`].
pub fn seconds(field: &str, value: Option<f64>) -> Result<Option<Duration>> {
    let Some(value) = value else { return Ok(None) };
    match Duration::try_from_secs_f64(value.min(FOREVER.as_secs_f64())) {
        Ok(time) => Ok(Some(time)),
        Err(_) => Err(Code::Usage.because(format!("{field} must not be negative"))),
    }
}
