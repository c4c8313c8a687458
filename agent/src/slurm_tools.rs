//! Runs Slurm's own programs. Its hooks start with no `PATH`.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::failure::{Code, Result, cannot};

const FOLDERS: &str = "/usr/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin:/opt/slurm/bin:/opt/slurm/sbin";

fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).chain(std::env::split_paths(FOLDERS)).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// What the program prints.
pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let path = find(program)
        .ok_or_else(|| Code::Failed.because(format!("{program} is neither on the PATH nor in {FOLDERS}")))?;
    let output = Command::new(&path).args(arguments).stdin(Stdio::null()).output().map_err(cannot("run", &path))?;
    let [out, error] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    match error.lines().chain(out.lines()).next() {
        _ if output.status.success() => Ok(out.into_owned()),
        why => Err(Code::Failed.because(format!("{program} failed: {}", why.unwrap_or("it gave no reason")))),
    }
}

/// The config that gets these gres isolated, if the installed Slurm would not isolate them.
pub fn isolation_advice(gres: &str) -> Option<String> {
    devagent_exporters::slurm::isolation_advice(&run("slurmd", &["-V"]).ok()?, gres)
}
