//! What the PCI device id of an Intel GPU tells.

pub(super) fn is_discrete_card(product: u16) -> bool {
    is_max_series(product) || matches!(product, 0x4905..=0x4909 | 0x5690..=0x56c2 | 0xe200..=0xe2ff)
}

/// Whether it is a Data Center GPU Max.
pub(super) fn is_max_series(product: u16) -> bool {
    matches!(product, 0x0b69 | 0x0b6e | 0x0bd0..=0x0bdb)
}

/// The driver does not give a card's name.
pub(super) fn product_name(product: u16) -> Option<&'static str> {
    Some(match product {
        0x0bd5 | 0x0bd6 => "Data Center GPU Max 1550",
        0x0b69 => "Data Center GPU Max 1450",
        0x0bd7 | 0x0bd8 => "Data Center GPU Max 1350",
        0x0bd9..=0x0bdb => "Data Center GPU Max 1100",
        0x56a5 => "Arc A380",
        0x56a6 => "Arc A310",
        0x56a0 => "Arc A770",
        0x56c0 => "Data Center GPU Flex 170",
        0x56c1 => "Data Center GPU Flex 140",
        0xe20b => "Arc B580",
        0xe20c => "Arc B570",
        0xe211 => "Arc Pro B60",
        0xe212 => "Arc Pro B50",
        _ => return None,
    })
}
