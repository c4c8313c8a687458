//! The product names of the cards that amdgpu does not name, from the system's databases.
//!
//! One PCI id often stands for several products. libdrm's list tells them apart by the revision,
//! and `pci.ids` names some boards. Where neither does, the name lists all of the products.

use std::cell::OnceCell;

use itertools::Itertools;

use crate::family::rules::Scan;
use crate::kernel::pci;
use crate::model::pci::PciId;
use crate::root::Root;
use crate::text;

/// Where the distributions and AMD's own packages keep libdrm's list.
const LIBDRM_PATHS: [&str; 2] = [
    "/opt/amdgpu/share/libdrm/amdgpu.ids",
    "/usr/share/libdrm/amdgpu.ids",
];
/// The most that is read of that list, which had 16 KiB in 2022.
const SIZE_LIMIT: usize = 1 << 20;

/// The databases, each of which is read only if a name is needed.
#[derive(Default)]
pub(super) struct Names {
    libdrm: OnceCell<String>,
}

impl Names {
    pub fn find(&self, scan: &Scan<'_>, function: &pci::Function<'_>) -> Option<String> {
        let id = function.id()?;
        let list = self.libdrm.get_or_init(|| read_libdrm(scan.root));
        if let Some(revision) = function.directory.join("revision").hex()
            && let Some(name) = find_in_libdrm(list, id.device, revision)
        {
            return Some(with_brand(name));
        }

        let entry = scan.pci.name(id)?;
        let products = products_in(&entry);
        if products.contains('/')
            && let Some(board) = board_id(function)
            && let Some(board_name) = scan.pci.names().find_board(id, board)
            && let Some(product) = product_of_board(products, board_name)
        {
            return Some(with_brand(&product));
        }
        Some(with_brand(products))
    }
}

fn read_libdrm(root: &Root) -> String {
    let mut lists = String::new();
    for path in LIBDRM_PATHS {
        if let Ok(bytes) = root.at(path).head(SIZE_LIMIT) {
            lists += &text::decode(&bytes);
            lists.push('\n');
        }
    }
    lists
}

/// A line has a device, a revision and a name. A name with no number, such as `AMD Radeon
/// Graphics`, tells less than `pci.ids` does.
fn find_in_libdrm(list: &str, device: u16, revision: u16) -> Option<&str> {
    for line in list.lines() {
        if let Some((its_device, its_revision, name)) =
            line.splitn(3, ',').map(str::trim).collect_tuple()
            && u16::from_str_radix(its_device, 16) == Ok(device)
            && u16::from_str_radix(its_revision, 16) == Ok(revision)
            && name.contains(|c: char| c.is_ascii_digit())
        {
            return Some(name);
        }
    }
    None
}

fn board_id(function: &pci::Function<'_>) -> Option<PciId> {
    Some(PciId {
        vendor: function.directory.join("subsystem_vendor").hex()?,
        device: function.directory.join("subsystem_device").hex()?,
    })
}

/// `pci.ids` names the chip, and then its products in brackets if it knows any.
fn products_in(entry: &str) -> &str {
    let in_brackets = entry
        .split_once('[')
        .and_then(|(_, rest)| rest.strip_suffix(']'));
    in_brackets.unwrap_or(entry)
}

/// The name as the driver would write it, with no spaces around the `/` of a list.
fn with_brand(name: &str) -> String {
    let name = name.strip_prefix("AMD ").unwrap_or(name);
    format!("AMD {}", name.split('/').map(str::trim).join("/"))
}

/// The one product of a list such as `Radeon RX 6800/6800 XT` that a board's name has in it.
fn product_of_board(products: &str, board: &str) -> Option<String> {
    if board.contains('/') {
        return None;
    }
    let (series, numbers) = products.split_at(products.find(|c: char| c.is_ascii_digit())?);
    if !series.ends_with(' ') {
        return None;
    }

    // A board of the 6800 XT also has the words of the 6800.
    let number = numbers
        .split('/')
        .map(str::trim)
        .filter(|number| text::has_words(board, &text::words(number).join("")))
        .max_by_key(|number| number.len())?;

    // An entry that starts with a word is of another series.
    if !number.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    Some(format!("{series}{number}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libdrm_tells_products_apart_by_their_revisions() {
        let list = "# a, b, c\n1.0.0\n70AB,\tC0,\tAMD Radeon RX 20 XT\n\
                    70AB,\tC1,\tAMD Radeon RX 20\n\
                    70AB,\tC2,\tAMD Radeon Graphics\n";
        assert_eq!(
            [0xc0, 0xc1, 0xc2, 0xc3].map(|revision| find_in_libdrm(list, 0x70ab, revision)),
            [
                Some("AMD Radeon RX 20 XT"),
                Some("AMD Radeon RX 20"),
                None,
                None
            ]
        );
    }

    #[test]
    fn the_products_are_what_is_in_brackets() {
        for (entry, name) in [
            ("Chip 1 [Radeon Pro W20]", "AMD Radeon Pro W20"),
            ("Chip 1 [AMD Radeon PRO V20]", "AMD Radeon PRO V20"),
            ("Chip 1 [Radeon RX 20 / 30]", "AMD Radeon RX 20/30"),
            ("Chip1", "AMD Chip1"),
        ] {
            assert_eq!(with_brand(products_in(entry)), name);
        }
    }

    #[test]
    fn a_board_picks_a_product_only_if_it_names_one() {
        let products = "Radeon RX 20/20 XT / 20 XTX/20M / PRO W20";
        for (board, product) in [
            ("Maker RX 20 OC", Some("Radeon RX 20")),
            ("Maker RX 20XT 16GB", Some("Radeon RX 20 XT")),
            ("Chip [Maker RX 20 XTX]", Some("Radeon RX 20 XTX")),
            ("RX 20 XT / RX 20 XTX", None),
            ("Maker PRO W20", None),
            ("Maker 200", None),
        ] {
            assert_eq!(product_of_board(products, board).as_deref(), product);
        }
    }
}
