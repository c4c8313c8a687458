//! What the devices are doing. Samples are taken on their own timer, and are never part of the
//! inventory.

pub mod interval;
pub mod overdue;
pub mod readings;
pub mod source;
