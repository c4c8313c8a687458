//! `env`: visibility variables for a POSIX shell's `eval`.

use devagent_catalog::{Environment, Site};

use crate::format::Job;
use crate::quote;

pub(crate) fn render(job: &mut Job<'_>) -> String {
    let environment =
        Environment::of(job.subject.inventory, &job.usable_together(), Site::Host { hidden: job.subject.hidden });
    let set = environment.set.iter().map(|(name, value)| format!("export {name}={}\n", quote::shell(value)));
    set.chain(environment.unset.iter().map(|name| format!("unset {name}\n"))).collect()
}
