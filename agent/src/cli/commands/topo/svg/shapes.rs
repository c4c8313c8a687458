//! The shapes that the picture is made of, and their layout.

use devagent_catalog::{Device, text};

/// The space between two blocks, and between a frame and its content.
pub(super) const GAP: f64 = 8.0;
pub(super) const HEADING_HEIGHT: f64 = 24.0;
const LONGEST_HEADING: usize = 110;

pub(super) const STYLE: &str = "\
    text{font-family:'DejaVu Sans',Verdana,sans-serif;font-size:10.5px;fill:#1f2933}\
    .title{font-size:16px;font-weight:bold}\
    .name{font-size:12px;font-weight:bold}\
    .dim{fill:#52606d}\
    .mid{text-anchor:middle}\
    .end{text-anchor:end}\
    .panel{fill:#f5f7fa;stroke:#9aa5b1}\
    .bridge{fill:#fff;stroke:#cbd2d9}\
    .accelerator{fill:#d9ecff;stroke:#2f7ac6}\
    .nic{fill:#e3f6df;stroke:#3f9142}\
    .unusable{fill:#ffe3e3;stroke:#cf1124;stroke-dasharray:4 2}\
    .hub{fill:#fff3c4;stroke:#b58a00}\
    .link{fill:none;stroke:#2f7ac6;stroke-opacity:.55;stroke-width:1.5}";

/// A part of the picture, drawn from its own top left corner.
#[derive(Default)]
pub(super) struct Block {
    pub width: f64,
    pub height: f64,
    pub markup: String,
}

#[derive(Clone, Copy)]
pub(super) enum Frame {
    Panel,
    Bridge,
}

/// The class in [`STYLE`] that gives a device its colour.
pub(super) fn device_class(device: &Device) -> &'static str {
    if !device.usable() {
        "unusable"
    } else if device.is_nic() {
        "nic"
    } else {
        "accelerator"
    }
}

/// Untrusted text as the content of an XML element.
pub(super) fn escape(words: &str) -> String {
    let legal = text::printable(words).replace(['\u{fffe}', '\u{ffff}'], "");
    legal
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

pub(super) fn shorten(words: &str, max_characters: usize) -> String {
    if words.chars().count() <= max_characters {
        return words.to_owned();
    }
    let kept: String = words.chars().take(max_characters - 1).collect();
    kept + "…"
}

pub(super) fn label(class: &str, x: f64, y: f64, words: &str) -> String {
    let words = escape(words);
    format!("<text class=\"{class}\" x=\"{x:.0}\" y=\"{y:.0}\">{words}</text>\n")
}

pub(super) fn rectangle(class: &str, x: f64, y: f64, width: f64, height: f64) -> String {
    format!(
        "<rect class=\"{class}\" x=\"{x:.0}\" y=\"{y:.0}\" width=\"{width:.0}\" \
         height=\"{height:.0}\" rx=\"5\"/>\n"
    )
}

/// Moves markup to the right by `x`, and down by `y`.
pub(super) fn translate(x: f64, y: f64, markup: &str) -> String {
    format!("<g transform=\"translate({x:.0} {y:.0})\">\n{markup}</g>\n")
}

/// Sets blocks in rows, as words are set in lines. A row has at least one block, so a `max_width`
/// of 0 stacks them.
pub(super) fn flow(blocks: Vec<Block>, max_width: f64) -> Block {
    let mut whole = Block::default();
    let mut x = 0.0;
    let mut y = 0.0;
    for block in blocks {
        if x > 0.0 && x + block.width > max_width {
            x = 0.0;
            y = whole.height + GAP;
        }
        whole.markup += &translate(x, y, &block.markup);
        whole.width = whole.width.max(x + block.width);
        whole.height = whole.height.max(y + block.height);
        x += block.width + GAP;
    }
    whole
}

/// Puts a frame with a heading around a block.
pub(super) fn framed(frame: Frame, heading: &str, content: &Block) -> Block {
    let (class, heading_class) = match frame {
        Frame::Panel => ("panel", "name"),
        Frame::Bridge => ("bridge", "dim"),
    };
    let width = content.width + 2.0 * GAP;
    let height = content.height + HEADING_HEIGHT + GAP;

    let mut markup = rectangle(class, 0.0, 0.0, width, height);
    markup += &label(heading_class, GAP, 16.0, &shorten(heading, LONGEST_HEADING));
    markup += &translate(GAP, HEADING_HEIGHT, &content.markup);
    Block {
        width,
        height,
        markup,
    }
}
