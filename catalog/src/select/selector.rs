//! Selectors: the words that people use for some of a node's devices.

use std::fmt;

use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::model::device::{Device, DeviceId};
use crate::model::family::DeviceRole;
use crate::model::inventory::{Inventory, Node};
use crate::model::pci::PciAddress;
use crate::select::model::{has_model_name, is_of_model};
use crate::select::word::Word;
use crate::text;

/// A number from this one up is taken for a model, as in `gpu:4090` or `habana:205`. Only units are
/// counted in such numbers.
const LEAST_MODEL_NUMBER: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectError {
    #[error("{0}")]
    Unknown(String),
    #[error("bad term {term:?}: {problem}")]
    Malformed { term: String, problem: &'static str },
    #[error(
        "bad term {term:?}: a selector takes no count; write {kind:?} for all of them, or name \
         the devices. Only `run` and `alloc` choose devices by count"
    )]
    Counted { term: String, kind: String },
    #[error("{term:?} matches {count} devices; name one, such as {example}")]
    Ambiguous {
        term: String,
        count: usize,
        example: String,
    },
    #[error("the request is empty; ask for devices, as in gpu:2")]
    Empty,
}

impl SelectError {
    pub(super) fn malformed(term: &str, problem: &'static str) -> Self {
        Self::Malformed {
            term: term.to_owned(),
            problem,
        }
    }
}

/// What a selector selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Devices(Vec<DeviceId>),
    /// The model is in lower case, with nothing between its words.
    Kind {
        word: Word,
        model: Option<String>,
    },
}

/// Some of a node's devices: a PCI address, UUID, id or name, or else `KIND[:MODEL]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    pub(super) text: String,
    pub(super) target: Target,
}

impl Selector {
    /// The selectors, separated by commas, that cover every accelerator and no NIC. Every release
    /// knows these words.
    pub fn for_accelerators() -> String {
        DeviceRole::iter()
            .filter(|&role| role != DeviceRole::Nic)
            .join(",")
    }

    /// Parses terms that commas or spaces separate.
    pub fn parse_all(
        arguments: &[String],
        inventory: &Inventory,
    ) -> Result<Vec<Self>, SelectError> {
        split_terms(arguments)
            .map(|term| Self::parse(term, inventory))
            .collect()
    }

    /// Keeps the devices that match any of the selectors, or all if there is none.
    pub fn narrow(arguments: &[String], inventory: &mut Inventory) -> Result<(), SelectError> {
        let selectors = Self::parse_all(arguments, inventory)?;
        if !selectors.is_empty() {
            inventory
                .devices
                .retain(|device| selectors.iter().any(|selector| selector.matches(device)));
        }
        Ok(())
    }

    pub fn parse(term: &str, inventory: &Inventory) -> Result<Self, SelectError> {
        if let Some(named) = Self::named(term, inventory) {
            return Ok(named);
        }

        match term.split(':').collect_vec()[..] {
            [] => Err(SelectError::Empty),
            [kind] => Self::of_kind(term, kind, None, inventory),
            [kind, model] => {
                let selector = Self::of_kind(term, kind, Some(model), inventory)?;
                if selector.model_is_count(model) {
                    return Err(SelectError::Counted {
                        term: term.to_owned(),
                        kind: kind.to_owned(),
                    });
                }
                Ok(selector)
            }
            [kind, ..] => {
                // An unknown kind is reported before the fields that are too many.
                Self::of_kind(term, kind, None, inventory)?;
                Err(SelectError::malformed(
                    term,
                    "a selector is KIND[:MODEL], with no count",
                ))
            }
        }
    }

    /// Whether `field`, which was parsed as this selector's model, was meant as a count.
    fn model_is_count(&self, field: &str) -> bool {
        match field.parse::<u32>() {
            Ok(number) => number < LEAST_MODEL_NUMBER || self.wants_units(),
            Err(_) => field.eq_ignore_ascii_case("all"),
        }
    }

    /// Checks that a term could select something on some node. A name passes if it has a digit, as
    /// all of the kernel's names do.
    pub fn check_form(term: &str) -> Result<(), SelectError> {
        let is_address = term.parse::<PciAddress>().is_ok();
        let may_be_name = !term.contains(':') && has_digit(term);
        if !is_address && !may_be_name {
            Self::parse(term, &empty_inventory())?;
        }
        Ok(())
    }

    /// The one device that a term means.
    pub fn one<'a>(term: &str, inventory: &'a Inventory) -> Result<&'a Device, SelectError> {
        let selector = Self::parse(term, inventory)?;
        let devices = inventory
            .devices
            .iter()
            .filter(|device| selector.matches(device))
            .collect_vec();
        match devices[..] {
            [] => Err(SelectError::Unknown(format!("no device matches {term:?}"))),
            [device] => Ok(device),
            [first, ..] => Err(SelectError::Ambiguous {
                term: term.to_owned(),
                count: devices.len(),
                example: first.name.clone(),
            }),
        }
    }

    /// The selector for a name, an id, a PCI address, a UUID or a range of names. `None` if the
    /// node has no such device.
    pub(super) fn named(term: &str, inventory: &Inventory) -> Option<Self> {
        let mut ids = ids_named(term, inventory);
        if ids.is_empty() {
            ids = ids_in_range(term, inventory)?;
        }
        Some(Self {
            text: term.to_owned(),
            target: Target::Devices(ids),
        })
    }

    /// The selector for the `kind` and `model` fields of `term`.
    pub(super) fn of_kind(
        term: &str,
        kind: &str,
        model: Option<&str>,
        inventory: &Inventory,
    ) -> Result<Self, SelectError> {
        let Some(word) = Word::parse(kind) else {
            return Err(unknown_kind_error(term, kind, inventory));
        };
        let kind = kind.to_ascii_lowercase();
        let Some(model) = model else {
            return Ok(Self {
                text: kind,
                target: Target::Kind { word, model: None },
            });
        };

        let model_words = text::words(model).join("");
        if model_words.is_empty() {
            return Err(SelectError::malformed(term, "its model is empty"));
        }
        Ok(Self {
            text: format!("{kind}:{model}"),
            target: Target::Kind {
                word,
                model: Some(model_words),
            },
        })
    }

    pub fn matches(&self, device: &Device) -> bool {
        match &self.target {
            Target::Devices(ids) => ids.contains(&device.id),
            Target::Kind { word, model: None } => word.covers(device),
            Target::Kind {
                word,
                model: Some(model),
            } => word.covers(device) && is_of_model(device, model),
        }
    }

    /// Whether it names its devices one by one.
    pub fn is_named(&self) -> bool {
        matches!(self.target, Target::Devices(_))
    }

    /// Whether it starts with a word for NICs, such as `rdma` or `efa`.
    pub fn is_for_nics(&self) -> bool {
        match self.target {
            Target::Kind { word, .. } => word != Word::All && word.may_cover_nics(),
            Target::Devices(_) => false,
        }
    }

    pub(crate) fn wants_units(&self) -> bool {
        matches!(
            self.target,
            Target::Kind {
                word: Word::Units(_),
                ..
            }
        )
    }

    pub(crate) fn is_everything(&self) -> bool {
        matches!(
            self.target,
            Target::Kind {
                word: Word::All,
                ..
            }
        )
    }
}

/// An inventory with no devices, against which a term is parsed as it reads on any node.
pub(super) fn empty_inventory() -> Inventory {
    Inventory::new(Node::default(), Vec::new())
}

pub(super) fn split_terms(arguments: &[String]) -> impl Iterator<Item = &str> {
    arguments
        .iter()
        .flat_map(|argument| argument.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|term| !term.is_empty())
}

fn has_digit(term: &str) -> bool {
    term.contains(|c: char| c.is_ascii_digit())
}

/// The devices whose name, id, PCI address or UUID is `term`.
fn ids_named(term: &str, inventory: &Inventory) -> Vec<DeviceId> {
    let address = term.parse::<PciAddress>().ok();
    let mut ids = Vec::new();
    for device in &inventory.devices {
        let has_address = address.is_some() && device.pci == address;
        let has_uuid = device
            .uuid
            .as_ref()
            .is_some_and(|uuid| uuid.eq_ignore_ascii_case(term));
        if device.name == term || device.id.as_str() == term || has_address || has_uuid {
            ids.push(device.id.clone());
        }
    }
    ids
}

/// The devices of a range such as `gpu0-3`, which is how lists of names are printed. `None` unless
/// every one of them exists.
fn ids_in_range(term: &str, inventory: &Inventory) -> Option<Vec<DeviceId>> {
    let (first_name, last) = term.rsplit_once('-')?;
    let stem = first_name.trim_end_matches(|c: char| c.is_ascii_digit());
    let first: u32 = first_name[stem.len()..].parse().ok()?;
    let last: u32 = last.parse().ok()?;
    if first >= last {
        return None;
    }

    let mut ids = Vec::new();
    for number in first..=last {
        let name = format!("{stem}{number}");
        let device = inventory
            .devices
            .iter()
            .find(|device| device.name == name)?;
        ids.push(device.id.clone());
    }
    Some(ids)
}

/// The error for a term whose first field, `kind`, is no known word. It suggests what was meant.
fn unknown_kind_error(term: &str, kind: &str, inventory: &Inventory) -> SelectError {
    if let Some((name, _)) = term.rsplit_once(':')
        && Selector::named(name, inventory).is_some()
    {
        return SelectError::malformed(term, "a device that is named takes no count or model");
    }
    SelectError::Unknown(unknown_kind_message(term, kind, inventory))
}

fn unknown_kind_message(term: &str, kind: &str, inventory: &Inventory) -> String {
    if let Some(device) = first_device_of_model(kind, inventory) {
        let meant = format!("{}:{term}", device.kind);
        return format!("{kind:?} is a model, not a kind; did you mean {meant:?}?");
    }
    if term.parse::<PciAddress>().is_ok() {
        let addresses = inventory
            .devices
            .iter()
            .filter_map(|device| device.pci)
            .map(|pci| pci.to_string())
            .collect_vec();
        return text::unknown("PCI address", term, addresses.iter().map(String::as_str));
    }
    if let Some(meant) = with_colons(term) {
        return format!("unknown device or kind {term:?}; did you mean {meant:?}?");
    }

    let words = Word::all()
        .map(|(spelling, _)| spelling)
        .unique()
        .collect_vec();
    let mut candidates = words.iter().map(String::as_str).collect_vec();
    if term.contains(':') {
        return text::unknown("kind", kind, candidates);
    }

    // A term with a digit is more likely a name than a kind.
    if has_digit(term) && !inventory.devices.is_empty() {
        candidates.clear();
    }
    candidates.extend(inventory.devices.iter().map(|device| device.name.as_str()));
    text::unknown("device or kind", term, candidates)
}

fn first_device_of_model<'a>(model: &str, inventory: &'a Inventory) -> Option<&'a Device> {
    let model = text::words(model).join("");
    inventory
        .devices
        .iter()
        .find(|device| has_model_name(device, &model))
}

/// Turns `gpu=2` or `gpus=2` into `gpu:2`.
fn with_colons(term: &str) -> Option<String> {
    let (kind, rest) = term.split_once('=')?;
    let singular = kind.trim_end_matches('s');
    let kind = [kind, singular]
        .into_iter()
        .find(|kind| Word::parse(kind).is_some())?;
    Some(format!("{kind}:{}", rest.replace('=', ":")))
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::inventory_of;

    fn selected(machine: &str, terms: &str) -> String {
        let mut inventory = inventory_of(machine);
        match Selector::narrow(&[terms.to_owned()], &mut inventory) {
            Ok(()) => inventory
                .devices
                .iter()
                .map(|device| &device.name)
                .join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_device_is_named_in_many_ways() {
        assert_eq!(
            selected("h100", "gpu1-2, 9a:00.0 gpu-0000-da-00-0"),
            "gpu1 gpu2 gpu4 gpu7"
        );
        assert_eq!(selected("a100-mig", "0000:B4:00.0"), "gpu3 gpu4 gpu5 gpu6");
    }

    #[test]
    fn the_families_words_select_their_devices() {
        assert_eq!(
            selected("lab", "Infiniband slingshot"),
            "cxi0 mlx4_0 mlx5_4"
        );
        assert_eq!(
            ["npu", "gaudi", "habana", "gpu"].map(|word| selected("goya", word)),
            ["hl0 hl1", "hl0 hl1", "hl0 hl1", ""]
        );
        assert_eq!(selected("intel-xe", "nvidia amd"), "");
    }

    #[test]
    fn a_count_is_not_taken_for_a_model() {
        for term in [
            "gpu:1",
            "gpu:0",
            "GPU:All",
            "rdma:32",
            "neuroncore:128",
            "gpu:h100:2",
        ] {
            assert!(selected("h100", term).contains("no count"), "{term}");
        }
        assert_eq!(Selector::check_form("gpu:4090"), Ok(()));
        assert_eq!(Selector::check_form("habana:205"), Ok(()));
    }

    #[test]
    fn only_a_near_name_is_suggested() {
        assert_eq!(
            selected("h100", "gpus"),
            r#"unknown device or kind "gpus"; did you mean "gpu"?"#
        );
        assert_eq!(
            selected("h100", "banana"),
            r#"unknown device or kind "banana""#
        );
    }
}
