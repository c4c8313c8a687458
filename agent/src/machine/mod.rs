//! Opens and scans the machine that a command looks at.

mod configure;
pub mod host;
pub mod host_program;
pub mod kernel_log;
pub mod neighbours;
pub mod nvidia;
pub mod probe_process;
pub mod scanner;
