//! `slurm`: the Prolog, the Epilog, the TaskProlog, the HealthCheckProgram, and a wait for slurmd.

mod epilog;
mod health_check;
mod prolog;
mod task_prolog;
mod wait;

use std::time::Duration;

use clap::Subcommand;

use self::epilog::epilog;
use self::health_check::health_check;
use self::prolog::prolog;
use self::task_prolog::task_prolog;
use self::wait::wait;
use crate::base::failure::Result;
use crate::base::process;
use crate::base::time::parse_time;
use crate::config::global::Global;

#[derive(Debug, Subcommand)]
pub enum Hook {
    /// For Prolog: requeue or stop a job that was given a faulty device, and then exit with 4
    Prolog,
    /// For Epilog: end the job's report, and have it written to `jobs.reports`. It never fails
    Epilog,
    /// For TaskProlog: print the variables for the devices that this job or step was given
    TaskProlog,
    /// For HealthCheckProgram: drain the node while a device is faulty, and resume it afterwards
    HealthCheck {
        /// Say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// For slurmd's ExecStartPre: return once the device files that slurmd needs exist
    Wait {
        /// Fail after this long
        #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_time)]
        timeout: Duration,
    },
}

impl Hook {
    pub fn execute(self, global: &Global) -> Result<()> {
        let variables = process::own_environment();
        match self {
            Self::Prolog => prolog(global, variables),
            Self::Epilog => epilog(global, variables),
            Self::TaskProlog => task_prolog(global, &variables),
            Self::HealthCheck { dry_run } => health_check(global, &variables, dry_run),
            Self::Wait { timeout } => wait(global, &variables, timeout),
        }
    }
}
