//! Has the cards that are left alone to sleep looked at, before a request may be granted them.

use std::collections::BTreeSet;
use std::time::Duration;

use devagent_catalog::{PciAddress, Request, text};
use tokio::time::timeout;

use crate::daemon::input::Input;
use crate::daemon::state::Agent;
use crate::machine::nvidia::rest::{Rest, RestingCards};
use crate::protocol::leases::{Grant, LeaseRequest};

/// How long a request waits for the vendor's library. A card takes up to a second or so to wake.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Returns once the inventory has the present state of the cards that a request selects. If that
/// takes too long, it returns the cards whose state is still old.
pub(super) async fn rouse_for(agent: &Agent, request: &LeaseRequest) -> BTreeSet<PciAddress> {
    let mut resting = agent.resting_cards.subscribe();
    let resting_now = resting.borrow().clone();
    let mut cards = selected_among(&resting_now, agent, request);
    if cards.is_empty() {
        return cards;
    }

    agent.send(Input::Rouse(cards.clone()));
    let looked_at = resting.wait_for(|resting| {
        cards.retain(|card| resting.contains_key(card));
        cards.is_empty()
    });
    if timeout(TIMEOUT, looked_at).await.is_err() {
        tracing::debug!("NVML is late with its report of the cards that a request has roused");
    }
    cards
}

/// A dry run only looks, and so wakes no card.
fn selected_among(
    resting: &RestingCards,
    agent: &Agent,
    request: &LeaseRequest,
) -> BTreeSet<PciAddress> {
    let mut cards = BTreeSet::new();
    if resting.is_empty() {
        return cards;
    }
    let inventory = agent.published().inventory;
    // The ledger refuses a request that cannot be parsed, and says why.
    let Ok(parsed) = Request::parse(&request.terms, &inventory) else {
        return cards;
    };

    for device in &inventory.devices {
        let Some(pci) = device.pci else { continue };
        let may_be_asked = match resting.get(&pci) {
            Some(Rest::Awake) => true,
            Some(Rest::Asleep) => !request.dry_run,
            None => false,
        };
        let within = request.within.as_ref();
        if may_be_asked
            && within.is_none_or(|within| within.contains(&device.id))
            && parsed
                .terms()
                .iter()
                .any(|term| term.selector.matches(device))
        {
            cards.insert(pci);
        }
    }
    cards
}

/// Tells the holder which of its devices were granted by an old state. A request that has waited in
/// the queue may have had its answer since.
pub(super) fn warn_of(agent: &Agent, unanswered: &BTreeSet<PciAddress>, grant: &mut Grant) {
    let resting = agent.resting_cards.borrow();
    let mut names = Vec::new();
    for device in &grant.devices {
        if device
            .pci
            .is_some_and(|pci| unanswered.contains(&pci) && resting.contains_key(&pci))
        {
            names.push(device.name.as_str());
        }
    }
    if !names.is_empty() {
        grant.warnings.push(format!(
            "NVML has not answered within {}, so a new process or fault on {} would not be known",
            humantime::format_duration(TIMEOUT),
            text::folded(names)
        ));
    }
}
