//! What both a format and a Kubernetes service use.

pub(crate) mod bundle;
pub(crate) mod cdi;
pub(crate) mod domain;
pub(crate) mod grouping;
pub(crate) mod labels;
pub(crate) mod resources;
pub(crate) mod summary;
pub mod turns;
