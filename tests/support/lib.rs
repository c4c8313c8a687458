//! What the tests and the benchmark share.

mod cabling;
mod check;
mod drivers;
mod http;
mod node;
mod paths;
mod python;
mod report;
mod rig;
mod shell;
mod skip;
mod terminal;
mod wait;

pub use serde_json::{Value, json};

pub use self::cabling::cabled_reports;
pub use self::check::{assert_has, column, names};
pub use self::http::Http;
pub use self::node::{FAST, Node};
pub use self::paths::{binary, checkout};
pub use self::python::python;
pub use self::report::MadeUpReport;
pub use self::rig::{Rig, can_run, programs, tools};
pub use self::shell::{Background, Output, Shell};
pub use self::skip::{has_program, is_root, skip};
pub use self::terminal::Terminal;
pub use self::wait::{BUILD_TIMEOUT, wait_for, wait_for_text};
