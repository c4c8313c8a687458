//! A report's file: one JSON object on three lines.
//!
//! ```text
//! {"version":1,"crc32":"8 hex digits",
//! "totals":{…},
//! "part":{…}}
//! ```
//!
//! The checksum covers the last two lines. A sum over many reports parses only the short second
//! line, and still notices damage anywhere in the file.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use devagent_catalog::text;
use serde::{Deserialize, Serialize};

use crate::base::digest;
use crate::base::versioned::{self, Unreadable};
use crate::protocol::job_report::{JobPart, Sums};

const VERSION: u32 = 1;
const FIRST_LINE_START: &str = "{\"version\":1,\"crc32\":\"";
const FIRST_LINE_END: &str = "\",\n";
const TOTALS_START: &str = "\"totals\":";
const TOTALS_END: &str = ",\n";
const PART_START: &str = "\"part\":";
const PART_END: &str = "}\n";

/// All that a sum needs of a part that lies wholly inside its time range.
#[derive(Debug, Serialize, Deserialize)]
pub struct Totals<'a> {
    /// The digest of [`JobPart::key`].
    #[serde(borrow)]
    pub key: Cow<'a, str>,
    pub uid: Option<u32>,
    pub user: Option<Cow<'a, str>>,
    pub account: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub node: Cow<'a, str>,
    start_ms: u64,
    end_ms: u64,
    /// The sums of each model of accelerator.
    pub models: Vec<(Option<Cow<'a, str>>, Sums)>,
}

impl<'a> Totals<'a> {
    /// Counts only what lies between the two times.
    pub fn of(part: &'a JobPart, since: Option<SystemTime>, until: Option<SystemTime>) -> Self {
        let mut models: Vec<(Option<Cow<'a, str>>, Sums)> = Vec::new();
        for device in &part.devices {
            if device.nic || device.nested {
                continue;
            }
            let model = device.model.as_deref().map(Cow::from);
            let sums = part.sums_between(device, since, until);
            match models.iter_mut().find(|(other, _)| *other == model) {
                Some((_, total)) => *total += sums,
                None => models.push((model, sums)),
            }
        }

        Self {
            key: digest::of(&part.key()).into(),
            uid: part.uid,
            user: part.user.as_deref().map(Cow::from),
            account: part.account.as_deref().map(Cow::from),
            node: part.node.as_str().into(),
            start_ms: unix_millis(part.start),
            end_ms: unix_millis(part.end),
            models,
        }
    }

    pub fn start(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.start_ms)
    }

    pub fn end(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.end_ms)
    }
}

fn unix_millis(time: SystemTime) -> u64 {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
    u64::try_from(since_epoch.unwrap_or_default().as_millis()).unwrap_or(u64::MAX)
}

#[derive(Debug, thiserror::Error)]
pub enum Defect {
    #[error("it is cut short")]
    Cut,
    #[error("it is damaged")]
    Damaged,
    #[error("it is damaged ({0})")]
    Malformed(#[from] serde_json::Error),
    #[error("it has format version {0}, and this devagent reads up to {VERSION}")]
    Newer(u32),
}

pub fn encode(part: &JobPart) -> serde_json::Result<String> {
    let totals = serde_json::to_string(&Totals::of(part, None, None))?;
    let part = serde_json::to_string(part)?;
    let body = format!("{TOTALS_START}{totals}{TOTALS_END}{PART_START}{part}{PART_END}");
    let checksum = crc32(body.as_bytes());
    Ok(format!(
        "{FIRST_LINE_START}{checksum:08x}{FIRST_LINE_END}{body}"
    ))
}

pub fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// A file whose checksum is right.
#[derive(Debug)]
pub struct Report<'a> {
    totals: &'a [u8],
    part: &'a [u8],
}

impl<'a> Report<'a> {
    /// Rids the bytes of a byte order mark and of CRLF, if a copy has gained those.
    pub fn verify(bytes: &'a mut Vec<u8>) -> Result<Self, Defect> {
        if !bytes.starts_with(b"{") || bytes.ends_with(b"\r\n") {
            *bytes = text::decode(bytes).replace("\r\n", "\n").into_bytes();
        }
        Self::split(bytes).ok_or_else(|| diagnose(bytes))
    }

    fn split(bytes: &'a [u8]) -> Option<Self> {
        let rest = bytes.strip_prefix(FIRST_LINE_START.as_bytes())?;
        let (checksum, rest) = rest.split_at_checked(8)?;
        let body = rest.strip_prefix(FIRST_LINE_END.as_bytes())?;
        if u32::from_str_radix(str::from_utf8(checksum).ok()?, 16) != Ok(crc32(body)) {
            return None;
        }

        let (totals, part) = body.split_at(memchr::memchr(b'\n', body)? + 1);
        Some(Self {
            totals: between(totals, TOTALS_START, TOTALS_END)?,
            part: between(part, PART_START, PART_END)?,
        })
    }

    pub fn totals(&self) -> Result<Totals<'a>, Defect> {
        Ok(serde_json::from_slice(self.totals)?)
    }

    pub fn part(&self) -> Result<JobPart, Defect> {
        Ok(serde_json::from_slice(self.part)?)
    }
}

fn between<'a>(line: &'a [u8], start: &str, end: &str) -> Option<&'a [u8]> {
    line.strip_prefix(start.as_bytes())?
        .strip_suffix(end.as_bytes())
}

fn diagnose(bytes: &[u8]) -> Defect {
    if let Err(Unreadable::Newer { found, .. }) = versioned::version_of(bytes, VERSION) {
        return Defect::Newer(found);
    }

    let starts_right = bytes
        .iter()
        .zip(FIRST_LINE_START.as_bytes())
        .all(|(a, b)| a == b);
    if starts_right && memchr::memchr_iter(b'\n', bytes).count() < 3 {
        return Defect::Cut;
    }
    Defect::Damaged
}
