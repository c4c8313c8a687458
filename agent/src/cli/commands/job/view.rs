//! A job's report as text that fits a screen.

use std::time::Duration;

use devagent_catalog::text;
use itertools::Itertools;

use crate::cli::commands::history::describe_energy;
use crate::cli::table::{self, Cell, Column, Fit};
use crate::cli::terminal::{self, BAD};
use crate::history::report::{DeviceReport, Report};

/// With the heading and three remarks, these fill 24 lines.
const MAX_ROWS: usize = 16;
const GRAPH_LEVELS: [char; 8] = ['_', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
const GRAPH_UNKNOWN: char = '·';
/// Less unknown time than this is not worth a word.
const MIN_UNKNOWN_SHARE: f64 = 0.1;

pub fn render(report: &Report) -> String {
    let (nics, accelerators): (Vec<_>, Vec<_>) =
        report.devices.iter().partition(|device| device.nic);
    let (shown, left_out) = choose(accelerators);

    let mut output = terminal::wrapped("", 2, &heading(report));
    if !shown.is_empty() {
        output += &accelerator_table(report, &shown);
    }
    if !left_out.is_empty() {
        output += &describe_left_out(&left_out);
    }

    if !nics.is_empty() && shown.len() + nics.len() <= MAX_ROWS {
        output += &nic_table(report, &nics);
    } else if !nics.is_empty() {
        output += &describe_nics(&nics);
    }

    output.extend(describe_unknown(report));
    if !report.remarks.is_empty() {
        output.push('\n');
    }
    for remark in &report.remarks {
        output += &terminal::wrapped("", 2, remark);
    }
    output
}

/// `Job 4711 (train) of alice, account physics: ran for 2h 5m on n1`
fn heading(report: &Report) -> String {
    let noun = if report.is_of_lease {
        "Lease"
    } else if report.scheduler.as_deref() == Some("kubernetes") {
        "Pod"
    } else {
        "Job"
    };
    let mut heading = format!("{noun} {}", report.job);
    if let Some(name) = report.name.as_ref().filter(|name| !name.is_empty()) {
        heading += &format!(" ({name})");
    }
    match (&report.user, report.uid) {
        (Some(user), _) => heading += &format!(" of {user}"),
        (None, Some(uid)) => heading += &format!(" of uid {uid}"),
        (None, None) => {}
    }
    if let Some(account) = report.account.as_ref().filter(|_| noun != "Pod") {
        heading += &format!(", account {account}");
    }

    let verb = if report.running { "has run" } else { "ran" };
    let time = terminal::duration(Duration::try_from_secs_f64(report.seconds).unwrap_or_default());
    let nodes = report
        .devices
        .iter()
        .map(|device| &device.node)
        .unique()
        .collect_vec();
    let place = match nodes[..] {
        [node] => node.clone(),
        _ => text::counted(nodes.len(), "node"),
    };
    format!("{heading}: {verb} for {time} on {place}")
}

fn describe_unknown(report: &Report) -> Option<String> {
    let devices = report.devices.iter();
    let unknown: f64 = devices.clone().map(|device| device.unknown_seconds).sum();
    let held: f64 = devices.map(|device| device.held_seconds).sum();
    if unknown <= MIN_UNKNOWN_SHARE * held {
        return None;
    }
    let share = terminal::percent(unknown / held);
    Some(format!("The load is unknown for {share} of the time.\n"))
}

/// Of too many devices, those with a fault are shown, then those that were slowed most, then the
/// least busy. Returns them in the report's order, and the others.
fn choose(devices: Vec<&DeviceReport>) -> (Vec<&DeviceReport>, Vec<&DeviceReport>) {
    if devices.len() <= MAX_ROWS {
        return (devices, Vec::new());
    }

    let by_concern =
        (0..devices.len()).sorted_by(|&a, &b| concern(devices[b]).total_cmp(&concern(devices[a])));
    let mut chosen = by_concern.collect_vec();
    let others = chosen.split_off(MAX_ROWS - 1);
    chosen.sort_unstable();
    (
        chosen.into_iter().map(|index| devices[index]).collect(),
        others.into_iter().map(|index| devices[index]).collect(),
    )
}

fn concern(device: &DeviceReport) -> f64 {
    if !device.faults.is_empty() {
        return f64::INFINITY;
    }
    2.0 * device.slowed_share.unwrap_or(0.0) - device.mean_busy.unwrap_or(1.0)
}

fn describe_left_out(devices: &[&DeviceReport]) -> String {
    let loads = devices.iter().filter_map(|device| device.mean_busy);
    let range = match loads.minmax().into_option() {
        Some((least, most)) => format!(
            ", {} to {} busy",
            terminal::percent(least),
            terminal::percent(most)
        ),
        None => String::new(),
    };
    format!("and {} more{range}; --json has all\n", devices.len())
}

fn describe_nics(nics: &[&DeviceReport]) -> String {
    let sent = nics
        .iter()
        .filter_map(|nic| nic.sent_bytes)
        .reduce(u64::saturating_add);
    let received = nics
        .iter()
        .filter_map(|nic| nic.received_bytes)
        .reduce(u64::saturating_add);
    let count = text::counted(nics.len(), "NIC");
    match (sent, received) {
        (Some(sent), Some(received)) => {
            format!(
                "{count} sent {} and received {}\n",
                traffic(sent),
                traffic(received)
            )
        }
        _ => format!("{count}, whose traffic is unknown\n"),
    }
}

fn accelerator_table(report: &Report, rows: &[&DeviceReport]) -> String {
    let mut columns = naming_columns(report, "DEVICE", rows);
    columns.push(Column::new("BUSY", Fit::Right, rows, |device| {
        device.mean_busy.map(terminal::percent)
    }));
    let optional = [
        Column::new("OVER TIME", Fit::Left, rows, |device| graph(device)),
        Column::new("PEAK MEMORY", Fit::Right, rows, |device| memory(device)),
        Column::new("ENERGY", Fit::Right, rows, |device| {
            device.energy_joules.map(describe_energy)
        }),
        Column::new("SLOWED", Fit::Cut, rows, |device| slowed(device)),
        Column::new("FAULT", Fit::Cut, rows, |device| faults(device)),
    ];
    columns.extend(optional.into_iter().filter(|column| !column.is_empty()));
    table::render(&columns, Some(terminal::width()))
}

fn nic_table(report: &Report, rows: &[&DeviceReport]) -> String {
    let mut columns = naming_columns(report, "NIC", rows);
    columns.push(Column::new("SENT", Fit::Right, rows, |nic| {
        nic.sent_bytes.map(traffic)
    }));
    columns.push(Column::new("RECEIVED", Fit::Right, rows, |nic| {
        nic.received_bytes.map(traffic)
    }));
    if rows.iter().any(|nic| !nic.faults.is_empty()) {
        columns.push(Column::new("FAULT", Fit::Cut, rows, |nic| faults(nic)));
    }
    table::render(&columns, Some(terminal::width()))
}

/// The task, the run and the node are shown only where the report has several.
fn naming_columns(report: &Report, title: &'static str, rows: &[&DeviceReport]) -> Vec<Column> {
    let all = report.devices.iter();
    let mut columns = Vec::new();
    if !all.clone().map(|device| &device.job).all_equal() {
        columns.push(Column::new("JOB", Fit::Left, rows, |device| {
            Some(device.job.clone())
        }));
    }
    if !all.clone().map(|device| device.run).all_equal() {
        columns.push(Column::new("RUN", Fit::Right, rows, |device| {
            Some(device.run)
        }));
    }
    if !all.map(|device| &device.node).all_equal() {
        columns.push(Column::new("NODE", Fit::Cut, rows, |device| {
            Some(device.node.clone())
        }));
    }
    columns.push(Column::new(title, Fit::Left, rows, |device| {
        let note = if device.shared { " (shared)" } else { "" };
        Some(format!("{}{note}", device.name))
    }));
    columns
}

/// `31/40 GiB`
fn memory(device: &DeviceReport) -> Option<String> {
    let peak = device.peak_memory_bytes?;
    Some(match device.memory_bytes {
        Some(size) => format!("{}/{}", terminal::gibibytes(peak), terminal::size(size)),
        None => terminal::fine_size(peak),
    })
}

/// `60% thermal`, with the reason that held longest.
fn slowed(device: &DeviceReport) -> Option<String> {
    let share = terminal::percent(device.slowed_share?);
    Some(match device.slowed_by.first() {
        Some(reason) => format!("{share} {reason}"),
        None => share,
    })
}

fn faults(device: &DeviceReport) -> Cell {
    if device.faults.is_empty() {
        return None::<String>.into();
    }
    Cell::styled(device.faults.iter().map(|fault| &fault.code).join(","), BAD)
}

fn graph(device: &DeviceReport) -> Option<String> {
    if device.busy_over_time.is_empty() {
        return None;
    }
    Some(
        device
            .busy_over_time
            .iter()
            .map(|busy| busy.map_or(GRAPH_UNKNOWN, level))
            .collect(),
    )
}

/// It rounds up, so that the least use shows.
fn level(busy: f64) -> char {
    let top = GRAPH_LEVELS.len() - 1;
    let index = (0..top).find(|&index| busy <= index as f64 / top as f64);
    GRAPH_LEVELS[index.unwrap_or(top)]
}

/// `1.2 TB`
fn traffic(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}
