//! The names of our devices in a ResourceSlice. They are the ids of tokens with another separator,
//! since a name must be a DNS label.

use crate::kubernetes::kubelet::allocation::{SUFFIX_SEPARATOR, parse_unit};

/// This stands between a device's id and the suffix of a slot or a unit. No device's id has it.
pub(crate) const SEPARATOR: &str = "--";

pub(crate) fn to_token_id(name: &str) -> String {
    name.replace(SEPARATOR, SUFFIX_SEPARATOR)
}

pub(crate) fn from_token_id(id: &str) -> String {
    id.replace(SUFFIX_SEPARATOR, SEPARATOR)
}

pub(crate) fn device_id(name: &str) -> &str {
    name.split(SEPARATOR).next().unwrap_or_default()
}

pub(crate) fn unit(name: &str) -> Option<u32> {
    let (_, suffix) = name.split_once(SEPARATOR)?;
    parse_unit(suffix)
}
