//! The panel of direct links. The linked cards are on an ellipse. Those on a switch meet in its
//! middle, and the others are joined by chords.

use std::f64::consts::TAU;

use devagent_catalog::topology::Distance;
use devagent_catalog::{Device, Inventory, LinkKind};
use itertools::Itertools;

use crate::cli::commands::topo::svg::shapes::{
    Block, Frame, device_class, framed, label, rectangle, shorten,
};

/// A tag is the small box that stands for a card or a switch.
const TAG_WIDTH: f64 = 72.0;
const TAG_HEIGHT: f64 = 22.0;
const TAG_CHARACTERS: usize = 10;

#[derive(Clone, Copy)]
struct Point {
    x: f64,
    y: f64,
}

/// A link between two cards, which are given by their indices.
struct Connection {
    from: usize,
    to: usize,
    kind: LinkKind,
    count: u32,
}

/// `None` if no two cards are linked.
pub(super) fn panel(inventory: &Inventory, width: f64) -> Option<Block> {
    let cards = linked_cards(inventory);
    let connections = connections(inventory, &cards);
    if connections.is_empty() {
        return None;
    }

    let height = (cards.len() as f64 * TAG_HEIGHT).clamp(200.0, 2000.0);
    let middle = Point {
        x: width / 2.0,
        y: height / 2.0,
    };
    let places = places_on_ellipse(cards.len(), width, height);

    let mut markup = draw_connections(&connections, &places, middle);
    for (card, &place) in cards.iter().zip(&places) {
        markup += &tag(device_class(card), place, &card.name);
    }

    let kinds = connections
        .iter()
        .map(|link| format!("{} x{}", link.kind, link.count))
        .unique()
        .join(", ");
    let content = Block {
        width,
        height,
        markup,
    };
    Some(framed(
        Frame::Panel,
        &format!("Direct links: {kinds}"),
        &content,
    ))
}

/// One device for each card that has links. The partitions of a card share its PCI address, and a
/// device with no address is a card of its own.
fn linked_cards(inventory: &Inventory) -> Vec<&Device> {
    inventory
        .devices
        .iter()
        .filter(|device| !device.links.is_empty())
        .unique_by(|device| device.pci.ok_or(&device.id))
        .collect()
}

fn connections(inventory: &Inventory, cards: &[&Device]) -> Vec<Connection> {
    let mut connections = Vec::new();
    for (from, to) in (0..cards.len()).tuple_combinations() {
        let distance = Distance::between(&inventory.node, cards[from], cards[to]);
        if let Distance::Link { kind, count } = distance {
            connections.push(Connection {
                from,
                to,
                kind,
                count,
            });
        }
    }
    connections
}

/// `count` points on an ellipse that fits in the panel, clockwise from its top.
fn places_on_ellipse(count: usize, width: f64, height: f64) -> Vec<Point> {
    let radius_x = (height * 0.95).min(width / 2.0 - 60.0);
    let radius_y = height / 2.0 - 16.0;

    let mut places = Vec::new();
    for index in 0..count {
        let (sine, cosine) = (TAU * (index as f64 + 0.5) / count as f64).sin_cos();
        places.push(Point {
            x: width / 2.0 + radius_x * sine,
            y: height / 2.0 - radius_y * cosine,
        });
    }
    places
}

fn draw_connections(connections: &[Connection], places: &[Point], middle: Point) -> String {
    let mut markup = String::new();
    let mut cards_on_switch = Vec::new();
    for link in connections {
        if link.kind == LinkKind::NvSwitch {
            cards_on_switch.extend([link.from, link.to]);
        } else {
            markup += &curve(places[link.from], places[link.to], middle);
        }
    }

    if !cards_on_switch.is_empty() {
        for card in cards_on_switch.into_iter().unique() {
            markup += &curve(places[card], middle, middle);
        }
        markup += &tag("hub", middle, &LinkKind::NvSwitch.to_string());
    }
    markup
}

/// A line that is bent towards `middle`, so that a chord does not run through the cards between its
/// ends.
fn curve(from: Point, to: Point, middle: Point) -> String {
    let bend = Point {
        x: (from.x + to.x) * 0.35 + middle.x * 0.3,
        y: (from.y + to.y) * 0.35 + middle.y * 0.3,
    };
    format!(
        "<path class=\"link\" d=\"M{:.0} {:.0}Q{:.0} {:.0} {:.0} {:.0}\"/>\n",
        from.x, from.y, bend.x, bend.y, to.x, to.y
    )
}

fn tag(class: &str, centre: Point, name: &str) -> String {
    let left = centre.x - TAG_WIDTH / 2.0;
    let top = centre.y - TAG_HEIGHT / 2.0;
    let name = shorten(name, TAG_CHARACTERS);
    rectangle(class, left, top, TAG_WIDTH, TAG_HEIGHT)
        + &label("mid", centre.x, centre.y + 4.0, &name)
}
