//! Where the binary under test and its sources are.

use std::env;
use std::path::{Path, PathBuf};

/// Returns the binary that `DEVAGENT_TEST_BINARY` names, or else the one that Cargo has built.
pub fn binary() -> PathBuf {
    if let Some(path) = env::var_os("DEVAGENT_TEST_BINARY") {
        return PathBuf::from(path);
    }

    // Cargo puts the binary one folder above the tests and the examples.
    let this_program = env::current_exe().unwrap();
    this_program.ancestors().nth(2).unwrap().join("devagent")
}

/// Returns the root of the repository.
pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .unwrap()
        .to_owned()
}
