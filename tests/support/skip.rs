//! Skips a test that cannot run on this machine.

use std::io::{self, Write};
use std::{env, thread};

/// Reports that this test cannot run here. Under `CI=true`, that fails the test unless
/// `ALLOW_SKIPS=true`.
pub fn skip(why: &str) {
    let test = thread::current();
    let line = format!(
        "SKIPPED {}: {}\n",
        test.name().unwrap_or_default(),
        why.trim()
    );
    assert!(
        !is_true("CI") || is_true("ALLOW_SKIPS"),
        "under CI=true no test may be skipped\n{line}"
    );

    // The test runner would hide what `eprintln!` prints.
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn is_true(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| value == "true")
}

/// Whether this process is root. If not, the test is reported as skipped.
pub fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        skip("not root");
    }
    is_root
}

/// Whether a program is on the `PATH`. If not, the test is reported as skipped.
pub fn has_program(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap();
    let is_found = env::split_paths(&path).any(|folder| folder.join(name).is_file());
    if !is_found {
        skip(&format!("{name} is not installed"));
    }
    is_found
}
