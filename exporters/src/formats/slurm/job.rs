//! Reads a job's share of a node's devices from Slurm's reports.
//!
//! A report is the text of `scontrol -d show job`, or the JSON of `scontrol` or `squeue`. Asked for
//! one id, Slurm may answer with all tasks of an array or all parts of a heterogeneous job.

use itertools::Itertools;
use serde::Deserialize;

use crate::formats::slurm::hostlist;

/// The keys under which the text has a job's request.
const REQUEST_KEYS: [&str; 4] = [
    "TresPerJob=",
    "TresPerNode=",
    "TresPerSocket=",
    "TresPerTask=",
];

/// What a job has on one node, and what it has asked for.
#[derive(Debug)]
pub struct JobGres {
    /// The gres name and the index of each device.
    pub indices: Vec<(String, usize)>,
    /// The types of `gpu` that the job's request names.
    pub gpu_types: Vec<String>,
}

#[derive(Deserialize)]
struct JsonReport {
    jobs: Vec<JsonJob>,
}

#[derive(Deserialize)]
struct JsonJob {
    job_id: u64,
    nodes: Option<String>,
    /// One entry for each node.
    #[serde(default)]
    gres_detail: Vec<String>,
    tres_per_job: Option<String>,
    tres_per_node: Option<String>,
    tres_per_socket: Option<String>,
    tres_per_task: Option<String>,
}

/// The devices that a job has on `node`. `None` if the job is not in the report.
pub fn gres_of_job(report: &str, job: u64, node: &str) -> Option<JobGres> {
    if is_json(report) {
        let report: JsonReport = serde_json::from_str(report).ok()?;
        let job = report.jobs.into_iter().find(|other| other.job_id == job)?;
        return Some(JobGres {
            indices: indices_in_json(&job, node)?,
            gpu_types: gpu_types_in_json(&job),
        });
    }
    let record = text_record(report, job)?;
    Some(JobGres {
        indices: indices_in_text(&record, node),
        gpu_types: gpu_types_in_text(&record),
    })
}

/// The uid of a job's user, and the job's name.
pub fn owner_of_job(report: &str, job: u64) -> Option<(u32, String)> {
    if is_json(report) {
        let report: serde_json::Value = serde_json::from_str(report).ok()?;
        let job = report["jobs"]
            .as_array()?
            .iter()
            .find(|other| other["job_id"] == job)?;
        let uid = job["user_id"].as_u64()?.try_into().ok()?;
        return Some((uid, job["name"].as_str()?.to_owned()));
    }

    // The first line is like `JobId=1 JobName=any text`, and a later one has `UserId=name(1000)`.
    let record = text_record(report, job)?;
    let (first, others) = record.split_first()?;
    let (_, name) = first.split_once("JobName=")?;
    let user = others.iter().find_map(|line| value(line, "UserId="))?;
    let (_, uid) = user.rsplit_once('(')?;
    Some((uid.trim_end_matches(')').parse().ok()?, name.to_owned()))
}

pub(super) fn is_json(report: &str) -> bool {
    report.trim_start().starts_with('{')
}

fn indices_in_json(job: &JsonJob, node: &str) -> Option<Vec<(String, usize)>> {
    let nodes = hostlist::expand(job.nodes.as_deref()?)?;
    let place = nodes.iter().position(|name| name == node);
    match place.and_then(|place| job.gres_detail.get(place)) {
        Some(list) => Some(parse_indices(list)),
        None => Some(Vec::new()),
    }
}

/// The lines of one job in a text report.
pub(super) fn text_record(report: &str, job: u64) -> Option<Vec<&str>> {
    let id = job.to_string();
    let mut lines = report.lines();
    let first = lines.find(|line| starts_record(line) && value(line, "JobId=") == Some(&id))?;

    let mut record = vec![first];
    record.extend(lines.take_while(|line| !starts_record(line)));
    Some(record)
}

fn starts_record(line: &str) -> bool {
    line.starts_with("JobId=")
}

/// What follows `key` in the first word of the line that starts with it.
pub(super) fn value<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace()
        .find_map(|word| word.strip_prefix(key))
}

fn indices_in_text(record: &[&str], node: &str) -> Vec<(String, usize)> {
    record
        .iter()
        .filter(|line| is_line_of_node(line, node))
        .filter_map(|line| value(line, "GRES="))
        .flat_map(parse_indices)
        .unique()
        .collect()
}

/// Such a line is like `Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=npu:2(IDX:0,2)`.
fn is_line_of_node(line: &str, node: &str) -> bool {
    line.trim_start().starts_with("Nodes=")
        && value(line, "Nodes=").is_some_and(|list| hostlist::names(list, node))
}

/// The name and the index of each device in a list such as `npu:hl205:2(IDX:0,2),shard:1(0/3,1/3)`.
fn parse_indices(list: &str) -> Vec<(String, usize)> {
    let mut indices = Vec::new();
    for gres in hostlist::split(list) {
        let Some(gres) = gres.strip_suffix(')') else {
            continue;
        };
        let Some((head, ranges)) = gres.split_once("(IDX:") else {
            continue;
        };
        let Some(numbers) = hostlist::numbers(ranges) else {
            continue;
        };

        let name = without_prefix(head).split(':').next().unwrap_or_default();
        for index in numbers.iter().filter_map(|number| number.parse().ok()) {
            indices.push((name.to_owned(), index));
        }
    }
    indices
}

fn gpu_types_in_json(job: &JsonJob) -> Vec<String> {
    let requests = [
        &job.tres_per_job,
        &job.tres_per_node,
        &job.tres_per_socket,
        &job.tres_per_task,
    ];
    requests
        .into_iter()
        .filter_map(Option::as_deref)
        .flat_map(gpu_types)
        .collect()
}

fn gpu_types_in_text(record: &[&str]) -> Vec<String> {
    let mut types = Vec::new();
    for line in record {
        for request in REQUEST_KEYS.iter().filter_map(|key| value(line, key)) {
            types.extend(gpu_types(request));
        }
    }
    types
}

/// The types in a request such as `gres:gpu:a100:1` or `cpu=4,gres/gpu:a100=1`. The type and the
/// count may each be left out.
fn gpu_types(request: &str) -> Vec<String> {
    let mut types = Vec::new();
    for entry in request.split(',') {
        let fields = without_prefix(entry).split([':', '=']).collect_vec();
        match fields[..] {
            ["gpu", count] if count.parse::<u64>().is_ok() => {}
            ["gpu", gres_type, ..] => types.push(gres_type.to_owned()),
            _ => {}
        }
    }
    types
}

/// Slurm's releases write `gres:gpu`, `gres/gpu` or just `gpu`.
fn without_prefix(gres: &str) -> &str {
    gres.trim_start_matches("gres:").trim_start_matches("gres/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn npus<const N: usize>(indices: [usize; N]) -> Vec<(String, usize)> {
        indices.map(|index| ("npu".to_owned(), index)).into()
    }

    #[test]
    fn a_job_report_gives_this_nodes_indices() {
        let record = [
            "   JOB_GRES=npu:a:5",
            "     Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=npu:a:2(IDX:0,2),npu:b:1(IDX:4),x:3(CNT:3)",
            "     Nodes=n3 GRES=npu:a:1(IDX:7)",
        ];
        assert_eq!(indices_in_text(&record, "n2"), npus([0, 2, 4]));
    }

    #[test]
    fn one_task_of_an_array_gets_only_its_own() {
        let text = "JobId=1 ArrayJobId=1\n  Nodes=n2 GRES=npu:2(IDX:0-1)\n\n\
                    JobId=12 ArrayJobId=1\n  Nodes=n2 GRES=npu:1(IDX:5)\n";
        let json = r#"{"jobs": [
            {"job_id": 1, "nodes": "n[1-2]", "gres_detail": ["", "npu:2(IDX:0-1)"]},
            {"job_id": 12, "nodes": "n2", "gres_detail": ["npu:1(IDX:5)"]}
        ]}"#;
        for report in [text, json] {
            assert_eq!(gres_of_job(report, 1, "n2").unwrap().indices, npus([0, 1]));
            assert_eq!(gres_of_job(report, 12, "n2").unwrap().indices, npus([5]));
            assert!(gres_of_job(report, 2, "n2").is_none());
        }
    }

    #[test]
    fn a_request_is_read_as_each_release_writes_it() {
        for (request, expected) in [
            ("gres:gpu:a100_1g.5gb:1", "a100_1g.5gb"),
            ("gres/gpu:a100_1g.5gb:1", "a100_1g.5gb"),
            ("cpu=4,gres/gpu:a100_1g.5gb=1", "a100_1g.5gb"),
            ("gpu:1g.5gb", "1g.5gb"),
            ("gres:gpu:a100:2,gres:gpu:2080:1", "a100 2080"),
            ("gres:gpu", ""),
            ("gres:gpu:2", ""),
            ("gres/gpu=2", ""),
            ("gres/slice:a100_1g.5gb:1", ""),
            ("", ""),
        ] {
            assert_eq!(gpu_types(request).join(" "), expected, "{request}");
        }
    }

    #[test]
    fn every_form_of_the_jobs_own_request_counts() {
        let text = "JobId=1\n  TresPerJob=gres:gpu:a:1\n  TresPerNode=gres:gpu:b:1\n  \
                    TresPerSocket=gres:gpu:c:1\n  TresPerTask=gres:gpu:d:1\n\n\
                    JobId=2\n  Nodes=n1 GRES=gpu:e:1(IDX:0)\n  TresPerNode=gres:gpu:1\n";
        let json = r#"{"jobs": [
            {"job_id": 1, "nodes": "n1",
             "tres_per_job": "gres/gpu:a:1", "tres_per_node": "gres/gpu:b:1",
             "tres_per_socket": "gres/gpu:c:1", "tres_per_task": "gres/gpu:d=1"},
            {"job_id": 2, "nodes": "n1", "gres_detail": ["gpu:e:1(IDX:0)"],
             "tres_per_job": "", "tres_per_node": "gres/gpu:1", "tres_per_task": null}
        ]}"#;
        for report in [text, json] {
            assert_eq!(
                gres_of_job(report, 1, "n1").unwrap().gpu_types,
                ["a", "b", "c", "d"]
            );
            assert!(gres_of_job(report, 2, "n1").unwrap().gpu_types.is_empty());
        }
    }
}
