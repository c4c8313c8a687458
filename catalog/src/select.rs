//! Selectors and requests: the words that people use for devices.

use std::fmt;

use itertools::Itertools;
use strum::VariantNames;

use crate::{Device, DeviceId, Fabric, Inventory, Kind, PciAddress, Vendor, text};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectError {
    #[error("{0}")]
    Unknown(String),
    #[error("bad term {term:?}: {problem}")]
    Malformed { term: String, problem: &'static str },
    #[error("{term:?} matches {count} devices; name one, such as {example}")]
    Ambiguous { term: String, count: usize, example: String },
    #[error("the request is empty; ask for devices, as in gpu:2")]
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::Display, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum KindWord {
    Gpu,
    Neuron,
    Habana,
    Rdma,
    Gaudi,
    Npu,
    Infiniband,
    Efa,
    Nvidia,
    Amd,
    Intel,
    Roce,
    Slingshot,
    Neuroncore,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Target {
    Devices(Vec<DeviceId>),
    Kind { word: KindWord, model: Option<String> },
}

/// Some of a node's devices: a PCI address, UUID, id or name, or else `KIND[:MODEL]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    text: String,
    target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Exactly(u32),
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Term {
    pub selector: Selector,
    pub count: Count,
}

/// Terms that are to get distinct devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub(crate) terms: Vec<Term>,
}

impl KindWord {
    fn covers(self, device: &Device) -> bool {
        let fabric = device.nic.as_ref().and_then(|nic| nic.fabric);
        match self {
            Self::Gpu => device.kind == Kind::Gpu,
            Self::Neuron | Self::Neuroncore => device.kind == Kind::Neuron,
            Self::Habana | Self::Gaudi => device.kind == Kind::Habana,
            Self::Rdma => device.kind == Kind::Rdma,
            Self::Npu => matches!(device.kind, Kind::Neuron | Kind::Habana),
            Self::Infiniband => fabric == Some(Fabric::InfiniBand),
            Self::Efa => fabric == Some(Fabric::Efa),
            Self::Nvidia => device.kind == Kind::Gpu && device.vendor == Some(Vendor::Nvidia),
            Self::Amd => device.kind == Kind::Gpu && device.vendor == Some(Vendor::Amd),
            Self::Intel => device.kind == Kind::Gpu && device.vendor == Some(Vendor::Intel),
            Self::Roce => fabric == Some(Fabric::Roce),
            Self::Slingshot => fabric == Some(Fabric::Slingshot),
            Self::All => true,
        }
    }

    fn may_cover_nics(self) -> bool {
        match self {
            Self::Gpu | Self::Nvidia | Self::Amd | Self::Intel => false,
            Self::Npu | Self::Neuron | Self::Neuroncore | Self::Habana | Self::Gaudi => false,
            Self::Rdma | Self::Infiniband | Self::Efa | Self::Roce | Self::Slingshot | Self::All => true,
        }
    }
}

/// For parsing terms as they read on any node.
fn no_devices() -> Inventory {
    Inventory::new(crate::Node::default(), Vec::new())
}

fn split(arguments: &[String]) -> impl Iterator<Item = &str> {
    arguments
        .iter()
        .flat_map(|argument| argument.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|term| !term.is_empty())
}

/// Whether `wanted` is a run of whole words of `name`, whatever separates them.
fn has_words(name: &str, wanted: &str) -> bool {
    let words = text::words(name).collect_vec();
    (0..words.len()).any(|start| {
        words[start..]
            .iter()
            .scan(wanted, |rest, word| rest.strip_prefix(word.as_str()).inspect(|left| *rest = left))
            .any(str::is_empty)
    })
}

impl Selector {
    /// Parses terms that commas or spaces separate.
    pub fn parse_all(arguments: &[String], inventory: &Inventory) -> Result<Vec<Self>, SelectError> {
        split(arguments).map(|term| Self::parse(term, inventory)).collect()
    }

    /// Keeps the devices that match any of the selectors, or all if there is none.
    pub fn narrow(arguments: &[String], inventory: &mut Inventory) -> Result<(), SelectError> {
        let selectors = Self::parse_all(arguments, inventory)?;
        inventory.devices.retain(|device| selectors.is_empty() || selectors.iter().any(|one| one.matches(device)));
        Ok(())
    }

    pub fn parse(term: &str, inventory: &Inventory) -> Result<Self, SelectError> {
        if let Some(named) = Self::named(term, inventory) {
            return Ok(named);
        }
        match term.split(':').collect_vec()[..] {
            [kind] => Self::of_kind(term, kind, None, inventory),
            [kind, model] => Self::of_kind(term, kind, Some(model), inventory),
            [kind, ..] => Self::of_kind(term, kind, None, inventory).and(Err(SelectError::Malformed {
                term: term.to_owned(),
                problem: "a selector is KIND[:MODEL], with no count",
            })),
            [] => Err(SelectError::Empty),
        }
    }

    /// Whether a term could select something on some node. A name counts if it has a digit, as the kernel's all do.
    pub fn check_form(term: &str) -> Result<(), SelectError> {
        let may_name =
            term.parse::<PciAddress>().is_ok() || (!term.contains(':') && term.contains(|c: char| c.is_ascii_digit()));
        if may_name { Ok(()) } else { Self::parse(term, &no_devices()).map(drop) }
    }

    /// The one device that a term means.
    pub fn one<'a>(term: &str, inventory: &'a Inventory) -> Result<&'a Device, SelectError> {
        let selector = Self::parse(term, inventory)?;
        match inventory.devices.iter().filter(|device| selector.matches(device)).collect_vec()[..] {
            [device] => Ok(device),
            [] => Err(SelectError::Unknown(format!("no device matches {term:?}"))),
            ref many => {
                Err(SelectError::Ambiguous { term: term.to_owned(), count: many.len(), example: many[0].name.clone() })
            }
        }
    }

    fn named(term: &str, inventory: &Inventory) -> Option<Self> {
        let address = term.parse::<PciAddress>().ok();
        let is_named = |device: &&Device| {
            device.name == term
                || device.id.as_str() == term
                || (address.is_some() && device.pci == address)
                || device.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(term))
        };
        let ids = inventory.devices.iter().filter(is_named).map(|device| device.id.clone()).collect_vec();
        let ids = Some(ids).filter(|ids| !ids.is_empty()).or_else(|| range(term, inventory))?;
        Some(Self { text: term.to_owned(), target: Target::Devices(ids) })
    }

    fn of_kind(term: &str, kind: &str, model: Option<&str>, inventory: &Inventory) -> Result<Self, SelectError> {
        let malformed = |problem| SelectError::Malformed { term: term.to_owned(), problem };
        let Ok(word) = kind.parse::<KindWord>() else {
            let named_with_count =
                term.rsplit_once(':').is_some_and(|(name, _)| Self::named(name, inventory).is_some());
            return Err(if named_with_count {
                malformed("a device that is named takes no count or model")
            } else {
                unknown(term, kind, inventory)
            });
        };
        let text = [word.to_string()].into_iter().chain(model.map(str::to_owned)).join(":");
        match model.map(|model| text::words(model).join("")) {
            Some(model) if model.is_empty() => Err(malformed("its model is empty")),
            model => Ok(Self { text, target: Target::Kind { word, model } }),
        }
    }

    pub fn matches(&self, device: &Device) -> bool {
        match &self.target {
            Target::Devices(ids) => ids.contains(&device.id),
            Target::Kind { word, model: None } => word.covers(device),
            Target::Kind { word, model: Some(wanted) } => {
                let profile = device.partition.as_ref().and_then(|partition| partition.profile.clone());
                let fabric = device.nic.as_ref().and_then(|nic| nic.fabric).map(|fabric| fabric.to_string());
                let vendor = device.vendor.map(|vendor| vendor.to_string());
                let names = [&device.model, &device.architecture, &profile, &fabric, &vendor];
                word.covers(device) && names.into_iter().flatten().any(|name| has_words(name, wanted))
            }
        }
    }

    /// Whether it names its devices one by one.
    pub fn is_named(&self) -> bool {
        matches!(self.target, Target::Devices(_))
    }

    pub(crate) fn wants_units(&self) -> bool {
        matches!(self.target, Target::Kind { word: KindWord::Neuroncore, .. })
    }

    pub(crate) fn is_everything(&self) -> bool {
        matches!(self.target, Target::Kind { word: KindWord::All, .. })
    }
}

/// `gpu0-3`, as lists of names are printed, if every one of them exists.
fn range(term: &str, inventory: &Inventory) -> Option<Vec<DeviceId>> {
    let (start, last) = term.rsplit_once('-')?;
    let stem = start.trim_end_matches(|c: char| c.is_ascii_digit());
    let (first, last): (u32, u32) = (start[stem.len()..].parse().ok()?, last.parse().ok()?);
    let find = |number: u32| {
        inventory.devices.iter().find(|device| device.name == format!("{stem}{number}")).map(|device| device.id.clone())
    };
    (first < last).then(|| (first..=last).map(find).collect())?
}

fn unknown(term: &str, kind: &str, inventory: &Inventory) -> SelectError {
    let model = text::words(kind).join("");
    let of_model = inventory
        .devices
        .iter()
        .find(|device| !model.is_empty() && device.model.as_ref().is_some_and(|name| has_words(name, &model)));
    SelectError::Unknown(if let Some(device) = of_model {
        format!("{kind:?} is a model, not a kind; did you mean {:?}?", format!("{}:{term}", device.kind))
    } else if term.parse::<PciAddress>().is_ok() {
        let addresses =
            inventory.devices.iter().filter_map(|device| device.pci).map(|pci| pci.to_string()).collect_vec();
        text::unknown("PCI address", term, addresses.iter().map(String::as_str))
    } else if term.contains(':') {
        text::unknown("kind", kind, KindWord::VARIANTS.iter().copied())
    } else {
        let names = inventory.devices.iter().map(|device| device.name.as_str());
        // A term with a digit is more likely a name than a kind.
        let has_digit = term.contains(|c: char| c.is_ascii_digit());
        let kinds = KindWord::VARIANTS.iter().copied().filter(|_| !has_digit || inventory.devices.is_empty());
        text::unknown("device or kind", term, kinds.chain(names))
    })
}

impl Term {
    fn parse(term: &str, inventory: &Inventory) -> Result<Self, SelectError> {
        let malformed = |problem| SelectError::Malformed { term: term.to_owned(), problem };
        if let Some(selector) = Selector::named(term, inventory) {
            let count = inventory.devices.iter().filter(|device| selector.matches(device)).count();
            return Ok(Self { selector, count: Count::Exactly(count.try_into().unwrap_or(u32::MAX)) });
        }
        let (kind, rest) = term.split_once(':').map_or((term, None), |(kind, rest)| (kind, Some(rest)));
        let mut fields = rest.map_or_else(Vec::new, |rest| rest.split(':').collect_vec());
        let count =
            fields.pop_if(|last| last.eq_ignore_ascii_case("all") || last.parse::<f64>().is_ok_and(f64::is_finite));
        let selector = Selector::of_kind(term, kind, fields.first().copied(), inventory)?;
        let count = match count {
            _ if fields.len() > 1 => return Err(malformed("a term is KIND[:MODEL][:COUNT]")),
            Some(count) if count.eq_ignore_ascii_case("all") => Count::All,
            None if selector.is_everything() => Count::All,
            _ if selector.is_everything() => return Err(malformed("`all` takes no count")),
            Some(count) => match count.parse() {
                Ok(count) if count > 0 => Count::Exactly(count),
                _ => return Err(malformed("a count is `all` or a whole number from 1 up")),
            },
            None => Count::Exactly(1),
        };
        Ok(Self { selector, count })
    }
}

impl Request {
    /// Parses terms that commas or spaces separate. Terms with one selector add up.
    pub fn parse(arguments: &[String], inventory: &Inventory) -> Result<Self, SelectError> {
        let mut terms: Vec<Term> = Vec::new();
        for text in split(arguments) {
            let term = Term::parse(text, inventory)?;
            match (terms.iter_mut().find(|other| other.selector.target == term.selector.target), term.count) {
                (None, _) => terms.push(term),
                (Some(Term { count: Count::Exactly(sum), .. }), Count::Exactly(more)) if !term.selector.is_named() => {
                    *sum = sum.saturating_add(more);
                }
                _ => {
                    return Err(SelectError::Malformed {
                        term: text.to_owned(),
                        problem: "it repeats an earlier term",
                    });
                }
            }
        }
        if terms.is_empty() { Err(SelectError::Empty) } else { Ok(Self { terms }) }
    }

    /// Whether these terms can get no NIC, on any node.
    pub fn is_for_accelerators(arguments: &[String]) -> bool {
        let is_one = |term: &Term| matches!(term.selector.target, Target::Kind { word, .. } if !word.may_cover_nics());
        Self::parse(arguments, &no_devices()).is_ok_and(|request| request.terms.iter().all(is_one))
    }

    /// A request for `count` devices of a kind, or for that many of their units.
    pub fn for_count(kind: Kind, count: u32, units: bool) -> Self {
        let word = match kind {
            Kind::Neuron if units => KindWord::Neuroncore,
            Kind::Neuron => KindWord::Neuron,
            Kind::Habana => KindWord::Habana,
            Kind::Rdma => KindWord::Rdma,
            Kind::Gpu => KindWord::Gpu,
        };
        let selector = Selector { text: word.to_string(), target: Target::Kind { word, model: None } };
        Self { terms: vec![Term { selector, count: Count::Exactly(count) }] }
    }

    pub fn terms(&self) -> &[Term] {
        &self.terms
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            _ if self.selector.is_named() || self.selector.is_everything() => self.selector.fmt(f),
            Count::Exactly(count) => write!(f, "{}:{count}", self.selector),
            Count::All => write!(f, "{}:all", self.selector),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.terms.iter().format(" "))
    }
}
