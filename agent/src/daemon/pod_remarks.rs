//! Passes the remarks on each pod that has ended to Kubernetes.

use std::sync::Arc;

use devagent_exporters::kubernetes::{self, PodRemarks};
use tokio::sync::mpsc::{self, Receiver};

use crate::daemon::recorder::Recorder;
use crate::daemon::state::Agent;
use crate::history::report;

/// How many pods may wait for their Events.
const BACKLOG: usize = 256;

pub(super) fn follow(recorder: &mut Recorder) -> Receiver<PodRemarks> {
    let (sender, queue) = mpsc::channel(BACKLOG);
    recorder.send_parts_to(move |part| {
        if !part.is_of_pod() {
            return;
        }
        let pod = part.job.clone();
        if let Some(report) = report::join(&pod, vec![part], None)
            && !report.remarks.is_empty()
        {
            let text = report.remarks.join(" ");
            if let Err(error) = sender.try_send(PodRemarks { pod, text }) {
                tracing::debug!("a pod's remarks get no Event: {error}");
            }
        }
    });
    queue
}

pub(super) async fn record(agent: Arc<Agent>, queue: Receiver<PodRemarks>) {
    if agent.kubernetes.is_some() {
        kubernetes::record_remarks(&agent.published().inventory, queue).await;
    }
}
