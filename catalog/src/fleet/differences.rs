//! Finds where each node of a design differs from most of the others.
//!
//! Devices are compared as sets of like ones, so their addresses need not agree.

use std::collections::HashMap;

use itertools::Itertools;

use crate::fleet::cards::{CardCounts, CardType};
use crate::fleet::comparison::Difference;
use crate::fleet::design::Design;
use crate::fleet::fact_table::FactTable;
use crate::fleet::report::{DeviceReport, Report};
use crate::fleet::slots::Slots;
use crate::fleet::versions::Rollout;
use crate::text;

/// Takes the place of a device's name in a difference of the machine itself.
const WHOLE_NODE: &str = "node";

pub(super) fn differences<'a>(
    design: &Design<'a>,
    batches: &[Vec<&'a Report>],
    rollout: &Rollout<'a>,
) -> Vec<Difference> {
    let mut differences = cpu_differences(&design.nodes);
    differences.extend(memory_differences(&design.nodes));
    differences.extend(host_differences(&design.nodes, rollout));

    let usual_facts = FactTable::usual(batches, &design.cards);
    let usual_slots = Slots::usual(batches);
    for batch in batches {
        let mut found = count_differences(design, batch[0]);

        let mut facts = FactTable::of(batch[0], &design.cards);
        facts.retain(|card_type, fact| !rollout.explains(batch[0], Some(card_type), fact));
        found.extend(facts.differences_from(&usual_facts));
        found.extend(usual_slots.differences(batch[0]));
        let found = found.into_iter().unique().collect_vec();

        for report in batch {
            for difference in &found {
                differences.push(difference.clone().on(report.name()));
            }
        }
    }

    differences
}

/// Compares the kernel, the BIOS and whatever else the reports say of the machines.
fn host_differences<'a>(nodes: &[&'a Report], rollout: &Rollout<'a>) -> Vec<Difference> {
    let counts = nodes
        .iter()
        .flat_map(|report| &report.machine.facts)
        .counts();
    // The values come in rising order of their counts, so the commonest is inserted last.
    let mut usual = HashMap::new();
    for ((fact, value), _) in counts
        .into_iter()
        .sorted_by(|(a, m), (b, n)| m.cmp(n).then_with(|| text::natural(a.1, b.1)))
    {
        usual.insert(fact, value);
    }

    let mut differences = Vec::new();
    for report in nodes {
        for (fact, value) in &report.machine.facts {
            if value != usual[fact] && !rollout.explains(report, None, fact) {
                let difference = Difference::new(WHOLE_NODE, fact, value, usual[fact]);
                differences.push(difference.on(report.name()));
            }
        }
    }
    differences
}

/// Of two amounts that are as common, the greater one wins.
fn most_common(amounts: impl Iterator<Item = u64>) -> Option<u64> {
    let counts = amounts.counts().into_iter();
    let (amount, _) = counts.max_by_key(|&(amount, count)| (count, amount))?;
    Some(amount)
}

fn cpu_differences(nodes: &[&Report]) -> Vec<Difference> {
    let counts = nodes.iter().filter_map(|report| report.machine.cpus);
    let Some(usual) = most_common(counts.map(u64::from)) else {
        return Vec::new();
    };

    let mut differences = Vec::new();
    for report in nodes {
        if let Some(cpus) = report.machine.cpus
            && u64::from(cpus) != usual
        {
            differences.push(Difference::new(WHOLE_NODE, "cpus", cpus, usual).on(report.name()));
        }
    }
    differences
}

fn memory_differences(nodes: &[&Report]) -> Vec<Difference> {
    let sizes = nodes.iter().filter_map(|report| report.machine.memory_gib);
    let Some(usual) = most_common(sizes) else {
        return Vec::new();
    };
    // Kernels and firmware keep a little more or less memory for themselves.
    let tolerance = 1 + usual / 100;

    let mut differences = Vec::new();
    for report in nodes {
        if let Some(size) = report.machine.memory_gib
            && size.abs_diff(usual) > tolerance
        {
            let difference = Difference::new(
                WHOLE_NODE,
                "memory",
                format!("{size} GiB"),
                format!("{usual} GiB"),
            );
            differences.push(difference.on(report.name()));
        }
    }
    differences
}

/// One difference for each type of card of which the node has more or fewer than its design.
fn count_differences<'a>(design: &Design<'a>, report: &'a Report) -> Vec<Difference> {
    let cards = CardCounts::of(report.present_cards());
    let usual_node = design.nodes[0];

    let mut differences = Vec::new();
    for card_type in cards.types().merge(design.cards.types()).dedup() {
        let count = cards.count(card_type);
        let usual = design.cards.count(card_type);
        if count == usual {
            continue;
        }

        let (has_more, has_fewer, remark) = if count < usual {
            (usual_node, report, "none")
        } else {
            (report, usual_node, "one more")
        };
        let mut odd_cards = cards_in_other_slots(card_type, has_more, has_fewer);
        // The addresses tell which cards are meant, unless the nodes' addresses differ anyway.
        if odd_cards.len() != count.abs_diff(usual) {
            odd_cards.clear();
        }

        let mut detail = card_type.label(&[has_more]);
        if !odd_cards.is_empty() {
            let slots = odd_cards
                .iter()
                .filter_map(|card| card.slot.as_ref())
                .join(", ");
            detail += &format!("; {remark} at {slots}");
        }
        let device = match odd_cards[..] {
            [card] => card.name.as_str(),
            _ => card_type.kind,
        };
        differences.push(Difference {
            detail: Some(detail),
            ..Difference::new(device, "count", count, usual)
        });
    }
    differences
}

/// The cards of this type that `report` has in slots where `other` has none of the type.
fn cards_in_other_slots<'a>(
    card_type: CardType<'a>,
    report: &'a Report,
    other: &'a Report,
) -> Vec<&'a DeviceReport> {
    let other_slots = other
        .present_cards()
        .filter(|card| CardType::of(card) == card_type)
        .map(|card| &card.slot)
        .collect_vec();

    report
        .present_cards()
        .filter(|card| CardType::of(card) == card_type)
        .filter(|card| card.slot.is_some() && !other_slots.contains(&&card.slot))
        .collect()
}
