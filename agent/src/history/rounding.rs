//! Keeps the figures of records and reports short.

pub(super) fn to_thousandths(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

pub(super) fn to_tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
