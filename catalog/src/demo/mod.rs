//! Built-in machines. Each is a tree of files that the real discovery reads, so they are the tests'
//! fixtures too.
//!
//! They follow the drivers' file formats. As on real servers, minors, module ids and uverbs numbers
//! are out of step with PCI order.

mod accel;
mod amd;
mod board;
mod grace;
mod habana;
mod intel;
mod lab;
mod machines;
mod neuron;
mod nvidia;
mod readings;
mod slingshot;
mod tenstorrent;
mod tpu;
mod verbs;

pub use self::machines::Demo;
pub use self::readings::samples;
use crate::root::tree::Tree;
use crate::text;

#[derive(Debug, thiserror::Error)]
#[error("{}", text::unknown("demo machine", .0, all().iter().map(|demo| demo.name)))]
pub struct UnknownDemo(String);

pub fn all() -> &'static [Demo] {
    machines::ALL
}

pub fn tree(name: &str) -> Result<Tree, UnknownDemo> {
    let Some(demo) = all().iter().find(|demo| demo.name == name) else {
        return Err(UnknownDemo(name.to_owned()));
    };
    let board = (demo.build)();
    Ok(board.finish(name))
}
