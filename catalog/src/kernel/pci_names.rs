//! The names in the system's `pci.ids`, for devices that no driver names.

use std::collections::BTreeMap;

use crate::model::pci::PciId;
use crate::root::Root;
use crate::text;

/// Where Red Hat's family, Debian's and SUSE keep the file.
pub(crate) const PATHS: [&str; 3] = [
    "/usr/share/hwdata/pci.ids",
    "/usr/share/misc/pci.ids",
    "/usr/share/pci.ids",
];
/// The most that is read of the file, which had 1.5 MiB in 2026.
const SIZE_LIMIT: usize = 8 << 20;

/// The file's text. A vendor's line is followed by its devices behind one tab, and their boards
/// behind two.
pub(crate) struct PciNames(String);

impl PciNames {
    /// Reads the first of the files that can be read. If there is none, no device has a name.
    pub fn read(root: &Root) -> Self {
        for path in PATHS {
            if let Ok(bytes) = root.at(path).head(SIZE_LIMIT) {
                return Self(text::decode(&bytes));
            }
        }
        Self(String::new())
    }

    pub fn find(&self, id: PciId) -> Option<String> {
        let (name, _) = self.entry(id)?;
        Some(name.to_owned())
    }

    /// The name of a board that is built with this device. `board` is its subsystem id.
    pub fn find_board(&self, id: PciId, board: PciId) -> Option<&str> {
        let (_, mut boards) = self.entry(id)?;
        boards.find_map(|line| name_after(board.device, name_after(board.vendor, line)?))
    }

    /// A device's name, and the lines of its boards without their tabs.
    fn entry(&self, id: PciId) -> Option<(&str, impl Iterator<Item = &str>)> {
        let mut lines = self
            .0
            .lines()
            .filter(|line| !line.starts_with('#') && !line.trim().is_empty());
        // Skip to the vendor's devices.
        lines.find(|line| name_after(id.vendor, line).is_some())?;

        while let Some(line) = lines.next() {
            // A line with no tab is the next vendor's.
            let device_line = line.strip_prefix('\t')?;
            match name_after(id.device, device_line) {
                Some("") => return None,
                Some(name) => {
                    let boards = lines.map_while(|line| line.strip_prefix("\t\t"));
                    return Some((name, boards));
                }
                None => {}
            }
        }
        None
    }

    /// A file of the same form with only these devices, for a snapshot.
    pub fn excerpt(&self, ids: impl Iterator<Item = PciId>) -> String {
        let mut vendors: BTreeMap<u16, BTreeMap<u16, String>> = BTreeMap::new();
        for id in ids {
            if let Some((name, boards)) = self.entry(id) {
                let mut lines = format!("\t{:04x}  {name}\n", id.device);
                for board in boards {
                    lines += &format!("\t\t{board}\n");
                }
                vendors
                    .entry(id.vendor)
                    .or_default()
                    .insert(id.device, lines);
            }
        }

        let mut excerpt = String::new();
        for (vendor, devices) in vendors {
            excerpt += &format!("{vendor:04x}  vendor\n");
            excerpt.extend(devices.into_values());
        }
        excerpt
    }
}

/// The rest of a line that starts with `number` in four hexadecimal digits.
fn name_after(number: u16, line: &str) -> Option<&str> {
    let (digits, name) = line.split_at_checked(4)?;
    if u16::from_str_radix(digits, 16) != Ok(number) {
        return None;
    }
    Some(name.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_found_under_its_own_vendor() {
        let file = "10de  A\r\n\
                    # x\r\n\
                    \t0001  One\r\n\
                    \t\t0002 0003  Board\r\n\
                    \r\n\
                    \t0004  Four\r\n\
                    10df  B\r\n\
                    \t0002  Two\r\n";
        let names = PciNames(file.to_owned());
        let ids = [1, 2, 4].map(|device| PciId {
            vendor: 0x10de,
            device,
        });
        for names in [PciNames(names.excerpt(ids.into_iter())), names] {
            assert_eq!(
                ids.map(|id| names.find(id).unwrap_or_default()),
                ["One", "", "Four"]
            );

            let board = PciId {
                vendor: 2,
                device: 3,
            };
            assert_eq!(names.find_board(ids[0], board), Some("Board"));
            assert_eq!(names.find_board(ids[2], board), None);
        }
    }
}
