//! Reads from Slurm's reports what a job is called, and whom it is charged to.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::formats::slurm::job::{is_json, text_record, value};

/// Slurm's JSON has numbers from this one up for "none".
const NO_VALUE: u64 = 0xffff_fffe;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobLabel {
    /// `4711_3` or `4711+1`. `None` for a job that `squeue` shows by its number.
    pub id: Option<String>,
    pub account: Option<String>,
    /// How often the job has been requeued.
    pub restarts: u32,
}

/// `None` if the job is not in the report.
pub fn label_of_job(report: &str, job: u64) -> Option<JobLabel> {
    if is_json(report) {
        let report: Value = serde_json::from_str(report).ok()?;
        let mut jobs = report["jobs"].as_array()?.iter();
        return jobs.find(|other| other["job_id"] == job).map(label_in_json);
    }

    let record = text_record(report, job)?;
    let (first, others) = record.split_first()?;
    // The name is the user's own text, and ends the first line.
    let ids = first.split("JobName=").next()?;
    let number = |key| value(ids, key)?.parse().ok();
    let field = |key| others.iter().find_map(|line| value(line, key));
    Some(JobLabel {
        id: joined(number("ArrayJobId="), '_', number("ArrayTaskId=")).or(joined(
            number("HetJobId="),
            '+',
            number("HetJobOffset="),
        )),
        account: account(field("Account=")),
        restarts: field("Restarts=")
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
    })
}

fn label_in_json(job: &Value) -> JobLabel {
    let restarts = json_number(job, "restart_cnt").and_then(|count| count.try_into().ok());
    JobLabel {
        id: joined(
            json_number(job, "array_job_id"),
            '_',
            json_number(job, "array_task_id"),
        )
        .or(joined(
            json_number(job, "het_job_id"),
            '+',
            json_number(job, "het_job_offset"),
        )),
        account: account(job["account"].as_str()),
        restarts: restarts.unwrap_or(0),
    }
}

/// From 23.02 on, a number that may be absent is like `{"set": true, "number": 3}`.
fn json_number(job: &Value, key: &str) -> Option<u64> {
    let field = &job[key];
    let number = if field["set"] == true {
        &field["number"]
    } else {
        field
    };
    number.as_u64().filter(|&number| number < NO_VALUE)
}

fn joined(whole: Option<u64>, mark: char, index: Option<u64>) -> Option<String> {
    let whole = whole.filter(|&number| number != 0)?;
    Some(format!("{whole}{mark}{}", index?))
}

fn account(name: Option<&str>) -> Option<String> {
    name.filter(|name| !matches!(*name, "" | "(null)"))
        .map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_report_gives_the_id_that_squeue_shows() {
        let text = "JobId=3 ArrayJobId=2 ArrayTaskId=0 JobName=a\n  Account=lab QOS=x\n  Restarts=1\n\
                    JobId=6 HetJobId=5 HetJobOffset=1 JobName=b\n  Account=(null)\n\
                    JobId=7 JobName=c ArrayJobId=2 ArrayTaskId=9\n";
        let json = r#"{"jobs": [
            {"job_id": 3, "array_job_id": 2, "array_task_id": 0, "account": "lab", "restart_cnt": 1},
            {"job_id": 6, "array_job_id": {"set": true, "number": 0}, "account": "",
             "het_job_id": {"set": true, "number": 5}, "het_job_offset": {"set": true, "number": 1}},
            {"job_id": 7, "array_job_id": 0, "array_task_id": null, "het_job_id": 0, "het_job_offset": 0}
        ]}"#;
        for report in [text, json] {
            let [task, component, plain] = [3, 6, 7].map(|job| label_of_job(report, job).unwrap());
            assert_eq!(
                (task.id.as_deref(), task.account.as_deref()),
                (Some("2_0"), Some("lab"))
            );
            assert_eq!(task.restarts, 1);
            assert_eq!(
                (component.id.as_deref(), component.account),
                (Some("5+1"), None)
            );
            assert_eq!(plain, JobLabel::default());
        }
    }
}
