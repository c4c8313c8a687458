//! `topo`: how the devices are connected.

mod marks;
mod matrix;
mod svg;
mod tree;

use std::path::PathBuf;

use clap::Args;
use devagent_catalog::Selector;

use self::marks::Marks;
use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::cli::{direct_paths, terminal};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;

#[derive(Debug, Args)]
pub struct Topo {
    /// Only these devices
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// The distance of every pair, in place of the tree
    #[arg(long)]
    matrix: bool,
    /// A picture, in place of the tree
    #[arg(long, conflicts_with = "matrix")]
    svg: bool,
    /// Write to this file; a name that ends in .svg implies --svg
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Topo {
    pub fn execute(self, global: &Global) -> Result<()> {
        let extension = self.output_extension().unwrap_or_default();
        if ["png", "jpg", "jpeg", "pdf"].contains(&extension.as_str()) {
            let message = format!("pictures are SVG, not {extension}; name a .svg file");
            return Err(Code::Usage.because(message));
        }

        let (backend, inventory) =
            Backend::for_reading(global, Purpose::Inspect, terminal::notify)?;
        let mut inventory = direct_paths::complete(global, &backend, inventory)?;
        let marks = Marks::of(&inventory);
        Selector::narrow(&self.selectors, &mut inventory)?;

        let text = if self.svg || (!self.matrix && extension == "svg") {
            svg::render(&inventory, &marks)
        } else if inventory.devices.is_empty() {
            "No devices.\n".to_owned()
        } else if self.matrix {
            matrix::render(&inventory, &marks)
        } else {
            tree::render(&inventory, &marks)
        };
        match &self.output {
            Some(path) => files::replace(path, text.as_bytes(), 0o644, Durability::Power),
            None => terminal::print(&text),
        }
    }

    /// The extension of the output file's name, in lower case.
    fn output_extension(&self) -> Option<String> {
        let extension = self.output.as_ref()?.extension()?.to_str()?;
        Some(extension.to_ascii_lowercase())
    }
}
