//! Draws `devagent top` on a built-in machine for the README:
//! `cargo build && cargo run --example picture >docs/top.svg`

use std::time::Duration;

use devagent_tests::*;
use vt100::{Cell, Color, Screen};

const COLUMNS: u16 = 112;
const ROWS: u16 = 22;

// These three are in pixels.
const CELL_WIDTH: u16 = 8;
const CELL_HEIGHT: u16 = 18;
const MARGIN: u16 = 8;

const BACKGROUND: &str = "#16181d";
const PALETTE: [&str; 8] = [
    "#16181d", "#f07178", "#8fd177", "#f2c55c", "#6cb2f5", "#d49cf0", "#5fd0dc", "#dde1e8",
];

/// What decides how a cell is drawn.
#[derive(PartialEq)]
struct Style {
    colour: Color,
    is_bold: bool,
    is_dim: bool,
    is_inverse: bool,
}

impl Style {
    fn of(cell: &Cell) -> Self {
        Self {
            colour: cell.fgcolor(),
            is_bold: cell.bold(),
            is_dim: cell.dim(),
            is_inverse: cell.inverse(),
        }
    }

    fn svg_colour(&self) -> &'static str {
        match self.colour {
            Color::Idx(index) => PALETTE[usize::from(index % 8)],
            Color::Default | Color::Rgb(..) => PALETTE[7],
        }
    }

    fn svg_attributes(&self) -> &'static str {
        if self.is_bold {
            " font-weight='bold'"
        } else if self.is_dim {
            " opacity='.4'"
        } else {
            ""
        }
    }
}

/// A cell, and its left edge in the picture.
struct PlacedCell<'a> {
    x: u16,
    cell: &'a Cell,
}

fn main() {
    let mut node = Node::demo("h100");
    node.configure("telemetry.interval = '2s'");
    let _agent = node.serve();
    let _holders = [node.hold("", "gpu0 gpu1 gpu2"), node.hold("", "gpu3")];
    node.ok("devagent cordon gpu7 --reason fan");

    let top = Terminal::start(&node, "devagent top", COLUMNS, ROWS);
    std::thread::sleep(Duration::from_secs(32));
    print_screen(&top.screen());
}

fn print_screen(screen: &Screen) {
    let width = COLUMNS * CELL_WIDTH + 2 * MARGIN;
    let height = ROWS * CELL_HEIGHT + 2 * MARGIN;
    let size = format!("width='{width}' height='{height}'");

    println!(
        "<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='DejaVu Sans \
         Mono, Menlo, Consolas, monospace' font-size='13'>"
    );
    println!("<rect {size} rx='6' fill='{BACKGROUND}'/>");
    for row in 0..ROWS {
        print_row(screen, row);
    }
    println!("</svg>");
}

fn print_row(screen: &Screen, row: u16) {
    let mut cells = Vec::new();
    for column in 0..COLUMNS {
        if let Some(cell) = screen.cell(row, column) {
            let x = MARGIN + column * CELL_WIDTH;
            cells.push(PlacedCell { x, cell });
        }
    }

    for run in cells.chunk_by(|a, b| Style::of(a.cell) == Style::of(b.cell)) {
        print_run(run, MARGIN + row * CELL_HEIGHT);
    }
}

/// Prints adjacent cells of one style, whose upper edge is at `top`.
fn print_run(run: &[PlacedCell<'_>], top: u16) {
    let style = Style::of(run[0].cell);
    let mut colour = style.svg_colour();
    if style.is_inverse {
        let left = run[0].x;
        let width = run.len() * usize::from(CELL_WIDTH);
        println!("<rect x='{left}' y='{top}' width='{width}' height='17' fill='{colour}'/>");
        colour = BACKGROUND;
    }

    let mut positions = Vec::new();
    let mut text = String::new();
    for PlacedCell { x, cell } in run {
        if !cell.contents().trim().is_empty() {
            positions.push(x.to_string());
            text.push_str(cell.contents());
        }
    }
    if text.is_empty() {
        return;
    }

    let positions = positions.join(" ");
    let baseline = top + 13;
    let attributes = style.svg_attributes();
    println!("<text x='{positions}' y='{baseline}' fill='{colour}'{attributes}>{text}</text>");
}
