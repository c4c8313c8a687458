//! PCI addresses and ids.

use std::fmt;
use std::str::FromStr;

use crate::text::serde_as_text;

/// An address such as `0000:3b:00.0`. Domains can be wider than 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    pub(crate) domain: u32,
    pub(crate) bus: u8,
    pub(crate) slot: u8,
    pub(crate) function: u8,
}

/// A vendor and device id, `10de:2330`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciId {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("not a PCI address or id")]
pub struct NotPci;

fn parse_hex<T: TryFrom<u32>>(text: &str) -> Result<T, NotPci> {
    // `from_str_radix` would accept a sign.
    if text.starts_with('+') {
        return Err(NotPci);
    }
    let value = u32::from_str_radix(text, 16).map_err(|_| NotPci)?;
    T::try_from(value).map_err(|_| NotPci)
}

impl FromStr for PciAddress {
    type Err = NotPci;

    /// The domain is optional, and case and leading zeros do not matter: NVML writes
    /// `00000000:3B:00.0`.
    fn from_str(text: &str) -> Result<Self, NotPci> {
        let (rest, function) = text.split_once('.').ok_or(NotPci)?;
        let (rest, slot) = rest.rsplit_once(':').ok_or(NotPci)?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));

        let address = Self {
            domain: parse_hex(domain)?,
            bus: parse_hex(bus)?,
            slot: parse_hex(slot)?,
            function: parse_hex(function)?,
        };
        if address.slot >= 32 || address.function >= 8 {
            return Err(NotPci);
        }
        Ok(address)
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.slot, self.function
        )
    }
}

impl FromStr for PciId {
    type Err = NotPci;

    fn from_str(text: &str) -> Result<Self, NotPci> {
        let (vendor, device) = text.split_once(':').ok_or(NotPci)?;
        Ok(Self {
            vendor: parse_hex(vendor)?,
            device: parse_hex(device)?,
        })
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

serde_as_text!(PciAddress);
serde_as_text!(PciId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_one_address() {
        for text in ["0000:3b:00.0", "3b:00.0", "00000000:3B:00.0"] {
            assert_eq!(
                text.parse::<PciAddress>().unwrap().to_string(),
                "0000:3b:00.0"
            );
        }
        assert_eq!(
            "10000:01:00.0".parse::<PciAddress>().unwrap().domain,
            0x10000
        );
        assert!("FFFFFFFF:FF:FF.0".parse::<PciAddress>().is_err());
    }
}
