//! The machines that are measured.

use std::path::PathBuf;

use devagent_tests::*;

pub const P5: &str = "p5.48xlarge";
pub const TRN2: &str = "trn2.48xlarge";
pub const LARGE: &str = "large";

pub enum Machines {
    /// This folder has a tree for each machine.
    Trees(PathBuf),
    /// Built-in demos stand in for the trees.
    Demos,
}

impl Machines {
    /// Makes a node with a copy of a machine, which the benchmark may change.
    pub fn node(&self, name: &str) -> Node {
        let Self::Trees(folder) = self else {
            return Node::new(demo_for(name));
        };

        let mut node = Node::empty();
        // Without the `sync`, the kernel would write the copy out during the measurement.
        node.ok(&format!("cp -a {} root; sync", folder.join(name).display()));
        node.set("DEVAGENT_ROOT", node.path("root").display());
        node
    }
}

fn demo_for(machine: &str) -> &'static str {
    match machine {
        P5 => "h100",
        TRN2 => "trn3",
        _ => "mi300x-cpx",
    }
}
