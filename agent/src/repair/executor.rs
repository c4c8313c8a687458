//! The privileged process. It takes one order, checks for itself that nobody uses what the order
//! hits, carries it out, and ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::nvidia::{self, NvmlReport, NvmlStatus};
use devagent_catalog::{Device, Inventory, ResetMethod, ResetScope, Root, text};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::{process, program};
use crate::repair::order::{self, Order, Receipt, Task};
use crate::repair::state::ON_A_RECORDING;
use crate::repair::users::{self, Daemons};
use crate::repair::{sentinel, vendor_program};

const ORDER_TIMEOUT: Duration = Duration::from_secs(10);
const RESET_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(30);
const LET_GO_TIMEOUT: Duration = Duration::from_secs(10);
const READY_INTERVAL: Duration = Duration::from_millis(250);

/// The last order. It is written before the order is carried out, and again after.
#[derive(Serialize, Deserialize)]
struct Last {
    id: String,
    receipt: Receipt,
}

/// Serves the connection that is this process's standard input. `socket` is the agent's.
pub fn serve(root: &Root, socket: &Path) -> Result<()> {
    let failed = |error: io::Error| Code::Failed.because(format!("cannot take an order: {error}"));
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(failed)?);
    let peer = rustix::net::sockopt::socket_peercred(&stream).map_err(|it| failed(it.into()))?;
    if !peer.uid.is_root() && peer.uid.as_raw() != process::own_uid() {
        return Err(Code::Forbidden.because("only root and the agent may give an order"));
    }

    stream
        .set_read_timeout(Some(ORDER_TIMEOUT))
        .map_err(failed)?;
    let order: Order = order::read_line(&stream).map_err(failed)?;
    let receipt = match carry_out_once(&order, root, &socket.with_added_extension("order")) {
        Ok(receipt) => receipt,
        Err(failure) => Receipt::Failed(failure.message),
    };
    // The agent may have been killed. The next one asks again.
    order::write_line(&stream, &receipt).map_err(failed)
}

fn carry_out_once(order: &Order, root: &Root, path: &Path) -> Result<Receipt> {
    let _lock = files::lock(&path.with_added_extension("lock"), || {})?;
    if let Some(bytes) = files::read(path)?
        && let Ok(last) = serde_json::from_slice::<Last>(&bytes)
        && last.id == order.id
    {
        return Ok(last.receipt);
    }

    write_down(order, &Receipt::Failed("it was cut off".to_owned()), path)?;
    let receipt = match carry_out(&order.task, root) {
        Ok(()) => Receipt::Done,
        Err(failure) if failure.code == Code::Busy => Receipt::Busy(failure.message),
        Err(failure) => Receipt::Failed(failure.message),
    };
    write_down(order, &receipt, path)?;
    Ok(receipt)
}

fn write_down(order: &Order, receipt: &Receipt, path: &Path) -> Result<()> {
    let last = serde_json::json!(Last {
        id: order.id.clone(),
        receipt: receipt.clone(),
    });
    files::replace(path, last.to_string().as_bytes(), 0o600, Durability::Power)
}

fn carry_out(task: &Task, root: &Root) -> Result<()> {
    if !root.is_live() {
        return Err(Code::Failed.because(ON_A_RECORDING));
    }
    let inventory = devagent_catalog::scan_devices(root, Some(&NvmlReport::empty(NvmlStatus::Off)));
    match task {
        Task::Reset(scope) => reset(scope, &inventory, root),
        Task::Reboot => reboot(&inventory, root),
        Task::RaiseSentinel => sentinel::raise(root),
        Task::LowerSentinel => sentinel::lower(root),
    }
}

fn reboot(inventory: &Inventory, root: &Root) -> Result<()> {
    if !root.is_host() {
        return Err(Code::Failed.because("the agent reads another root than its own"));
    }
    let devices = inventory.devices.iter().collect_vec();
    let opener = users::find_opener(&devices, inventory, root, Daemons::Ignored);
    if let Some(obstacle) = opener.or_else(|| users::why_no_reboot(root)) {
        return Err(Code::Busy.because(obstacle));
    }
    run("systemctl", &["reboot"], PROGRAM_TIMEOUT, root)?;
    Ok(())
}

fn reset(scope: &ResetScope, inventory: &Inventory, root: &Root) -> Result<()> {
    let hits = scope.devices(inventory);
    let card = hits.iter().find(|device| device.pci == Some(scope.card));
    let Some(card) = card.filter(|card| card.reset_scope(inventory).is_some()) else {
        let message = format!("there is no card at {} that devagent resets", scope.card);
        return Err(Code::Failed.because(message));
    };
    if let Some(opener) = users::find_opener(&hits, inventory, root, Daemons::Ignored) {
        return Err(Code::Busy.because(opener));
    }

    let persistent = end_persistence(card, scope, root);
    let result = match last_opener(&hits, inventory, root) {
        Some(opener) => match users::find_opener(&hits, inventory, root, Daemons::Ignored) {
            Some(user) => Err(Code::Busy.because(user)),
            None => Err(Code::Failed.because(opener)),
        },
        None => apply_first_method(card, scope, root),
    };
    for address in persistent {
        set_persistence(&address, "1", root);
    }
    result
}

/// Who still has a device open, once the daemons have had a moment to let go.
fn last_opener(devices: &[&Device], inventory: &Inventory, root: &Root) -> Option<String> {
    let start = Instant::now();
    loop {
        let opener = users::find_opener(devices, inventory, root, Daemons::Counted)?;
        if start.elapsed() > LET_GO_TIMEOUT {
            return Some(opener);
        }
        thread::sleep(READY_INTERVAL);
    }
}

/// NVIDIA's persistence daemon lets go of a card whose persistence mode is turned off. Returns the
/// cards that had it on.
fn end_persistence(card: &Device, scope: &ResetScope, root: &Root) -> Vec<String> {
    let mut persistent = Vec::new();
    if card.family != devagent_catalog::Family::Nvidia {
        return persistent;
    }
    for address in scope.hits.iter().map(ToString::to_string) {
        let query = "--query-gpu=persistence_mode";
        let arguments = ["-i", &address, query, "--format=csv,noheader"];
        match run(nvidia::SMI, &arguments, PROGRAM_TIMEOUT, root) {
            Ok(mode) if mode.trim() == "Enabled" => {
                set_persistence(&address, "0", root);
                persistent.push(address);
            }
            Ok(_) => {}
            Err(failure) => tracing::debug!("the persistence mode is unknown: {failure}"),
        }
    }
    persistent
}

fn set_persistence(address: &str, mode: &str, root: &Root) {
    let arguments = ["-i", address, "-pm", mode];
    if let Err(failure) = run(nvidia::SMI, &arguments, PROGRAM_TIMEOUT, root) {
        tracing::warn!("cannot set the persistence mode of {address}: {failure}");
    }
}

fn apply_first_method(card: &Device, scope: &ResetScope, root: &Root) -> Result<()> {
    let mut lacking = Vec::new();
    for method in card.reset_methods(scope) {
        match method {
            ResetMethod::Program { name, arguments } => {
                if vendor_program::command(name, root).is_none() {
                    lacking.push(name.to_owned());
                    continue;
                }
                let arguments = arguments.iter().map(String::as_str).collect_vec();
                run(name, &arguments, RESET_TIMEOUT, root)?;
            }
            ResetMethod::Write { file, ready } => {
                let Some(path) = existing(&file, root) else {
                    lacking.push(file);
                    continue;
                };
                let opened = File::options().write(true).truncate(true).open(&path);
                let written = opened.and_then(|mut file| file.write_all(b"1"));
                written.map_err(cannot("write", &path))?;
                if let Some((file, wanted)) = ready {
                    wait_until_ready(&file, wanted, root)?;
                }
            }
            ResetMethod::Read { file } => {
                let Some(path) = existing(&file, root) else {
                    lacking.push(file);
                    continue;
                };
                fs::read(&path).map_err(cannot("read", &path))?;
            }
        }
        return Ok(());
    }
    let lacking = text::listed(lacking, "or");
    Err(Code::Failed.because(format!("the node has no {lacking}")))
}

fn existing(file: &str, root: &Root) -> Option<PathBuf> {
    root.locate(file).filter(|path| path.exists())
}

fn wait_until_ready(file: &str, wanted: &str, root: &Root) -> Result<()> {
    let path = root.locate(file).unwrap_or_else(|| file.into());
    let start = Instant::now();
    loop {
        thread::sleep(READY_INTERVAL);
        let state = fs::read_to_string(&path).map_err(cannot("read", &path))?;
        if state.trim().eq_ignore_ascii_case(wanted) {
            return Ok(());
        }
        if start.elapsed() > RESET_TIMEOUT {
            let state = text::printable(state.trim());
            return Err(Code::Failed.because(format!("{file} still says \"{state}\"")));
        }
    }
}

/// Returns what the program prints.
fn run(name: &str, arguments: &[&str], timeout: Duration, root: &Root) -> Result<String> {
    let mut command = vendor_program::command(name, root).unwrap_or_else(|| Command::new(name));
    let stdout = program::stdout_of(command.args(arguments), timeout)
        .map_err(|error| Code::Failed.because(format!("{name} has failed: {error}")))?;
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}
