//! The node as a picture: a panel for each NUMA node with its bridges and devices, and one for the
//! direct links.

mod links;
mod shapes;

use devagent_catalog::{Device, Inventory};
use itertools::Itertools;

use self::shapes::{
    Block, Frame, GAP, HEADING_HEIGHT, STYLE, device_class, escape, flow, framed, label, rectangle,
    shorten, translate,
};
use crate::cli::commands::topo::marks::Marks;
use crate::cli::commands::topo::tree::{self, Branch};
use crate::cli::words;

const MARGIN: f64 = 16.0;
const CARD_WIDTH: f64 = 176.0;
const CARD_HEIGHT: f64 = 56.0;
/// A panel's content wraps at this width.
const PANEL_WIDTH: f64 = 940.0;
const MIN_PANEL_WIDTH: f64 = PANEL_WIDTH * 0.7;
/// The content of a bridge with a few devices wraps at this width, which is about two cards.
const BRIDGE_WIDTH: f64 = 2.0 * CARD_WIDTH + 7.0 * GAP;

/// How many characters there is room for, in a card's model, its name and the picture's title.
const MODEL_CHARACTERS: usize = 26;
const NAME_CHARACTERS: usize = 20;
const TITLE_CHARACTERS: usize = 72;

pub(super) fn render(inventory: &Inventory, marks: &Marks) -> String {
    let numa_nodes = tree::numa_nodes(inventory);
    let contents = numa_nodes
        .iter()
        .map(|branch| branch_content(branch, PANEL_WIDTH, marks))
        .collect_vec();
    let content_width = contents
        .iter()
        .map(|content| content.width)
        .fold(MIN_PANEL_WIDTH, f64::max);

    // All panels are as wide as the widest.
    let mut panels = Vec::new();
    for (branch, mut content) in numa_nodes.iter().zip(contents) {
        content.width = content_width;
        panels.push(framed(Frame::Panel, &branch.label, &content));
    }
    if let Some(panel) = links::panel(inventory, content_width) {
        panels.push(panel);
    }

    let mut stack = flow(panels, 0.0);
    // A picture with no panel is as wide as any other.
    stack.width = content_width + 2.0 * GAP;
    document(&tree::title(inventory), &stack)
}

fn document(title: &str, body: &Block) -> String {
    let top = MARGIN + HEADING_HEIGHT + GAP;
    let width = body.width + 2.0 * MARGIN;
    let height = body.height + top + MARGIN;

    let heading = label(
        "title",
        MARGIN,
        MARGIN + 16.0,
        &shorten(title, TITLE_CHARACTERS),
    );
    let body = translate(MARGIN, top, &body.markup);
    let title = escape(title);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
         viewBox=\"0 0 {width:.0} {height:.0}\" role=\"img\">\n\
         <title>{title}</title>\n\
         <style>{STYLE}</style>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
         {heading}{body}</svg>\n"
    )
}

/// The cards of a branch's devices, and then the bridges below it.
fn branch_content(branch: &Branch<'_>, max_width: f64, marks: &Marks) -> Block {
    let mut blocks = Vec::new();
    for device in &branch.devices {
        blocks.push(card(device, marks));
    }
    for below in &branch.branches {
        blocks.push(bridge(below, max_width, marks));
    }
    flow(blocks, max_width)
}

/// A bridge with few devices stacks them, so that several such bridges stand side by side.
fn bridge(branch: &Branch<'_>, max_width: f64, marks: &Marks) -> Block {
    let inside_frame = max_width - 2.0 * GAP;
    let content_width = match branch.device_count() {
        0..=2 => 0.0,
        3..=6 => BRIDGE_WIDTH.min(inside_frame),
        _ => inside_frame,
    };
    framed(
        Frame::Bridge,
        &branch.label,
        &branch_content(branch, content_width, marks),
    )
}

fn card(device: &Device, marks: &Marks) -> Block {
    let name = shorten(&device.name, NAME_CHARACTERS);
    let model = shorten(&words::model(device).unwrap_or_default(), MODEL_CHARACTERS);
    let address = device.pci.map(|pci| pci.to_string()).unwrap_or_default();
    let (class, corner) = if marks.on(device).is_some() {
        ("hub", "gpudirect".to_owned())
    } else if device.usable() {
        (
            device_class(device),
            words::capacity(device).unwrap_or_default(),
        )
    } else {
        (device_class(device), device.health().state.to_string())
    };

    let markup = [
        rectangle(class, 0.0, 0.0, CARD_WIDTH, CARD_HEIGHT),
        label("name", GAP, 17.0, &name),
        label("", GAP, 33.0, &model),
        label("dim", GAP, 48.0, &address),
        label("dim end", CARD_WIDTH - GAP, 48.0, &corner),
    ];
    Block {
        width: CARD_WIDTH,
        height: CARD_HEIGHT,
        markup: markup.concat(),
    }
}
