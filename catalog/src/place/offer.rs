//! What placement may take of one device.

use std::ops::{BitAnd, BitOr, Sub};

use crate::model::device::Device;

/// A set of a device's units, with one bit for each. A device that has no units counts as one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Units(u64);

/// What one device offers to one caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The units that the caller could have if all were free and healthy.
    pub scope: Units,
    /// The units that are healthy, and have no holder with whom the caller cannot share them.
    pub free: Units,
    /// How many holders the device has now.
    pub load: u32,
    /// Higher for a device that was given a shared holder more recently. Of devices that are
    /// otherwise equal, the lowest goes first.
    pub recency: usize,
    /// The most holders that the device may have now.
    pub capacity: u32,
    /// The most holders that the device could have once the present ones are gone.
    pub ideal_capacity: u32,
    /// The caller already has this accelerator, so a request for NICs alone is served near it.
    pub is_callers: bool,
}

impl Units {
    pub const NONE: Self = Self(0);

    pub fn all(device: &Device) -> Self {
        Self::run(0, device.units.unwrap_or(1))
    }

    /// These units, or the whole device for `None`.
    pub fn of(device: &Device, indices: Option<&[u32]>) -> Self {
        let Some(indices) = indices else {
            return Self::all(device);
        };

        let mut units = Self::NONE;
        for &index in indices {
            units = units | Self::run(index, 1);
        }
        units & Self::all(device)
    }

    /// The `count` consecutive units that start at `first`.
    pub(super) fn run(first: u32, count: u32) -> Self {
        let lowest = !u64::MAX.unbounded_shl(count);
        Self(lowest.unbounded_shl(first))
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self & other == other
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(super) fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub(super) fn indices(self) -> Vec<u32> {
        (0..u64::BITS)
            .filter(|index| self.0 & (1 << index) != 0)
            .collect()
    }
}

impl BitAnd for Units {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Units {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Units {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Offer {
    /// An idle device, of which `scope` is on offer.
    pub fn idle(scope: Units) -> Self {
        Self {
            scope,
            free: scope,
            load: 0,
            recency: 0,
            capacity: u32::MAX,
            ideal_capacity: u32::MAX,
            is_callers: false,
        }
    }

    /// This offer as it would be if the device were free and healthy.
    pub(super) fn ideal(&self) -> Self {
        Self {
            free: self.scope,
            load: 0,
            capacity: self.ideal_capacity,
            ..*self
        }
    }

    /// The units that can be taken now.
    pub fn available(&self) -> Units {
        if self.load < self.capacity {
            self.free & self.scope
        } else {
            Units::NONE
        }
    }
}
