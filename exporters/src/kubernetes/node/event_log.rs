//! The Events that have been recorded lately. They are kept in a file, so that the next agent does
//! not repeat them, and need not ask the API server for them.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use k8s_openapi::api::core::v1::ObjectReference;
use serde::{Deserialize, Serialize};

use crate::atomic_file;
use crate::kubernetes::blocking;
use crate::kubernetes::node::problems::NodeProblem;
use crate::settings::kubernetes::KubernetesSettings;
use crate::shared::domain::DOMAIN;

/// The API server drops an Event after an hour, so a problem that lasts or returns is recorded
/// again after this long.
pub(super) const REPEAT_INTERVAL: Duration = Duration::from_secs(50 * 60);

pub(super) struct EventLog {
    path: PathBuf,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    event: Key,
    at: SystemTime,
}

/// What makes two Events the same to a reader. A Node that is made anew shows none of the old ones.
#[derive(PartialEq, Serialize, Deserialize)]
struct Key {
    node_uid: Option<String>,
    pod: Option<String>,
    reason: String,
    message: String,
}

impl Key {
    fn new(node: &ObjectReference, problem: &NodeProblem) -> Self {
        Self {
            node_uid: node.uid.clone(),
            pod: problem.pod.clone(),
            reason: problem.reason.to_string(),
            message: problem.message.clone(),
        }
    }
}

impl Entry {
    /// `None` once the Event is due again, or if the clock has been set back.
    fn age(&self) -> Option<Duration> {
        self.at.elapsed().ok().filter(|age| *age < REPEAT_INTERVAL)
    }
}

impl EventLog {
    pub async fn open(settings: &KubernetesSettings) -> Self {
        let path = settings
            .kubelet_dir
            .join(format!("plugins/{DOMAIN}/events.json"));
        let entries = match tokio::fs::read(&path).await {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(io::Error::from),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(error),
        };
        let entries = entries.unwrap_or_else(|error| {
            tracing::debug!(
                "earlier Events may be repeated: {}: {error}",
                path.display()
            );
            Vec::new()
        });
        Self { path, entries }
    }

    /// How long ago this Event was recorded, if it is not due again.
    pub fn age(&self, node: &ObjectReference, problem: &NodeProblem) -> Option<Duration> {
        let key = Key::new(node, problem);
        let mut same = self.entries.iter().filter(|entry| entry.event == key);
        same.find_map(Entry::age)
    }

    pub async fn add(&mut self, node: &ObjectReference, problem: &NodeProblem) {
        self.entries.retain(|entry| entry.age().is_some());
        self.entries.push(Entry {
            event: Key::new(node, problem),
            at: SystemTime::now(),
        });
        if let Err(error) = self.save().await {
            let path = self.path.display();
            tracing::debug!("the next agent may repeat Events: {path}: {error}");
        }
    }

    async fn save(&self) -> io::Result<()> {
        let (path, content) = (self.path.clone(), serde_json::to_vec(&self.entries)?);
        blocking::run(move || {
            fs::create_dir_all(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
            atomic_file::replace_in_shared_folder(&path, &content, 0o600)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::node::problems::Reason;

    #[tokio::test]
    async fn the_next_agent_knows_the_recent_events_of_the_same_node() {
        let folder = tempfile::tempdir().unwrap();
        let settings = KubernetesSettings {
            kubelet_dir: folder.path().to_owned(),
            ..KubernetesSettings::default()
        };
        let [node, new_node] = ["a", "b"].map(|uid| ObjectReference {
            uid: Some(uid.to_owned()),
            ..ObjectReference::default()
        });
        let problem = NodeProblem::new(Reason::DeviceFault, "gpu0 is gone");
        EventLog::open(&settings).await.add(&node, &problem).await;

        let mut log = EventLog::open(&settings).await;
        assert!(log.age(&node, &problem).is_some());
        assert_eq!(log.age(&new_node, &problem), None);
        log.entries[0].at -= REPEAT_INTERVAL;
        assert_eq!(log.age(&node, &problem), None);

        fs::write(&log.path, "[{").unwrap();
        assert!(EventLog::open(&settings).await.entries.is_empty());
    }
}
