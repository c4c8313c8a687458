//! One answer as plain tables.

use std::time::Duration;

use crate::cli::commands::top::cells::{self, ProcessRow};
use crate::cli::table::{self, Column, Fit};
use crate::cli::{terminal, words};
use crate::protocol::usage::{DeviceUsage, Usage};

pub(super) fn render(usage: &Usage, idle: Option<Duration>) -> String {
    if usage.devices.is_empty() {
        return cells::nothing_to_show(idle) + "\n";
    }
    let (nics, accelerators): (Vec<_>, Vec<_>) = usage
        .devices
        .iter()
        .partition(|device| cells::is_nic(device));
    let processes = cells::process_rows(&usage.devices);

    let mut text = String::new();
    for mut columns in [
        device_columns(&accelerators),
        nic_columns(&nics),
        process_columns(&processes),
    ] {
        columns.retain(|column| !column.is_empty());
        if !columns.is_empty() {
            text += &table::render(&columns, Some(terminal::width()));
            text.push('\n');
        }
    }

    let mut summary = cells::summary(usage);
    if usage.demo {
        summary += &format!(" ({})", cells::DEMO);
    }
    text + &terminal::wrapped("", 2, &summary)
}

fn device_columns(devices: &[&DeviceUsage]) -> Vec<Column> {
    vec![
        Column::new("NAME", Fit::Left, devices, |device| {
            Some(device.name.clone())
        }),
        Column::new("MODEL", Fit::Cut, devices, |device| device.model.clone()),
        Column::new("BUSY", Fit::Right, devices, |device| {
            device.busy.map(terminal::percent)
        }),
        Column::new("MEMORY", Fit::Right, devices, |device| {
            cells::memory(device)
        }),
        Column::new("POWER", Fit::Right, devices, |device| cells::power(device)),
        Column::new("TEMP", Fit::Right, devices, |device| {
            cells::temperature(device)
        }),
        Column::new("HELD BY", Fit::Left, devices, |device| {
            cells::holders(device)
        }),
        Column::new("NOTES", Fit::Left, devices, |device| notes(device)),
    ]
}

fn nic_columns(nics: &[&DeviceUsage]) -> Vec<Column> {
    vec![
        Column::new("NIC", Fit::Left, nics, |nic| Some(nic.name.clone())),
        Column::new("SENT", Fit::Right, nics, |nic| {
            cells::traffic(nic.sent_bytes_per_second)
        }),
        Column::new("RECEIVED", Fit::Right, nics, |nic| {
            cells::traffic(nic.received_bytes_per_second)
        }),
        Column::new("ERRORS", Fit::Right, nics, |nic| cells::errors(nic)),
        Column::new("HELD BY", Fit::Left, nics, |nic| cells::holders(nic)),
        Column::new("NOTES", Fit::Left, nics, |nic| notes(nic)),
    ]
}

fn process_columns(rows: &[ProcessRow<'_>]) -> Vec<Column> {
    vec![
        Column::new("DEVICE", Fit::Left, rows, |row| {
            Some(row.device.name.clone())
        }),
        Column::new("PID", Fit::Right, rows, |row| Some(row.process.pid)),
        Column::new("USER", Fit::Left, rows, |row| cells::user(row.process)),
        Column::new("MEMORY", Fit::Right, rows, |row| {
            row.process.memory_bytes.map(terminal::fine_size)
        }),
        Column::new("BELONGS TO", Fit::Left, rows, |row| {
            cells::owner(row.process)
        }),
        Column::new("COMMAND", Fit::Left, rows, |row| {
            row.process.command.clone()
        }),
    ]
}

fn notes(device: &DeviceUsage) -> Option<String> {
    words::non_empty(cells::remarks(device).join(", "))
}
