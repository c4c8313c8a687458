//! Keeps the config's `[[export]]` files current. Each export has a thread of its own, so that a
//! file that blocks, as one on a dead file server does, holds up nothing else.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::text;
use devagent_exporters::Output;
use tokio::sync::watch;
use tokio::time::timeout_at;

use crate::base::failure::Result;
use crate::config::keys::ExportRule;
use crate::daemon::problems::{Problems, Topic};
use crate::export_files::Change;
use crate::leases::export;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;
use crate::protocol::privacy::Viewer;
use crate::slurm::installed::InstalledGres;
use crate::slurm::tools::Tools;

/// How long a write may take before it is reported as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// How long the agent's start and an operator's action wait for the files.
const WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// What the monitor and one export's thread both see.
struct ExportState {
    output: Result<Output>,
    installed: InstalledGres,
    /// How many writes the monitor has requested.
    requested: u64,
    /// How many of those requests the finished writes have covered.
    completed: u64,
    writing_since: Option<Instant>,
}

/// One export. The monitor and the export's thread each have a clone.
#[derive(Clone)]
struct Export {
    rule: ExportRule,
    topic: Topic,
    state: watch::Sender<ExportState>,
}

struct ExportThread {
    export: Export,
    /// The thread ends when this is dropped.
    wake: SyncSender<()>,
}

pub(super) struct ExportThreads {
    threads: Vec<ExportThread>,
    problems: Arc<Problems>,
    /// How many threads have ever been started.
    started: u64,
}

/// Lets another thread wait for the writes that have been requested.
#[derive(Clone, Default)]
pub(super) struct ExportProgress(Vec<watch::Receiver<ExportState>>);

impl ExportProgress {
    pub async fn wait(self) {
        let deadline = tokio::time::Instant::now() + WAIT_TIMEOUT;
        for mut state in self.0 {
            let requested = state.borrow().requested;
            // A write that is late or fails is reported as a problem of the agent.
            let _ = timeout_at(
                deadline,
                state.wait_for(|state| state.completed >= requested),
            )
            .await;
        }
    }
}

impl ExportThreads {
    pub fn new(problems: Arc<Problems>) -> Self {
        Self {
            threads: Vec::new(),
            problems,
            started: 0,
        }
    }

    /// Renders every export anew, and starts or ends the threads of rules that have come or gone.
    pub fn render(
        &mut self,
        rules: Vec<ExportRule>,
        published: &PublishedInventory,
        installed: &InstalledGres,
    ) -> ExportProgress {
        for gone in self
            .threads
            .extract_if(.., |thread| !rules.contains(&thread.export.rule))
        {
            self.problems.clear(gone.export.topic);
        }

        for rule in rules {
            // Any user can read the file.
            let anyone = Viewer::WithoutIdentities(None);
            let output = export::render(
                published,
                &Holdings::none(),
                rule.format,
                &rule.query(),
                anyone,
            );

            match self
                .threads
                .iter()
                .find(|thread| thread.export.rule == rule)
            {
                Some(thread) => thread.export.set_output(output, installed),
                None => self.start(rule, output, installed),
            }
        }
        ExportProgress(
            self.threads
                .iter()
                .map(|thread| thread.export.state.subscribe())
                .collect(),
        )
    }

    fn start(&mut self, rule: ExportRule, output: Result<Output>, installed: &InstalledGres) {
        log_new_warnings(&rule, &output, &[]);
        self.started += 1;
        let state = ExportState {
            output,
            installed: installed.clone(),
            requested: 0,
            completed: 0,
            writing_since: None,
        };
        let export = Export {
            rule,
            topic: Topic::Export(self.started),
            state: watch::Sender::new(state),
        };

        let (wake, wakes) = mpsc::sync_channel(1);
        let threads_export = export.clone();
        let problems = self.problems.clone();
        let spawned = thread::Builder::new()
            .name("export".to_owned())
            .spawn(move || threads_export.run(&wakes, &problems));
        if let Err(error) = spawned {
            export.report(&self.problems, error, "restart the agent");
        }
        self.threads.push(ExportThread { export, wake });
    }

    /// Has the threads mend the files that differ, whoever changed them.
    pub fn write(&self) {
        for ExportThread { export, wake } in &self.threads {
            export.state.send_modify(|state| state.requested += 1);
            // If the channel is full, a wake-up is waiting for the thread already.
            let _ = wake.try_send(());

            if export.is_stuck() {
                let next_step = "check the file, and the server that it is on";
                export.report(&self.problems, "reading or writing it blocks", next_step);
            }
        }
    }
}

impl Export {
    fn set_output(&self, output: Result<Output>, installed: &InstalledGres) {
        let known_warnings = match &self.state.borrow().output {
            Ok(earlier) => earlier.warnings.clone(),
            Err(_) => Vec::new(),
        };
        log_new_warnings(&self.rule, &output, &known_warnings);
        self.state.send_modify(|state| {
            state.output = output;
            state.installed.clone_from(installed);
        });
    }

    fn is_stuck(&self) -> bool {
        self.state
            .borrow()
            .writing_since
            .is_some_and(|since| since.elapsed() > STUCK_AFTER)
    }

    fn report(&self, problems: &Problems, why: impl Display, next_step: &str) {
        let ExportRule { format, path, .. } = &self.rule;
        let message = format!(
            "the {format} export to {} is not current: {why}",
            path.display()
        );
        problems.set(self.topic, next_step, [message]);
    }

    fn run(&self, wakes: &Receiver<()>, problems: &Problems) {
        for () in wakes {
            self.write_once(problems);
        }
        problems.clear(self.topic);
    }

    fn write_once(&self, problems: &Problems) {
        self.state
            .send_modify(|state| state.writing_since = Some(Instant::now()));
        let requested = self.state.borrow().requested;
        let output = self.state.borrow().output.clone();
        let installed = self.state.borrow().installed.clone();

        let result = output.and_then(|output| write_files(&self.rule, output, &installed));
        self.state.send_modify(|state| state.writing_since = None);

        // Whoever waits for this write must find its problem reported, so that comes first.
        match result {
            Ok(()) => problems.clear(self.topic),
            Err(failure) => self.report(problems, failure, "the agent tries again at each poll"),
        }
        self.state.send_modify(|state| state.completed = requested);
    }
}

fn log_new_warnings(rule: &ExportRule, output: &Result<Output>, known: &[String]) {
    let Ok(output) = output else { return };
    for warning in output
        .warnings
        .iter()
        .filter(|warning| !known.contains(warning))
    {
        tracing::warn!("{}: {}", rule.path.display(), text::printable(warning));
    }
}

fn write_files(rule: &ExportRule, mut output: Output, installed: &InstalledGres) -> Result<()> {
    let node_name = rule.query().node_name;
    installed.keep_types(
        &mut output,
        rule.format,
        Some(&rule.path),
        node_name.as_deref(),
    );
    Tools::default().add_topology(&mut output);

    for change in Change::all(&rule.path, rule.format, output)? {
        change.apply(rule.format, false)?;
        tracing::info!("updated {}", change.path.display());
    }
    Ok(())
}
