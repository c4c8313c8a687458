//! Selectors and requests: the words that people use for devices.

mod model;
pub(crate) mod request;
pub(crate) mod selector;
mod word;
