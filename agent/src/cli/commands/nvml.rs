//! `nvml release` and `nvml resume`. A reset, a change of MIG mode and a driver update all need the
//! driver unused.

use std::time::Duration;

use clap::Subcommand;
use hyper::Method;

use crate::base::failure::Result;
use crate::base::time::parse_time;
use crate::client::backend;
use crate::config::global::Global;
use crate::protocol::agent::PauseRequest;

const ROUTE: &str = "/v1/nvml/pause";

#[derive(Debug, Subcommand)]
pub enum Nvml {
    /// Let go of the driver, as a reset or an update needs; the GPUs keep their last known facts
    Release {
        /// Take it again after this long
        #[arg(long = "for", value_name = "TIME", value_parser = parse_time)]
        time: Option<Duration>,
    },
    /// Take the driver again
    Resume,
}

impl Nvml {
    pub fn execute(self, global: &Global) -> Result<()> {
        let agent = backend::need_agent(global, "this command")?;
        match self {
            Self::Release { time } => {
                let seconds = time.map(|time| time.as_secs_f64());
                agent.send(&Method::PUT, ROUTE, &PauseRequest { seconds })
            }
            Self::Resume => agent.send(&Method::DELETE, ROUTE, &()),
        }
    }
}
