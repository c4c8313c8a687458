//! The list of formats.

use std::str::FromStr;

use devagent_catalog::{Inventory, text};
use serde::{Deserialize, Serialize};
use strum::{IntoEnumIterator, VariantNames};
use utoipa::ToSchema;

use crate::formats::container::hpc::HpcRuntime;
use crate::formats::container::{batch, cdi, compose, docker};
use crate::formats::kubernetes::{labels, pod};
use crate::formats::{ctest, flux, htcondor, report, shell, slurm, torchx};
use crate::quote::pretty;
use crate::render::{Body, Options, Output, RenderContext, RenderError, Subject};
use crate::settings::Settings;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::VariantNames,
    ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Format {
    Docker,
    DockerArgs,
    DockerApi,
    Compose,
    AwsBatch,
    Cdi,
    Gres,
    SlurmNode,
    SlurmDynamic,
    Labels,
    Pod,
    Torchx,
    Ctest,
    Flux,
    FluxConfig,
    Env,
    Json,
    Report,
    Apptainer,
    Enroot,
    Htcondor,
}

impl Format {
    pub fn render(
        self,
        subject: &Subject<'_>,
        settings: &Settings,
        options: &Options,
    ) -> Result<Output, RenderError> {
        let mut context = RenderContext::new(subject, settings, options);
        let text = match self {
            Self::Docker => docker::device_list(&mut context),
            Self::DockerArgs => docker::command_line(&mut context),
            Self::DockerApi => docker::create_body(&mut context),
            Self::Compose => compose::render(&mut context),
            Self::AwsBatch => batch::render(&mut context),
            Self::Cdi => {
                let files = cdi::render(&mut context);
                return Ok(Output::new(Body::Folder(files), context.warnings));
            }
            Self::Gres => return slurm::gres_conf(&mut context),
            Self::SlurmNode => return slurm::node_lines(&mut context),
            Self::SlurmDynamic => return slurm::dynamic_conf(&mut context),
            Self::Labels => labels::render(&context),
            Self::Pod => pod::render(&mut context)?,
            Self::Torchx => torchx::render(&mut context)?,
            Self::Ctest => ctest::render(&mut context),
            Self::Flux => flux::resource_set(&mut context)?,
            Self::FluxConfig => flux::config(&mut context)?,
            Self::Env => shell::render(&mut context),
            Self::Apptainer => HpcRuntime::Apptainer.command_line(&mut context),
            Self::Enroot => HpcRuntime::Enroot.command_line(&mut context),
            Self::Htcondor => htcondor::render(&mut context),
            Self::Report => report::render(&context),
            Self::Json => usable_inventory(&mut context),
        };
        Ok(Output::new(Body::Text(text), context.warnings))
    }

    /// Whether the format describes what one process or container may use, and so keeps to its
    /// caller's limits. The other formats describe the node to a scheduler.
    pub fn is_for_caller(self) -> bool {
        self.is_for_launch() || self == Self::Ctest
    }

    /// Whether the format's devices go straight to one process or container, with no scheduler in
    /// between to check that they are free.
    pub fn is_for_launch(self) -> bool {
        matches!(
            self,
            Self::Docker
                | Self::DockerArgs
                | Self::DockerApi
                | Self::Compose
                | Self::Env
                | Self::Apptainer
                | Self::Enroot
        )
    }

    /// Whether the format is one of those that describe the node to Slurm.
    pub fn is_for_slurm(self) -> bool {
        matches!(self, Self::Gres | Self::SlurmNode | Self::SlurmDynamic)
    }

    pub fn names() -> &'static [&'static str] {
        Self::VARIANTS
    }
}

impl FromStr for Format {
    type Err = RenderError;

    fn from_str(name: &str) -> Result<Self, RenderError> {
        match Self::iter().find(|format| format.to_string() == name) {
            Some(format) => Ok(format),
            None => Err(RenderError(text::unknown(
                "format",
                name,
                Self::VARIANTS.iter().copied(),
            ))),
        }
    }
}

/// `json`: the inventory, with only the devices that are exported.
fn usable_inventory(context: &mut RenderContext<'_>) -> String {
    let devices = context
        .usable()
        .into_iter()
        .map(|held| held.device.clone())
        .collect();
    pretty(&Inventory::new(
        context.subject.inventory.node.clone(),
        devices,
    ))
}
