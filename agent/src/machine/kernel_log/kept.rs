//! The kernel's lines about faults, kept for a ticket. The kernel's own log ends with the reboot that
//! a fault calls for.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use devagent_catalog::{FaultCode, Subject};
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::base::versioned::{self, Leftovers};
use crate::machine::kernel_log::Logged;

const VERSION: u32 = 1;
const MAX_LINES: usize = 256;
/// So that one storm pushes out no other fault's lines.
const MAX_ALIKE: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptLine {
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    pub subject: Subject,
    pub code: FaultCode,
    pub text: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    /// Oldest first.
    lines: Vec<KeptLine>,
}

impl KeptLine {
    /// `None` for a line about an application's own error.
    pub fn of(logged: &Logged) -> Option<Self> {
        let announcement = &logged.announcement;
        Some(Self {
            time: logged.time.unwrap_or_else(SystemTime::now),
            subject: announcement.subject,
            code: announcement.code.clone(),
            text: logged.line.clone()?,
        })
    }
}

fn path_in(state_dir: &Path) -> PathBuf {
    state_dir.join("kernel-lines.json")
}

pub fn load(state_dir: &Path) -> Result<Vec<KeptLine>> {
    let path = path_in(state_dir);
    let Some(bytes) = files::read(&path)? else {
        return Ok(Vec::new());
    };
    match versioned::decode::<Saved>(&bytes, VERSION) {
        Ok((saved, _)) => Ok(saved.lines),
        Err(why) => Err(Code::Failed.because(format!("cannot read {}: {why}", path.display()))),
    }
}

/// Adds lines to the file. One that cannot be read is set aside.
pub fn keep(state_dir: &Path, new: Vec<KeptLine>) -> Result<()> {
    if new.is_empty() {
        return Ok(());
    }
    let path = path_in(state_dir);
    let mut lines = match load(state_dir) {
        Ok(lines) => lines,
        Err(failure) => {
            tracing::warn!("{failure}");
            versioned::set_aside(&path)?;
            Vec::new()
        }
    };

    for line in new {
        add(&mut lines, line);
    }
    let content = versioned::encode(&Saved { lines }, VERSION, &Leftovers::default());
    files::replace(&path, &content, 0o600, Durability::Process)
}

fn add(lines: &mut Vec<KeptLine>, line: KeptLine) {
    let is_alike = |other: &KeptLine| other.subject == line.subject && other.code == line.code;
    if lines.iter().filter(|other| is_alike(other)).count() >= MAX_ALIKE {
        // The first of them may tell the cause.
        let mut alike = (0..lines.len()).filter(|&index| is_alike(&lines[index]));
        if let Some(second) = alike.nth(1) {
            lines.remove(second);
        }
    } else if lines.len() >= MAX_LINES {
        lines.remove(0);
    }
    lines.push(line);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_keeps_its_first_line_and_pushes_out_no_other() {
        let line = |xid: u32, number: usize| KeptLine {
            time: SystemTime::UNIX_EPOCH,
            subject: Subject::SwitchedGpus,
            code: FaultCode::Xid(xid),
            text: number.to_string(),
        };
        let mut lines = vec![line(79, 0)];
        for number in 1..1000 {
            add(&mut lines, line(48, number));
        }

        let texts: Vec<&str> = lines.iter().map(|line| line.text.as_str()).collect();
        assert_eq!(texts.join(" "), "0 1 993 994 995 996 997 998 999");
    }
}
