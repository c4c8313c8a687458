//! Makes up job reports in the format that docs/usage.md describes.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

const SLICES: u32 = 32;

/// A part whose GPUs are 75% busy throughout, and draw 100 W each.
#[derive(Clone)]
pub struct MadeUpReport<'a> {
    pub job: &'a str,
    pub node: &'a str,
    pub uid: u32,
    pub user: &'a str,
    pub account: &'a str,
    pub gpus: u32,
    /// In Unix seconds.
    pub start: u64,
    pub seconds: u32,
}

impl MadeUpReport<'_> {
    /// One hour on two GPUs, from the start of 2026-03-01.
    pub const EXAMPLE: Self = Self {
        job: "7",
        node: "n1",
        uid: 1000,
        user: "ada",
        account: "physics",
        gpus: 2,
        start: 1_772_323_200,
        seconds: 3600,
    };

    pub fn end(&self) -> u64 {
        self.start + u64::from(self.seconds)
    }

    pub fn month(&self) -> String {
        stamp(self.end())[.."2026-03".len()].to_owned()
    }

    pub fn file_name(&self) -> String {
        let Self { job, node, .. } = self;
        format!("{job}.{node}.{}.{}.json", self.end() + 1, self.key())
    }

    fn key(&self) -> String {
        let place = crc32(&format!("{} {}", self.node, self.job));
        format!("{place:08x}{:08x}", self.start)
    }

    pub fn content(&self) -> String {
        self.content_with(&self.devices())
    }

    /// The JSON of the devices, which depends only on their number and on the seconds.
    pub fn devices(&self) -> String {
        let slice = sums(f64::from(self.seconds) / f64::from(SLICES));
        let devices = (0..self.gpus).map(|number| {
            json!({
                "id": format!("0000:{number:02x}:00.0"), "name": format!("gpu{number}"),
                "kind": "gpu", "model": "H100", "sums": sums(self.seconds.into()),
                "measured_seconds": self.seconds, "readings": self.seconds / 5, "used": true,
                "peak_memory_bytes": 60_u64 << 30, "memory_bytes": 80_u64 << 30,
                "series": vec![slice; SLICES as usize],
            })
        });
        json!(Vec::from_iter(devices)).to_string()
    }

    pub fn content_with(&self, devices: &str) -> String {
        let seconds = f64::from(self.seconds);
        let who = format!(
            r#""uid":{},"user":{},"account":{},"node":"{}""#,
            self.uid,
            json!(self.user),
            json!(self.account),
            self.node
        );
        let totals = format!(
            r#""key":"{}",{who},"start_ms":{}000,"end_ms":{}000,"models":[["H100",{:?}]]"#,
            self.key(),
            self.start,
            self.end(),
            sums(seconds * f64::from(self.gpus))
        );
        let part = format!(
            r#""job":"{}","scheduler":"slurm",{who},"start":"{}","end":"{}","slice_seconds":{}"#,
            self.job,
            stamp(self.start),
            stamp(self.end()),
            seconds / f64::from(SLICES)
        );

        let body =
            format!("\"totals\":{{{totals}}},\n\"part\":{{{part},\"devices\":{devices}}}}}\n");
        format!(
            "{{\"version\":1,\"crc32\":\"{:08x}\",\n{body}",
            crc32(&body)
        )
    }
}

fn sums(seconds: f64) -> [f64; 4] {
    [0.75, 0.25, 0.0, 100.0].map(|factor| factor * seconds)
}

fn stamp(unix_seconds: u64) -> String {
    humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(unix_seconds)).to_string()
}

fn crc32(text: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(text.as_bytes());
    crc.sum()
}
