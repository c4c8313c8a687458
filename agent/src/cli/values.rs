//! Parses and interprets the options that several commands share.

use std::num::{NonZeroU32, NonZeroU64};

use devagent_catalog::{Device, Inventory, SelectError, Selector};
use devagent_exporters::Format;

use crate::base::failure::{Code, Result};
use crate::caller::scope::User;
use crate::cli::terminal;
use crate::config::global::Global;
use crate::machine::host::Machine;

pub fn parse_count(text: &str) -> Result<NonZeroU32> {
    text.parse()
        .map_err(|_| Code::Usage.because(format!("{text:?} is not a whole number of 1 or more")))
}

/// `10G`, `10GiB` and `10GB` all mean 10 GiB, since the sizes of devices are given in binary units.
pub fn parse_size(text: &str) -> Result<NonZeroU64> {
    let without_suffix = text.trim_end_matches(['i', 'I', 'b', 'B']);
    if let Ok(size) = format!("{without_suffix}iB").parse::<bytesize::ByteSize>()
        && let Some(bytes) = NonZeroU64::new(size.as_u64())
    {
        return Ok(bytes);
    }
    Err(Code::Usage.because(format!("{text:?} is not a size such as 512M or 10G")))
}

pub fn parse_format(name: &str) -> Result<Format> {
    name.parse().map_err(|error| Code::Usage.because(error))
}

/// The devices that the terms select. Unless each matches one, this fails and says that nothing was
/// `done`.
pub fn select<'a>(
    terms: &[String],
    inventory: &'a Inventory,
    done: &str,
) -> Result<Vec<&'a Device>> {
    let selectors = Selector::parse_all(terms, inventory)?;
    if selectors.is_empty() {
        return Err(SelectError::Empty.into());
    }
    for selector in &selectors {
        if !inventory
            .devices
            .iter()
            .any(|device| selector.matches(device))
        {
            let message = format!("no device matches \"{selector}\", so nothing was {done}");
            return Err(Code::Usage.because(message));
        }
    }

    let selected = inventory
        .devices
        .iter()
        .filter(|device| selectors.iter().any(|selector| selector.matches(device)));
    Ok(selected.collect())
}

/// Who opens the devices that a format describes.
pub fn user_of(format: Format) -> User {
    match format {
        Format::Env | Format::Ctest | Format::Json | Format::Apptainer | Format::Enroot => {
            User::Caller
        }
        _ => User::Container,
    }
}

/// Opens the machine that the global options name, and prints its warning if it has one.
pub fn open_machine(global: &Global) -> Result<Machine> {
    let machine = Machine::open(global)?;
    if let Some(warning) = machine.warning() {
        terminal::warn(warning);
    }
    Ok(machine)
}
