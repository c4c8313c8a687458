//! `usage`: the device hours that were held, busy and idle.

use std::path::PathBuf;
use std::time::SystemTime;

use clap::Args;
use devagent_catalog::text;
use serde_json::json;

use crate::base::failure::{Code, Result};
use crate::base::time::stamp;
use crate::cli::commands::history::parse_moment;
use crate::cli::commands::job::shared_folder::has_history;
use crate::cli::table::{self, Column, Fit};
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::client::job_parts;
use crate::config::global::Global;
use crate::protocol::job_report::PartsQuery;
use crate::reports::tally::{By, Question, Row, Tally};
use crate::reports::{Omissions, scan};
use crate::site_rules;

const JOULES_PER_KWH: f64 = 3.6e6;

#[derive(Debug, Args)]
pub struct Usage {
    /// Folders of job reports [default: this node's history, or jobs.reports on a node that has none]
    #[arg(value_name = "FOLDER")]
    folders: Vec<PathBuf>,
    /// What each row is for
    #[arg(long, value_enum, default_value = "user", ignore_case = true)]
    by: By,
    /// From this time on: 2h, 2026-12-24 or "2026-12-24 18:00"
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    since: Option<SystemTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    until: Option<SystemTime>,
    /// Read the history in this state folder, and ask no agent
    #[arg(long, value_name = "DIR", conflicts_with = "folders")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

struct Answer {
    tally: Tally,
    omissions: Omissions,
    warnings: Vec<String>,
}

impl Usage {
    pub fn execute(self, global: &Global) -> Result<()> {
        if let (Some(since), Some(until)) = (self.since, self.until)
            && since > until
        {
            return Err(Code::Usage.because("--since is later than --until"));
        }

        let answer = if self.folders.is_empty() {
            self.sum_default_source(global)?
        } else {
            self.sum_folders(global, &self.folders)?
        };
        for warning in &answer.warnings {
            terminal::warn(warning);
        }
        if answer.omissions.own_only {
            terminal::note("only your own jobs are counted, since the site hides the others");
        }

        let rows = answer.tally.rows();
        if self.json {
            terminal::print_json(&json!({
                "schema": 1,
                "by": self.by,
                "rows": rows,
                "reports": answer.tally.parts,
                "unreadable_count": answer.omissions.unreadable_count,
                "unreadable": answer.omissions.unreadable,
                "own_only": answer.omissions.own_only,
                "warnings": answer.warnings,
            }))
        } else if self.csv {
            terminal::print(&csv(&rows))
        } else {
            terminal::print_styled(&render(self.by, rows, answer.tally.total()))
        }
    }

    fn question(&self) -> Question {
        Question {
            by: self.by,
            since: self.since,
            until: self.until,
        }
    }

    fn sum_default_source(&self, global: &Global) -> Result<Answer> {
        if self.state_dir.is_none()
            && !has_history(global)?
            && let Some(folder) = global.config_file().load()?.jobs.reports
        {
            return self.sum_folders(global, &[folder]);
        }

        let query = PartsQuery {
            since: self.since.map(stamp),
            until: self.until.map(stamp),
            ..PartsQuery::default()
        };
        let mut tally = Tally::new(self.question());
        let state_dir = self.state_dir.as_deref();
        let gaps = job_parts::each(global, state_dir, &query, &mut |part| tally.add(&part))?;
        Ok(Answer {
            tally,
            omissions: Omissions {
                own_only: gaps.own_only,
                ..Omissions::default()
            },
            warnings: gaps.warnings,
        })
    }

    fn sum_folders(&self, global: &Global, folders: &[PathBuf]) -> Result<Answer> {
        let config = global.config_file().load()?;
        let viewer = site_rules::own_viewer(&open_machine(global)?.root, &config);
        let (tally, omissions) = scan::sum(folders, self.question(), viewer)?;
        Ok(Answer {
            tally,
            warnings: omissions.warnings(),
            omissions,
        })
    }
}

fn render(by: By, mut rows: Vec<Row>, total: Row) -> String {
    if rows.is_empty() {
        return "No device was held.\n".to_owned();
    }
    let has_unknown_time = total.unknown_hours > 0.0;
    let decimals = decimals_for(total.held_hours);
    let kwh_decimals = decimals_for(total.energy_joules.unwrap_or(0.0) / JOULES_PER_KWH);
    if rows.len() > 1 {
        rows.push(total);
    }

    let title = match by {
        By::User => "USER",
        By::Account => "ACCOUNT",
        By::Node => "NODE",
        By::Model => "MODEL",
    };
    let mut columns = vec![
        Column::new(title, Fit::Cut, &rows, |row| Some(row.name.clone())),
        Column::new("HELD", Fit::Right, &rows, |row| {
            hours(row.held_hours, decimals)
        }),
        Column::new("BUSY", Fit::Right, &rows, |row| {
            hours(row.busy_hours, decimals)
        }),
        Column::new("IDLE", Fit::Right, &rows, |row| {
            hours(row.idle_hours, decimals)
        }),
    ];
    if has_unknown_time {
        columns.push(Column::new("UNKNOWN", Fit::Right, &rows, |row| {
            hours(row.unknown_hours, decimals)
        }));
    }
    columns.push(Column::new("IDLE SHARE", Fit::Right, &rows, idle_share));
    columns.push(Column::new("ENERGY", Fit::Right, &rows, |row| {
        energy(row, kwh_decimals)
    }));
    table::render(&columns, Some(terminal::width()))
}

/// A small total gets more decimals, so that a trial of a minute does not read as nothing.
fn decimals_for(total: f64) -> usize {
    if total < 10.0 { 3 } else { 1 }
}

fn hours(hours: f64, decimals: usize) -> Option<String> {
    Some(format!("{hours:.decimals$} h"))
}

fn energy(row: &Row, decimals: usize) -> Option<String> {
    let kwh = row.energy_joules? / JOULES_PER_KWH;
    Some(format!("{kwh:.decimals$} kWh"))
}

/// Of the time for which the load is known.
fn idle_share(row: &Row) -> Option<String> {
    let known = row.busy_hours + row.idle_hours;
    (known > 0.0).then(|| terminal::percent(row.idle_hours / known))
}

fn csv(rows: &[Row]) -> String {
    let mut lines =
        "name,held_hours,busy_hours,idle_hours,unknown_hours,energy_joules\n".to_owned();
    for row in rows {
        let energy = row.energy_joules.map(|joules| format!("{joules:.1}"));
        lines += &format!(
            "{},{:.6},{:.6},{:.6},{:.6},{}\n",
            csv_text(&row.name),
            row.held_hours,
            row.busy_hours,
            row.idle_hours,
            row.unknown_hours,
            energy.unwrap_or_default()
        );
    }
    lines
}

/// A spreadsheet takes a cell that starts with anything but a letter for a formula, a number or a
/// date, even in quotes. An apostrophe keeps it text.
fn csv_text(name: &str) -> String {
    let mut cell = text::printable(name);
    let is_word = cell
        .trim_start_matches(['(', '_'])
        .starts_with(char::is_alphabetic);
    if !is_word {
        cell.insert(0, '\'');
    }
    // In some languages, a spreadsheet splits a line at semicolons.
    if cell.contains([',', ';', '"']) {
        cell = format!("\"{}\"", cell.replace('"', "\"\""));
    }
    cell
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        for (name, cell) in [
            ("ada", "ada"),
            ("(none)", "(none)"),
            ("NVIDIA H100", "NVIDIA H100"),
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("-x", "'-x"),
            ("@SUM(A1)", "'@SUM(A1)"),
            (" =1", "' =1"),
            ("\t=1", "'\\t=1"),
            ("007", "'007"),
            ("a\n=1", "a\\n=1"),
            ("a;=1", "\"a;=1\""),
            ("=A(\"x\",1)", "\"'=A(\"\"x\"\",1)\""),
        ] {
            assert_eq!(csv_text(name), cell);
        }
    }
}
