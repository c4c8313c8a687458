//! Tests of the whole crate, and the helpers that its other tests share.
//!
//! No content of any file may cause a panic, or make more than its own device unusable.

use itertools::Itertools;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::family::environment::{Environment, Preferences, Site};
use crate::model::held::Held;
use crate::model::inventory::Inventory;
use crate::place::offer::{Offer, Units};
use crate::place::outcome::PlacementOptions;
use crate::root::tree::{Item, Tree};
use crate::scan::{poll, poll_links, scan};
use crate::select::request::Request;
use crate::visibility::visible;
use crate::{demo, place};

pub(crate) fn inventory_of(machine: &str) -> Inventory {
    scan(&demo::tree(machine).unwrap().into(), None)
}

/// Property tests try the same cases on every run.
pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Numbers at and beyond the limits of what a parser expects.
const NUMBERS: [&str; 8] = [
    "0",
    "-1",
    "65",
    "4294967295",
    "18446744073709551615",
    "99999999999999999999",
    "0-65535",
    "0xffffffff",
];

const LINK_TARGETS: [&str; 6] = ["", ".", "..", "nowhere", "/sys", "../../0000:ff:1f.7"];

/// The machines on which damage to one attribute must cost one device at most.
const MACHINES: [&str; 8] = [
    "inf1.6xlarge",
    "gaudi2",
    "goya",
    "lab",
    "tenstorrent",
    "tpu-v4",
    "tpu-v6e",
    "accel",
];

#[derive(Clone, Debug)]
enum Damage {
    Replace(Item),
    Remove,
    /// Replaces one number and keeps the file's form, so that its parser gets further.
    Renumber(Index, &'static str),
    Truncate(Index),
}

fn damage() -> impl Strategy<Value = Damage> {
    let binary = prop::collection::vec(any::<u8>(), 0..40).prop_map(Item::File);
    let text = "\\PC{0,20}".prop_map(|text| Item::File(text.into_bytes()));
    let link = select(LINK_TARGETS.to_vec()).prop_map(|target| Item::Link(target.to_owned()));
    let oddity = select(vec![
        Item::Directory,
        Item::Unreadable(libc::EIO),
        Item::File(vec![b'9'; 5000]),
    ]);
    prop_oneof![
        binary.prop_map(Damage::Replace),
        text.prop_map(Damage::Replace),
        link.prop_map(Damage::Replace),
        oddity.prop_map(Damage::Replace),
        Just(Damage::Remove),
        // This damage is listed twice, so that it is tried twice as often.
        renumbering(),
        renumbering(),
        any::<Index>().prop_map(Damage::Truncate),
    ]
}

fn renumbering() -> impl Strategy<Value = Damage> {
    (any::<Index>(), select(NUMBERS.to_vec()))
        .prop_map(|(which, number)| Damage::Renumber(which, number))
}

/// Damages the item at `path`. If the damage does not suit that sort of item, the item is removed.
fn apply(tree: &mut Tree, path: &str, damage: &Damage) {
    match (damage, tree.items.get_mut(path)) {
        (Damage::Replace(item), Some(old)) => *old = item.clone(),
        (Damage::Truncate(at), Some(Item::File(bytes))) => {
            bytes.truncate(at.index(bytes.len() + 1))
        }
        (Damage::Renumber(which, number), Some(Item::File(bytes))) => {
            *bytes = renumber(bytes, which, number)
        }
        _ => {
            tree.items.remove(path);
        }
    }
}

fn renumber(bytes: &[u8], which: &Index, number: &str) -> Vec<u8> {
    let mut runs = bytes
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
        .collect_vec();
    let numbers = runs
        .iter()
        .positions(|run| run[0].is_ascii_digit())
        .collect_vec();
    if !numbers.is_empty() {
        runs[*which.get(&numbers)] = number.as_bytes();
    }
    runs.concat()
}

/// The paths of the files and links that may be damaged. Only the first CPU's are among them, since
/// those of all CPUs would outnumber the devices'.
fn targets(tree: &Tree) -> Vec<String> {
    let mut paths = Vec::new();
    for (path, item) in &tree.items {
        let is_of_later_cpu = path.contains("/cpu/cpu") && !path.contains("/cpu0/");
        if *item != Item::Directory && !is_of_later_cpu {
            paths.push(path.clone());
        }
    }
    paths
}

/// Scans, and puts the result to every use that the catalog has.
fn exercise(tree: Tree) -> Inventory {
    let root = tree.into();
    let inventory = scan(&root, None);
    poll(&root, &poll_links(&root, inventory.clone()));

    let offers = inventory
        .devices
        .iter()
        .map(|device| Offer::idle(Units::all(device)))
        .collect_vec();
    for terms in ["gpu:2 rdma", "npu:4", "neuroncore:2", "all"] {
        let request = Request::parse(&[terms.to_owned()], &inventory).unwrap();
        // A refusal is as good as a placement here. Only a panic fails the test.
        let _ = place::place_gang(
            &inventory,
            &offers,
            &request,
            PlacementOptions::default(),
            2,
        );
    }

    let all = inventory.devices.iter().map(Held::whole).collect_vec();
    let site = Site::Host { hidden: &[] };
    Environment::new(&inventory, &all, &all, site, &Preferences::default());
    visible(&inventory, &[], &|_| Some("0,1".to_owned()));

    let json = serde_json::to_string(&inventory).unwrap();
    let read_back: Inventory = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&read_back).unwrap(), json);
    assert!(
        inventory
            .devices
            .iter()
            .map(|device| &device.id)
            .all_unique()
    );
    assert!(
        inventory
            .devices
            .iter()
            .flat_map(|device| &device.nodes)
            .all_unique()
    );
    inventory
}

fn count_usable(inventory: &Inventory) -> usize {
    inventory
        .devices
        .iter()
        .filter(|device| device.usable())
        .count()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_garbled_machine_is_still_scanned(
        machine: Index,
        damages in prop::collection::vec((any::<Index>(), damage()), 1..60),
    ) {
        let mut tree = demo::tree(machine.get(demo::all()).name).unwrap();
        let targets = targets(&tree);
        for (at, damage) in &damages {
            apply(&mut tree, &targets[at.index(targets.len())], damage);
        }
        exercise(tree);
    }

    #[test]
    fn one_devices_attribute_harms_no_other(
        machine in select(MACHINES.to_vec()),
        at: Index,
        damage in damage(),
    ) {
        let mut tree = demo::tree(machine).unwrap();
        let before = count_usable(&scan(&tree.clone().into(), None));

        let mut attributes = targets(&tree);
        attributes.retain(|path| path.starts_with("/sys/devices/"));
        let path = &attributes[at.index(attributes.len())];
        apply(&mut tree, path, &damage);

        let after = count_usable(&exercise(tree));
        prop_assert!(after + 1 >= before, "{path}");
    }
}
