//! Sets `DEVAGENT_VERSION`: the package's version, and the commit if this is a checkout.

use std::process::Command;

/// What git prints. `None` if there is no git, or if git fails, as it does outside a checkout.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn commit() -> Option<String> {
    // A copy of the source may lie inside another project's checkout.
    git(&["ls-files", "--error-unmatch", "build.rs"])?;

    // The reflog changes whenever HEAD moves.
    let reflog = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    println!("cargo::rerun-if-changed={reflog}");

    git(&["rev-parse", "--short=12", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let version = env!("CARGO_PKG_VERSION");
    match commit() {
        Some(commit) => println!("cargo::rustc-env=DEVAGENT_VERSION={version} ({commit})"),
        None => println!("cargo::rustc-env=DEVAGENT_VERSION={version}"),
    }
}
