//! Lists and then watches objects on the API server, for as long as the agent runs.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tokio_stream::StreamExt;

use crate::kubernetes::api_server::{ApiError, ApiServer};
use crate::kubernetes::retry::{Backoff, FORBIDDEN_RETRY, jittered};

/// A watch that has lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// Calls `on_event` with each event of the selected objects, and with each failure. After a failure
/// it starts again with a new list.
pub(super) async fn run<K>(
    api: &ApiServer,
    field_selector: &str,
    on_event: impl Fn(Result<Event<K>, &ApiError>),
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut backoff = Backoff::for_api_server();
    loop {
        let start = Instant::now();
        let outcome = watch_until_error(api, field_selector, &on_event).await;
        if let Err(error) = &outcome {
            tracing::debug!("the watch of {field_selector} has failed: {error}");
            api.reconnect_after(error).await;
            on_event(Err(error));
        }

        if start.elapsed() > STABLE_AFTER {
            backoff.reset();
        }
        let pause = match outcome {
            Err(ApiError::NotConfigured) => return std::future::pending().await,
            Err(ApiError::Forbidden(_)) => jittered(FORBIDDEN_RETRY),
            _ => backoff.next_pause(),
        };
        tokio::time::sleep(pause).await;
    }
}

async fn watch_until_error<K>(
    api: &ApiServer,
    field_selector: &str,
    on_event: &impl Fn(Result<Event<K>, &ApiError>),
) -> Result<(), ApiError>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let config = watcher::Config::default()
        .fields(field_selector)
        .timeout(fastrand::u32(270..295));
    let objects = Api::<K>::all(api.client().await?);

    let mut events = pin!(watcher(objects, config));
    while let Some(event) = events.next().await {
        on_event(Ok(event.map_err(to_api_error)?));
    }
    Ok(())
}

fn to_api_error(error: watcher::Error) -> ApiError {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        other => ApiError::Refused(other.to_string()),
    }
}
