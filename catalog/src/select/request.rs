//! Requests: terms such as `gpu:2`, each of which is a selector and a count.

use std::fmt;

use itertools::Itertools;

use crate::model::family::Kind;
use crate::model::inventory::Inventory;
use crate::select::selector::{SelectError, Selector, Target, empty_inventory, split_terms};
use crate::select::word::Word;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Exactly(u32),
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub selector: Selector,
    pub count: Count,
}

/// A list of terms. No device is given to two of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub(crate) terms: Vec<Term>,
}

impl Term {
    /// Parses the name of some devices, or else `KIND[:MODEL][:COUNT]`.
    fn parse(term: &str, inventory: &Inventory) -> Result<Self, SelectError> {
        if let Some(selector) = Selector::named(term, inventory) {
            let matches = inventory
                .devices
                .iter()
                .filter(|device| selector.matches(device))
                .count();
            let count = Count::Exactly(matches.try_into().unwrap_or(u32::MAX));
            return Ok(Self { selector, count });
        }

        let mut fields = term.split(':').collect_vec();
        let kind = fields.remove(0);
        let count = fields.pop_if(|last| looks_like_count(last));
        let selector = Selector::of_kind(term, kind, fields.first().copied(), inventory)?;
        if fields.len() > 1 {
            return Err(SelectError::malformed(
                term,
                "a term is KIND[:MODEL][:COUNT]",
            ));
        }

        let count = match count {
            Some(count) => parse_count(count, term, &selector)?,
            None if selector.is_everything() => Count::All,
            None => Count::Exactly(1),
        };
        Ok(Self { selector, count })
    }
}

/// Any number counts, so that `gpu:1.5` is refused as a bad count and not taken for a model.
fn looks_like_count(field: &str) -> bool {
    field.eq_ignore_ascii_case("all") || field.parse::<f64>().is_ok_and(f64::is_finite)
}

fn parse_count(field: &str, term: &str, selector: &Selector) -> Result<Count, SelectError> {
    if field.eq_ignore_ascii_case("all") {
        return Ok(Count::All);
    }
    if selector.is_everything() {
        return Err(SelectError::malformed(term, "`all` takes no count"));
    }
    match field.parse() {
        Ok(count) if count > 0 => Ok(Count::Exactly(count)),
        _ => Err(SelectError::malformed(
            term,
            "a count is `all` or a whole number from 1 up",
        )),
    }
}

/// The error for the count in `gpu 2`, which reads as a term of its own.
fn stray_count_error(text: &str, previous: Option<&Term>) -> Option<SelectError> {
    let count: u32 = text.parse().ok()?;
    let selector = &previous?.selector;
    if selector.is_named() {
        return None;
    }
    Some(SelectError::Unknown(format!(
        "unknown device or kind {text:?}; did you mean \"{selector}:{count}\"?"
    )))
}

impl Request {
    /// Parses terms that commas or spaces separate. Terms with one selector add up.
    pub fn parse(arguments: &[String], inventory: &Inventory) -> Result<Self, SelectError> {
        let mut request = Self { terms: Vec::new() };
        for text in split_terms(arguments) {
            match Term::parse(text, inventory) {
                Ok(term) => request.add(term, text)?,
                Err(error) => {
                    return Err(stray_count_error(text, request.terms.last()).unwrap_or(error));
                }
            }
        }

        if request.terms.is_empty() {
            return Err(SelectError::Empty);
        }
        Ok(request)
    }

    /// Adds a term, or adds its count to an earlier term with the same selector. `text` is the term
    /// as it was written.
    fn add(&mut self, term: Term, text: &str) -> Result<(), SelectError> {
        let earlier = self
            .terms
            .iter_mut()
            .find(|other| other.selector.target == term.selector.target);
        let Some(earlier) = earlier else {
            self.terms.push(term);
            return Ok(());
        };

        match (earlier.count, term.count) {
            (Count::Exactly(so_far), Count::Exactly(more)) if !term.selector.is_named() => {
                earlier.count = Count::Exactly(so_far.saturating_add(more));
                Ok(())
            }
            _ => Err(SelectError::malformed(text, "it repeats an earlier term")),
        }
    }

    /// Whether these terms can get no NIC, on any node.
    pub fn is_for_accelerators(arguments: &[String]) -> bool {
        let Ok(request) = Self::parse(arguments, &empty_inventory()) else {
            return false;
        };
        request.terms.iter().all(|term| match term.selector.target {
            Target::Kind { word, .. } => !word.may_cover_nics(),
            Target::Devices(_) => false,
        })
    }

    /// A request for `count` devices of a kind, or for that many of their units.
    pub fn for_count(kind: Kind, count: u32, units: bool) -> Self {
        let word = if units {
            Word::Units(kind)
        } else {
            Word::Kind(kind)
        };
        let text = match Word::all().find(|(_, other)| *other == word) {
            Some((spelling, _)) => spelling,
            None => kind.to_string(),
        };

        let selector = Selector {
            text,
            target: Target::Kind { word, model: None },
        };
        let count = Count::Exactly(count);
        Self {
            terms: vec![Term { selector, count }],
        }
    }

    pub fn terms(&self) -> &[Term] {
        &self.terms
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.selector.is_named() || self.selector.is_everything() {
            return self.selector.fmt(f);
        }
        match self.count {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::{inventory_of, seeded};

    fn parsed(terms: &str) -> String {
        match Request::parse(&[terms.to_owned()], &empty_inventory()) {
            Ok(request) => request.to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn counts_default_to_one_and_add_up() {
        assert_eq!(
            parsed("GPU,gpu:2 gpu:4090:1 rdma:ALL"),
            "gpu:3 gpu:4090:1 rdma:all"
        );
    }

    #[test]
    fn a_count_in_another_form_gets_the_right_one() {
        for terms in ["gpu=2", "gpus=2", "gpu 2"] {
            assert!(
                parsed(terms).ends_with(r#"did you mean "gpu:2"?"#),
                "{}",
                parsed(terms)
            );
        }
    }

    #[test]
    fn malformed_terms_are_refused() {
        for terms in [
            "gpu:0",
            "gpu:1.5",
            "gpu:a:b:1",
            "gpu::1",
            "all:2",
            "gpu:all gpu:1",
        ] {
            assert!(parsed(terms).starts_with("bad term"), "{}", parsed(terms));
        }
    }

    #[test]
    fn only_requests_that_can_get_no_nic_are_for_accelerators() {
        let answers = ["amd:2 neuroncore", "gpu efa", "slingshot", "all", "gpu0"]
            .map(|terms| Request::is_for_accelerators(&[terms.to_owned()]));
        assert_eq!(answers, [true, false, false, false, false]);
    }

    #[test]
    fn a_request_reads_back_from_its_own_text() {
        let inventory = inventory_of("h100");
        let texts = "((gpu|npu|rdma|gpu1|all)(:h100)?(:[0-9]|:all)?[, ]){1,4}|\\PC{0,12}";
        proptest!(seeded(), |(text in texts)| {
            if let Ok(request) = Request::parse(&[text], &inventory) {
                prop_assert_eq!(Request::parse(&[request.to_string()], &inventory), Ok(request));
            }
        });
    }
}
