//! `recover`: goes on without saved state that cannot be read.

use clap::Args;

use crate::base::failure::Result;
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::client::own_ledger;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;

#[derive(Debug, Args)]
pub struct Recover {}

impl Recover {
    pub fn execute(self, global: &Global) -> Result<()> {
        // A user who recovers a ledger of their own need not touch the agent's, and may not.
        let given_up = match own_ledger::recover(global, terminal::notify)? {
            Some(own) => vec![own],
            None => Backend::for_leases(global, Purpose::List, terminal::notify)?.recover()?,
        };
        if given_up.is_empty() {
            return terminal::print("Nothing stands in the way, so nothing was changed.\n");
        }

        let report: String = given_up
            .iter()
            .map(|line| terminal::wrapped("", 2, line))
            .collect();
        terminal::print(&report)
    }
}
