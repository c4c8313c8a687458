//! Records each problem as an Event on the Node or on a pod. This runs beside the controller, and
//! each Event is tried by itself, so that one which is refused holds up nothing else.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::node::event_log::{EventLog, REPEAT_INTERVAL};
use crate::kubernetes::node::problems::{NodeProblem, Reason};
use crate::kubernetes::retry::{FORBIDDEN_RETRY, jittered};

/// The most problems that are tried in one [`REPEAT_INTERVAL`], for the Node and again for its
/// pods. A fault of a shared NIC can concern many pods.
const MAX_EVENTS: usize = 300;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const MAX_NOTE_LENGTH: usize = 1024;
const MAX_INSTANCE_LENGTH: usize = 128;

/// The problems that the node has now.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Problems {
    pub node: ObjectReference,
    pub list: Vec<NodeProblem>,
}

struct Attempt {
    at: Instant,
    /// When the problem is due again.
    next: Instant,
    /// The pause after this attempt, if it has failed.
    pause: Option<Duration>,
}

/// When each problem's Event is due.
#[derive(Default)]
struct Schedule(HashMap<NodeProblem, Attempt>);

impl Schedule {
    /// The problem to try now. One that is new goes before one that has been refused.
    fn due<'a>(&mut self, problems: &'a [NodeProblem], now: Instant) -> Option<&'a NodeProblem> {
        self.0.retain(|_, last| now < last.at + REPEAT_INTERVAL);
        let is_new =
            |problem: &&NodeProblem| !self.0.contains_key(*problem) && self.has_room(problem);
        let is_due = |problem: &&NodeProblem| self.0.get(*problem).is_some_and(|it| it.next <= now);
        problems
            .iter()
            .find(is_new)
            .or(problems.iter().find(is_due))
    }

    fn has_room(&self, problem: &NodeProblem) -> bool {
        let tried = self.0.keys();
        let alike = tried.filter(|other| other.pod.is_some() == problem.pod.is_some());
        alike.count() < MAX_EVENTS
    }

    /// When [`Self::due`] may next give a problem.
    fn next(&self, problems: &[NodeProblem], now: Instant) -> Instant {
        let retries = problems.iter().filter_map(|problem| self.0.get(problem));
        let expiries = self.0.values().map(|last| last.at + REPEAT_INTERVAL);
        let times = retries.map(|last| last.next).chain(expiries);
        times.min().unwrap_or(now + REPEAT_INTERVAL)
    }

    fn last_pause(&self, problem: &NodeProblem) -> Option<Duration> {
        self.0.get(problem)?.pause
    }

    fn put_off(&mut self, problem: &NodeProblem, delay: Duration, now: Instant) {
        let attempt = Attempt {
            at: now,
            next: now + delay,
            pause: None,
        };
        self.0.insert(problem.clone(), attempt);
    }

    fn note(&mut self, problem: &NodeProblem, outcome: &Result<(), ApiError>, now: Instant) {
        let pause = match (outcome, self.last_pause(problem)) {
            (Ok(()), _) => None,
            (Err(ApiError::Forbidden(_)), _) => Some(FORBIDDEN_RETRY),
            (Err(_), Some(last)) => Some(FORBIDDEN_RETRY.min(last * 2)),
            (Err(_), None) => Some(FIRST_RETRY),
        };
        let next = now + pause.map_or(REPEAT_INTERVAL, jittered);
        self.0.insert(
            problem.clone(),
            Attempt {
                at: now,
                next,
                pause,
            },
        );
    }
}

/// Runs until the future is dropped.
pub(super) async fn run(
    api: &ApiServer,
    mut log: EventLog,
    mut problems: watch::Receiver<Problems>,
) {
    let mut schedule = Schedule::default();
    loop {
        let Problems { node, list } = problems.borrow_and_update().clone();
        let Some(problem) = schedule.due(&list, Instant::now()) else {
            tokio::select! {
                () = sleep_until(schedule.next(&list, Instant::now())) => {}
                Ok(()) = problems.changed() => {}
            }
            continue;
        };

        if let Some(age) = log.age(&node, problem) {
            schedule.put_off(problem, REPEAT_INTERVAL - age, Instant::now());
            continue;
        }

        let outcome = publish(api, node.clone(), problem).await;
        if outcome.is_ok() {
            log.add(&node, problem).await;
        }
        if let Err(error) = &outcome {
            api.reconnect_after(error).await;
            if schedule.last_pause(problem).is_none() {
                tracing::warn!("cannot record the Event {}: {error}", problem.reason);
            }
        }
        schedule.note(problem, &outcome, Instant::now());
    }
}

pub(super) async fn publish(
    api: &ApiServer,
    node: ObjectReference,
    problem: &NodeProblem,
) -> Result<(), ApiError> {
    let client = api.client().await?;
    let regarding = match problem.pod.as_ref().and_then(|pod| pod.split_once('/')) {
        Some((namespace, name)) => pod_reference(client.clone(), namespace, name).await?,
        None => Some(node),
    };
    let Some(regarding) = regarding else {
        return Ok(());
    };

    let namespace = regarding.namespace.as_deref().unwrap_or("default");
    let events = Api::<Event>::namespaced(client, namespace);
    let event = event_for(problem, regarding, &api.node_name);
    with_timeout(events.create(&PostParams::default(), &event)).await?;
    Ok(())
}

/// `None` if the pod is gone. The pod is fetched because `kubectl describe` finds an Event by its
/// pod's UID, which the kubelet does not give.
async fn pod_reference(
    client: Client,
    namespace: &str,
    name: &str,
) -> Result<Option<ObjectReference>, ApiError> {
    let pods = Api::<Pod>::namespaced(client, namespace);
    match with_timeout(pods.get_opt(name)).await {
        Ok(pod) => Ok(pod.map(|pod| pod.object_ref(&()))),
        Err(ApiError::Forbidden(_)) => Ok(Some(ObjectReference {
            kind: Some("Pod".to_owned()),
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            ..ObjectReference::default()
        })),
        Err(error) => Err(error),
    }
}

fn event_for(problem: &NodeProblem, regarding: ObjectReference, node_name: &str) -> Event {
    let type_ = match problem.reason {
        Reason::DeviceCordoned | Reason::DeviceStarting => "Normal",
        _ => "Warning",
    };
    let note_length = problem.message.floor_char_boundary(MAX_NOTE_LENGTH);
    Event {
        // The usual name starts with the object's, which may already be as long as a name can be.
        metadata: ObjectMeta {
            generate_name: Some("devagent-".to_owned()),
            ..ObjectMeta::default()
        },
        event_time: Some(MicroTime(Timestamp::now())),
        type_: Some(type_.to_owned()),
        reason: Some(problem.reason.to_string()),
        note: Some(problem.message[..note_length].to_owned()),
        action: Some("CheckDevices".to_owned()),
        regarding: Some(regarding),
        reporting_controller: Some("devagent".to_owned()),
        reporting_instance: Some(node_name.chars().take(MAX_INSTANCE_LENGTH).collect()),
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often a problem is tried in the first hour, if each try ends like this.
    fn tries_in_an_hour(outcome: &Result<(), ApiError>) -> usize {
        let problems = [NodeProblem::new(Reason::DeviceFault, "a")];
        let mut schedule = Schedule::default();
        let mut now = Instant::now();
        let end = now + Duration::from_secs(3600);
        let mut tries = 0;
        while now < end {
            let problem = schedule.due(&problems, now).unwrap();
            schedule.note(problem, outcome, now);
            tries += 1;
            now = schedule.next(&problems, now);
        }
        tries
    }

    #[test]
    fn a_refused_event_is_tried_ever_more_seldom() {
        assert_eq!(tries_in_an_hour(&Ok(())), 2);
        assert_eq!(
            tries_in_an_hour(&Err(ApiError::Forbidden(String::new()))),
            4
        );
        assert!((11..=13).contains(&tries_in_an_hour(&Err(ApiError::TimedOut))));
    }

    #[test]
    fn the_pods_refusals_leave_room_for_the_nodes_events() {
        let mut problems = Vec::new();
        for number in 0..=MAX_EVENTS {
            problems.push(NodeProblem {
                pod: Some(format!("default/{number}")),
                ..NodeProblem::new(Reason::DeviceFault, "a")
            });
        }
        let mut schedule = Schedule::default();
        let now = Instant::now();
        while let Some(problem) = schedule.due(&problems, now) {
            schedule.note(problem, &Err(ApiError::TimedOut), now);
        }
        assert_eq!(schedule.0.len(), MAX_EVENTS);

        problems.push(NodeProblem::new(Reason::DeviceFault, "b"));
        assert_eq!(
            schedule.due(&problems, now + FORBIDDEN_RETRY),
            problems.last()
        );
    }
}
