//! Finds the useful text in an error of the network libraries.

use std::error::Error;

/// The text of an error's innermost cause. tonic's own text is only "transport error".
pub(super) fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
