//! What the unit tests share.

use devagent_catalog::{Device, Held, Inventory, Selector};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

use crate::render::{Options, RenderContext, Subject};
use crate::settings::Settings;

/// Scans one of the built-in demo machines.
pub(crate) fn inventory_of(machine: &str) -> Inventory {
    let tree = devagent_catalog::demo::tree(machine).unwrap();
    devagent_catalog::scan(&tree.into(), None)
}

/// Makes a property test try the same cases on every run.
pub(crate) fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Calls a format's function on the devices that `selectors` match.
pub(crate) fn rendered<T>(
    inventory: &Inventory,
    selectors: &str,
    render: impl FnOnce(&mut RenderContext<'_>) -> T,
) -> T {
    let selectors = Selector::parse_all(&[selectors.to_owned()], inventory).unwrap();
    let numbering: Vec<&Device> = inventory.devices.iter().collect();
    let selected = inventory
        .devices
        .iter()
        .filter(|device| selectors.iter().any(|selector| selector.matches(device)));
    let subject = Subject {
        inventory,
        held: selected.map(Held::whole).collect(),
        numbering: &numbering,
        grant: None,
        hidden: &[],
        preferences: &devagent_catalog::Preferences::default(),
    };

    render(&mut RenderContext::new(
        &subject,
        &Settings::default(),
        &Options::default(),
    ))
}

pub(crate) fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}
