//! The distance of every pair of devices.

use devagent_catalog::topology::Distance;
use devagent_catalog::{Inventory, text};
use itertools::Itertools;

use crate::cli::commands::topo::marks::Marks;

/// If any name is longer than this, the columns are headed by numbers in place of names.
const LONGEST_HEADING: usize = 7;
/// Follows the distance of a GPU and a NIC between which GPUDirect is hindered.
const HINDERED: char = '!';

pub(super) fn render(inventory: &Inventory, marks: &Marks) -> String {
    let distances = distances(inventory);
    let Headings {
        of_columns,
        of_rows,
    } = headings(inventory);
    let mut codes = Vec::new();
    for (from, row) in inventory.devices.iter().zip(&distances) {
        let mut cells = row.iter().copied().map(Distance::code).collect_vec();
        for (to, cell) in inventory.devices.iter().zip(&mut cells) {
            if marks.is_between(from, to) {
                cell.push(HINDERED);
            }
        }
        codes.push(cells);
    }

    // The matrix is symmetric, so a device's column has the same codes as its row.
    let mut widths = Vec::new();
    for (heading, row) in of_columns.iter().zip(&codes) {
        widths.push(row.iter().map(String::len).fold(heading.len(), usize::max));
    }
    let label_width = of_rows.iter().map(String::len).max().unwrap_or(0);

    let mut matrix = format!("{:label_width$}  {}\n", "", align(&of_columns, &widths));
    for (label, row) in of_rows.iter().zip(&codes) {
        matrix += &format!("{label:label_width$}  {}\n", align(row, &widths));
    }

    let mut legend = legend(&distances);
    if codes.iter().flatten().any(|cell| cell.ends_with(HINDERED)) {
        legend += &format!("{HINDERED:5} has the warning gpudirect; see `devagent doctor`\n");
    }
    format!("{matrix}\n{legend}")
}

/// A row for each device, with its distance to every device.
fn distances(inventory: &Inventory) -> Vec<Vec<Distance>> {
    let mut rows = Vec::new();
    for from in &inventory.devices {
        let row = inventory
            .devices
            .iter()
            .map(|to| Distance::between(&inventory.node, from, to));
        rows.push(row.collect());
    }
    rows
}

struct Headings {
    of_columns: Vec<String>,
    of_rows: Vec<String>,
}

fn headings(inventory: &Inventory) -> Headings {
    let names = inventory
        .devices
        .iter()
        .map(|device| text::printable(&device.name))
        .collect_vec();
    if names.iter().all(|name| name.len() <= LONGEST_HEADING) {
        return Headings {
            of_columns: names.clone(),
            of_rows: names,
        };
    }

    let digits = (names.len() - 1).to_string().len();
    let mut of_columns = Vec::new();
    let mut of_rows = Vec::new();
    for (number, name) in names.iter().enumerate() {
        of_columns.push(number.to_string());
        of_rows.push(format!("{number:digits$} {name}"));
    }
    Headings {
        of_columns,
        of_rows,
    }
}

fn align(cells: &[String], widths: &[usize]) -> String {
    cells
        .iter()
        .zip(widths)
        .map(|(cell, &width)| format!("{cell:>width$}"))
        .join(" ")
}

/// The meaning of each code that the matrix has, from near to far.
fn legend(distances: &[Vec<Distance>]) -> String {
    let mut used = distances.concat();
    used.retain(|&distance| distance != Distance::Same);
    used.sort_by_key(|distance| distance.cost());
    used.into_iter().map(legend_line).unique().collect()
}

fn legend_line(distance: Distance) -> String {
    let mut line = format!("{:5} {distance}", distance.code());
    if let Distance::Link { count, .. } = distance {
        line += &format!(" ({})", text::counted(count as usize, "link"));
    }
    line + "\n"
}
