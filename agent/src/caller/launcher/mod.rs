//! Which launcher started this process, and what that launcher says about the process's rank.

mod ancestors;
mod flux;
mod nesting;
mod ranks;
mod table;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::num::NonZeroU32;

pub use self::ancestors::Ancestors;
use self::ancestors::Starter;
use self::nesting::Nesting;
pub use self::ranks::{Field, Ranks};
use crate::base::digest;
use crate::base::failure::Result;
use crate::base::process::{Process, Variables};
use crate::caller::roll_call::RollCall;
use crate::config::launcher::Launcher;
use crate::protocol::leases::Visible;

const LONGEST_KEY: usize = 128;

pub struct DetectedLauncher<'a> {
    pub ranks: Ranks,
    /// Why this launcher was chosen, or why none was.
    pub reason: String,
    /// The launcher's own local rank, if `--local-size` has given this rank another.
    pub original_local_rank: Option<u32>,
    innermost: Option<Launcher>,
    /// An outer launcher that started the same ranks, and gives the local size that the innermost
    /// one does not.
    outer: Option<Launcher>,
    variables: &'a Variables,
    ancestors: RefCell<Ancestors>,
}

/// The ranks of one launch that ask for devices on this node.
pub struct Launch {
    /// The same for all of these ranks, and for no others.
    pub key: String,
    /// This rank's place among them.
    pub rank: u32,
    pub size: NonZeroU32,
}

impl<'a> DetectedLauncher<'a> {
    /// `configured` are the site's own launchers. `chosen` is the value of `--launcher`, which
    /// overrides the detection.
    pub fn detect(
        configured: &[Launcher],
        chosen: Option<&str>,
        variables: &'a Variables,
        mut ancestors: Ancestors,
    ) -> Result<Self> {
        let table = table::load(configured);
        let nesting = match chosen {
            Some(name) => Nesting::chosen(&table, name, variables)?,
            None => Nesting::detect(table, variables, &mut ancestors),
        };

        let mut launchers = nesting.launchers.into_iter();
        let innermost = launchers.next();
        let ranks = match &innermost {
            Some(launcher) => Ranks::read(launcher, variables),
            None => Ranks::default(),
        };
        let mut detected = Self {
            ranks,
            reason: nesting.reason,
            original_local_rank: None,
            innermost,
            outer: None,
            variables,
            ancestors: RefCell::new(ancestors),
        };
        if detected.ranks.local_size.is_none() {
            detected.take_local_size_from(launchers);
        }

        tracing::debug!(
            rank = detected.ranks.rank,
            local_rank = detected.ranks.local_rank,
            local_size = detected.ranks.local_size,
            "the launcher is {}, because {}",
            detected.ranks.launcher.as_deref().unwrap_or("none"),
            detected.reason
        );
        Ok(detected)
    }

    /// Takes the local size of the first of these launchers that has one, and has the same ranks.
    fn take_local_size_from(&mut self, outer_launchers: impl Iterator<Item = Launcher>) {
        for launcher in outer_launchers {
            let outer_ranks = Ranks::read(&launcher, self.variables);
            if outer_ranks.local_size.is_some() && self.ranks.agrees_with(&outer_ranks) {
                self.ranks.local_size = outer_ranks.local_size;
                self.outer = Some(launcher);
                return;
            }
        }
    }

    /// Applies `--local-size`, which says how many ranks on this node ask for devices. The local
    /// rank then counts only those.
    ///
    /// If the launcher also starts other programs, the ranks that ask must learn of each other.
    /// `list_ranks` holds the roll call for that, and returns their local ranks.
    pub fn set_local_size(
        &mut self,
        size: NonZeroU32,
        list_ranks: impl FnOnce(&RollCall) -> Option<Vec<u32>>,
    ) {
        let Some(rank) = self.ranks.rank else { return };
        // Launchers fill one node after the other unless they are told otherwise.
        let original = *self.ranks.local_rank.get_or_insert(rank % size);

        let mut local_rank = original % size;
        if let Some(roll_call) = self.roll_call_among(size)
            && let Some(ranks) = list_ranks(&roll_call)
        {
            let earlier = ranks.iter().filter(|&&other| other < original).count();
            local_rank = u32::try_from(earlier).unwrap_or(local_rank);
        }

        self.ranks.local_rank = Some(local_rank);
        self.ranks.local_size = Some(size.get());
        if local_rank != original {
            self.original_local_rank = Some(original);
        }
    }

    /// The roll call by which `size` ranks find each other among the node's. `None` if they need
    /// none, or cannot hold one.
    fn roll_call_among(&self, size: NonZeroU32) -> Option<RollCall> {
        let launch = self.launch()?;
        if size.get() == 1 || launch.size <= size {
            return None;
        }
        Some(RollCall {
            starter: self.daemon()?,
            subject: format!("{size} askers of {}", launch.key),
            rank: launch.rank,
            size,
        })
    }

    /// The name of the variable that a field was read from.
    pub fn source(&self, field: Field) -> Option<&'a str> {
        let launcher = self.innermost.as_ref()?;
        let names = match field {
            Field::Rank => &launcher.rank,
            Field::Size => &launcher.size,
            Field::LocalRank => &launcher.local_rank,
            Field::LocalSize => &self.forking_launcher()?.local_size,
            Field::NodeRank => &launcher.node_rank,
        };
        Some(names.find(self.variables)?.name)
    }

    /// The launcher that made the ranks' processes.
    fn forking_launcher(&self) -> Option<&Launcher> {
        self.outer.as_ref().or(self.innermost.as_ref())
    }

    fn find_starter(&self) -> Option<Starter> {
        let launcher = self.forking_launcher()?;
        self.ancestors
            .borrow_mut()
            .find_starter(launcher, self.variables)
    }

    /// The launcher's own process.
    pub fn starter(&self) -> Option<Process> {
        self.find_starter()?.process
    }

    /// The launcher's own process, if it is a daemon that the table names. Such a daemon starts all
    /// of the node's ranks at once.
    pub fn daemon(&self) -> Option<Process> {
        let starter = self.find_starter()?;
        if starter.is_daemon {
            starter.process
        } else {
            None
        }
    }

    /// Whether the CPUs of the launcher's daemon are the job's, so that a rank may move among them.
    pub fn allows_rebinding(&self) -> bool {
        self.forking_launcher()
            .is_some_and(|launcher| launcher.rebind)
    }

    /// What the launcher's ranks see unless the user says otherwise.
    pub fn default_visible(&self) -> Option<Visible> {
        self.innermost.as_ref()?.visible
    }

    /// Whether the launcher has given each rank devices of its own to choose among.
    pub fn binds_devices(&self) -> bool {
        let Some(launcher) = self.forking_launcher() else {
            return false;
        };
        let binding = launcher.binding.find(self.variables);
        binding.is_some_and(|binding| !binding.value.ends_with("none"))
    }

    /// `None` if it is unknown how many ranks ask for devices on this node.
    pub fn launch(&self) -> Option<Launch> {
        let rank = self.ranks.local_rank?;
        let size = NonZeroU32::new(self.ranks.local_size?)?;
        Some(Launch {
            key: self.launch_key()?,
            rank,
            size,
        })
    }

    /// If the launcher names no job, the ranks that one process has started count as one job.
    fn launch_key(&self) -> Option<String> {
        let launcher = self.forking_launcher()?;
        let job = match launcher.job(self.variables) {
            Some(job) => job,
            None => {
                let starter = self.starter()?;
                format!("pid {} at {}", starter.pid, starter.start)
            }
        };

        let key = format!("{} {job}", launcher.name);
        if key.len() > LONGEST_KEY {
            return Some(digest::of(&key));
        }
        Some(key)
    }
}
