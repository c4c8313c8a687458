//! Takes a snapshot.

use itertools::Itertools;

use crate::family::nvidia::report::NvmlReport;
use crate::family::registry::nvml_answers;
use crate::kernel::node;
use crate::kernel::pci_names::{self, PciNames};
use crate::model::cpu_layout::CpuLayout;
use crate::model::inventory::Inventory;
use crate::root::Root;
use crate::root::shape::PROBES_FILE;
use crate::root::tree::{Item, Tree};
use crate::scan::{recorded_faults, recorded_neighbours, scan_with_answers};

/// Scans the machine and keeps all that was read, with the answers of libraries and ioctls. `known`
/// has the faults and the neighbours that no scan shows. `also` names further host paths
/// whose presence matters to the caller.
pub fn capture(root: &Root, report: Option<&NvmlReport>, known: &Inventory, also: &[&str]) -> Tree {
    let ((inventory, mut answers), mut tree) = root.with_read_log(|root| {
        // These reads are made only so that the log has them.
        for path in also {
            root.exists(path);
        }
        CpuLayout::read(root);

        scan_with_answers(root, report, node::read)
    });

    shorten_pci_database(&mut tree, root, &inventory);
    answers.extend(nvml_answers(report));
    recorded_faults::record(&mut answers, known);
    recorded_neighbours::record(&mut answers, known);
    tree.insert(PROBES_FILE, Item::File(answers.into_json()));
    tree
}

/// If the scan read the database of PCI names, replaces it with the entries for the node's devices.
fn shorten_pci_database(tree: &mut Tree, root: &Root, inventory: &Inventory) {
    let paths = pci_names::PATHS
        .into_iter()
        .filter(|path| tree.exists(path))
        .collect_vec();
    for path in paths {
        let ids = inventory.devices.iter().filter_map(|device| device.pci_id);
        let excerpt = PciNames::read(root).excerpt(ids);
        tree.items.retain(|other, _| !other.ends_with("/pci.ids"));
        tree.insert(path, Item::File(excerpt.into_bytes()));
    }
}
