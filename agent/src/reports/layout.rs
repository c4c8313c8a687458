//! The names in the shared folder. They are part of the stored format.
//!
//! ```text
//! 2027-01/4711.n1.1798761600.KEY.json    a report that everyone may read: job, node, end, key
//! 2027-01/11/47/…                        where a folder's files go once it is full
//! 2027-01/4714.see-4711_3                Slurm's number of an array's task
//! private/00/1000/2027-01/…              the same, for root and uid 1000 alone
//! private/index/2027-01/4711.uid-1000    whose job it is, for root alone
//! ```
//!
//! The month is that of the part's end, in UTC.

use std::time::{Duration, SystemTime};

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::base::digest;
use crate::protocol::job_report::{JobPart, whole_job};
use crate::reports::file::crc32;

pub const PRIVATE: &str = "private";
pub const INDEX: &str = "index";
pub const EXTENSION: &str = ".json";
/// A folder with this many files takes no more. It may have 100 folders as well.
pub const MAX_FILES: usize = 256;
/// The longest job's or node's name in a file's name.
const MAX_WORD: usize = 96;

/// What a file's name says.
#[derive(Debug, PartialEq)]
pub enum Name<'a> {
    Report { job: &'a str, end: SystemTime },
    Alias { number: &'a str, job: &'a str },
    Owner { job: &'a str, uid: u32 },
}

impl<'a> Name<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (first, rest) = name.split_once('.')?;
        let Some(fields) = rest.strip_suffix(EXTENSION) else {
            if let Some(job) = rest.strip_prefix("see-") {
                return Some(Self::Alias { number: first, job });
            }
            let uid = rest.strip_prefix("uid-")?.parse().ok()?;
            return Some(Self::Owner { job: first, uid });
        };

        let (_node, rest) = fields.split_once('.')?;
        let (end, key) = rest.split_once('.')?;
        if key.len() != 16 {
            return None;
        }
        let end = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(end.parse().ok()?))?;
        Some(Self::Report { job: first, end })
    }
}

/// Text that a user may have chosen, as one harmless field of a file's name. Two texts can give the
/// same word, so a reader also looks at the report itself.
fn word(text: &str) -> String {
    let mut word = String::new();
    for c in text.chars().take(MAX_WORD) {
        let is_plain = c.is_ascii_alphanumeric() || matches!(c, '_' | '+' | '-');
        word.push(if is_plain { c } else { '~' });
    }
    if word.is_empty() {
        word.push('~');
    }
    word
}

/// A job's id as a word. PBS's `7.server` and HTCondor's `7.0` are also found as `7`, so they are
/// filed like the tasks of an array.
pub fn job_word(id: &str) -> String {
    if id.starts_with(|first: char| first.is_ascii_digit()) && !id.contains('/') {
        return word(&id.replacen('.', "_", 1));
    }
    word(id)
}

/// The end is rounded up to a second.
pub fn report(part: &JobPart) -> String {
    let end = part.end.duration_since(SystemTime::UNIX_EPOCH);
    format!(
        "{}.{}.{}.{}{EXTENSION}",
        job_word(&part.job),
        word(&part.node),
        end.unwrap_or_default().as_secs() + 1,
        digest::of(&part.key())
    )
}

/// The other id by which a part's job is found, if it has one.
pub fn other_id(part: &JobPart) -> Option<String> {
    let number = part.number.as_deref()?;
    (number != whole_job(&part.job)).then(|| word(number))
}

pub fn alias(number: &str, job: &str) -> String {
    format!("{number}.see-{job}")
}

pub fn owner(job: &str, uid: u32) -> String {
    format!("{}.uid-{uid}", whole_job(job))
}

/// The folders below [`PRIVATE`] that lead to a user's reports.
pub fn of_user(uid: u32) -> [String; 2] {
    [two_digits(uid.into()), uid.to_string()]
}

/// The folders, one inside the other, that take a file when those above them are full. The first
/// two are the same for a whole array, and the third for all of one job's nodes.
pub fn overflow(name: &str) -> [String; 4] {
    let job = name.split_once('.').map_or(name, |(job, _)| job);
    let whole = whole_job(job);
    let number = whole.parse().unwrap_or_else(|_| hash(whole));
    [number, number / 100, hash(job), hash(name)].map(two_digits)
}

fn hash(text: &str) -> u64 {
    crc32(text.as_bytes()).into()
}

fn two_digits(number: u64) -> String {
    format!("{:02}", number % 100)
}

pub fn is_overflow(name: &str) -> bool {
    name.len() == 2 && name.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn month_of(time: SystemTime) -> String {
    let time = Timestamp::try_from(time).unwrap_or_default();
    time.strftime("%Y-%m").to_string()
}

pub struct Month {
    pub start: SystemTime,
    pub end: SystemTime,
}

impl Month {
    pub fn parse(name: &str) -> Option<Self> {
        if name.len() != "2027-01".len() {
            return None;
        }
        let first: Date = format!("{name}-01").parse().ok()?;
        Some(Self {
            start: midnight(first)?,
            end: midnight(first.checked_add(1.month()).ok()?)?,
        })
    }
}

fn midnight(day: Date) -> Option<SystemTime> {
    let time = TimeZone::UTC.to_timestamp(day.into()).ok()?;
    SystemTime::try_from(time).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_names_no_other_folder() {
        assert_eq!(word("../../etc/x y\n"), "~~~~~~etc~x~y~");
        assert_eq!(word(""), "~");
        assert_eq!(word(&"é".repeat(500)).len(), MAX_WORD);
    }

    #[test]
    fn an_array_shares_its_first_folders() {
        assert_eq!(overflow("4711_3.n1.5.0.json")[..2], ["11", "47"]);
        assert_eq!(overflow("4711+1")[..2], ["11", "47"]);
        assert_eq!(overflow("4711_3.n1")[2], overflow("4711_3.n2")[2]);
    }

    #[test]
    fn a_month_ends_where_the_next_begins() {
        let december = Month::parse("2026-12").unwrap();
        assert_eq!(month_of(december.start), "2026-12");
        assert_eq!(december.end, Month::parse("2027-01").unwrap().start);
        assert!(Month::parse(PRIVATE).is_none());
    }
}
