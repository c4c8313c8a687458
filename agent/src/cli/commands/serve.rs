//! `serve`: runs the agent.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use devagent_exporters::kubernetes::Mode;

use crate::base::failure::Result;
use crate::base::{digest, heap, private_folder};
use crate::cli::log::Log;
use crate::cli::values::open_machine;
use crate::config::global::{Global, LogLevel, STATE_DIR, state_link};
use crate::daemon::{self, ServeSettings, last_config};

#[derive(Debug, Args)]
pub struct Serve {
    /// Where leases, cordons, faults and the history are kept [default: /var/lib/devagent; for a
    /// demo or a snapshot, beside the socket]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Offer the devices to the kubelet, as a device plugin or as a DRA driver
    #[arg(long, value_name = "MODE", value_parser = mode_parser())]
    kubernetes: Option<Mode>,
}

fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(["plugin", "dra"]).map(|name| match name.as_str() {
        "dra" => Mode::Dra,
        _ => Mode::Plugin,
    })
}

impl Serve {
    pub fn execute(self, global: &Global) -> Result<()> {
        let machine = open_machine(global)?;
        let config_file = global.config_file();

        // The devices of a demo or a snapshot must not be offered or remembered as the real node's,
        // so such an agent has a socket and a state folder of its own.
        let is_replay = machine.root.is_replay();
        let socket = if is_replay && global.socket.is_none() {
            private_folder::make_base()?.join(format!("{}.sock", digest::of(&machine.key)))
        } else {
            global.socket_path()
        };
        let state_dir = match self.state_dir {
            Some(folder) => folder,
            None if is_replay => state_link(&socket),
            None => PathBuf::from(STATE_DIR),
        };
        last_config::at_start(&config_file, &state_dir)?;

        heap::keep_no_large_blocks();
        let log = Log::start(global.log_level().unwrap_or(LogLevel::Info))?;
        tracing::debug!(
            "devagent {} keeps its state in {state_dir:?}",
            env!("DEVAGENT_VERSION")
        );

        let result = daemon::serve(ServeSettings {
            global: global.clone(),
            machine,
            demo: global.demo.clone(),
            config_file,
            socket,
            state_dir,
            kubernetes: self.kubernetes,
        });
        log.finish();
        result
    }
}
