//! The device plugin: one gRPC server for each resource name, each registered with the kubelet.

mod registration;
mod service;
mod shelf;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

pub(super) use self::shelf::Shelf;
use super::Source;
use super::grpc::KUBELET_FOLDER;
use super::pod_resources::{Claim, POLL, PodLister};

/// How long an allocation counts as a pod's before the kubelet lists that pod.
const ADMISSION: Duration = Duration::from_secs(10);
/// How soon the kubelet is asked again while an allocation waits to be listed.
const ADMISSION_POLL: Duration = Duration::from_millis(200);

/// What the servers of all resources share.
#[derive(Clone)]
struct Context {
    folder: PathBuf,
    shelf: watch::Receiver<Arc<Shelf>>,
    /// Fires when a socket comes or goes.
    folder_changes: watch::Receiver<()>,
    /// Each allocation, as it is made.
    allocations: mpsc::UnboundedSender<Claim>,
    /// Asks for a fresh list of pods, which the shelf then reflects.
    refreshes: mpsc::UnboundedSender<tokio::sync::oneshot::Sender<()>>,
}

/// Serves the kubelet until the future is dropped.
pub(super) async fn serve(source: Arc<dyn Source>) {
    let folder = Path::new(KUBELET_FOLDER).join("device-plugins");
    registration::remove_stale_sockets(&folder);
    let (mut changes, (inventory, settings)) = (source.changes(), source.current());
    let mut lister = PodLister::new(&settings.kubernetes.kubelet_dir);
    let (shelves, shelf) = watch::channel(Arc::new(Shelf::new(inventory, settings, &[])));
    let (folder_sender, folder_changes) = watch::channel(());
    let ((allocations, mut allocated), (refreshes, mut refresh_requests)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let context = Context { folder, shelf, folder_changes, allocations, refreshes };
    let mut watcher = None;
    let (mut servers, mut served) = (JoinSet::new(), BTreeSet::new());
    let (mut listed, mut admitting): (Vec<Claim>, Vec<(Instant, Claim)>) = (Vec::new(), Vec::new());
    let (mut next_poll, mut waiting) = (tokio::time::Instant::now(), Vec::<tokio::sync::oneshot::Sender<()>>::new());
    loop {
        let is_poll = next_poll <= tokio::time::Instant::now();
        let mut is_stale = !is_poll || !admitting.is_empty();
        if is_poll {
            watcher = watcher.or_else(|| watch_folder(&context.folder, folder_sender.clone()));
            if let Some(claims) = lister.claims(&*source).await.filter(|claims| *claims != listed) {
                (listed, is_stale) = (claims, true);
            }
            admitting.retain(|(since, claim)| {
                since.elapsed() < ADMISSION && !listed.iter().any(|other| other.is_same_token(claim))
            });
            next_poll = tokio::time::Instant::now()
                + if admitting.is_empty() && (waiting.is_empty() || !lister.is_in_the_dark()) {
                    POLL
                } else {
                    ADMISSION_POLL
                };
        }
        if is_stale || served.is_empty() || changes.has_changed().unwrap_or(false) {
            changes.mark_unchanged();
            let (inventory, settings) = source.current();
            let claims: Vec<Claim> = listed.iter().chain(admitting.iter().map(|(_, claim)| claim)).cloned().collect();
            let shelf = Arc::new(Shelf::new(inventory, settings, &claims));
            source.report(shelf.report.clone());
            let names: Vec<String> = shelf.resources.keys().cloned().collect();
            shelves.send_replace(shelf);
            // A resource whose devices are gone stays registered with none.
            for name in names {
                if served.insert(name.clone()) {
                    servers.spawn(registration::keep_registered(name, context.clone()));
                }
            }
        }
        if !lister.is_in_the_dark() {
            waiting.drain(..).for_each(|done| done.send(()).unwrap_or_default());
        }
        tokio::select! {
            () = tokio::time::sleep_until(next_poll) => {}
            Ok(()) = changes.changed() => changes.mark_changed(),
            Some(claim) = allocated.recv() => {
                admitting.push((Instant::now(), claim));
                next_poll = next_poll.min(tokio::time::Instant::now() + ADMISSION_POLL);
            }
            Some(done) = refresh_requests.recv() => {
                waiting.push(done);
                next_poll = tokio::time::Instant::now();
            }
        }
    }
}

/// `None` while the folder is missing or inotify is exhausted. Registration also looks on a timer.
fn watch_folder(folder: &Path, changes: watch::Sender<()>) -> Option<RecommendedWatcher> {
    let config = notify::Config::default().with_event_kinds(EventKindMask::CREATE | EventKindMask::REMOVE);
    let mut watcher =
        folder.exists().then(|| RecommendedWatcher::new(move |_| changes.send_replace(()), config).ok())??;
    watcher.watch(folder, RecursiveMode::NonRecursive).ok()?;
    Some(watcher)
}
