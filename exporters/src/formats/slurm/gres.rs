//! `gres`: the node's gres.conf.

use devagent_catalog::Device;
use itertools::Itertools;

use crate::formats::slurm::earlier;
use crate::formats::slurm::entries::{Entry, GPU, SHARD, SLICE};
use crate::formats::slurm::form::Form;
use crate::formats::slurm::model::Model;
use crate::render::{Output, RenderContext, RenderError};
use crate::shared::resources::is_efa;

/// The flag that keeps Slurm from setting any GPU variable.
const NO_GPU_ENV: &str = "no_gpu_env";

/// What is the same in every form of the file.
struct GresFile<'m, 'a> {
    model: &'m Model<'a>,
    /// The start of each line.
    prefix: String,
    gpu_flags: &'static str,
    omit_cores: bool,
}

pub(crate) fn gres_conf(context: &mut RenderContext<'_>) -> Result<Output, RenderError> {
    earlier::write_both(context, write_forms)
}

pub(super) fn write_forms<'a>(
    model: &Model<'a>,
    context: &mut RenderContext<'a>,
) -> Result<Output, RenderError> {
    let settings = &context.settings.slurm;
    let prefix = if context.options.prefix {
        format!("NodeName={} ", context.node_name()?)
    } else {
        String::new()
    };
    let gpu_flags = gpu_flags(model, context);
    warn_of_pitfalls(model, context);

    let file = GresFile {
        model,
        prefix,
        gpu_flags,
        omit_cores: settings.omit_cores,
    };
    let preferred_form = if settings.prefer_groups {
        Form::GroupOrder
    } else {
        Form::Hardware
    };
    let preferred = file.text(preferred_form);
    let other_forms = [Form::GroupOrder, Form::Hardware, Form::GroupLinks]
        .into_iter()
        .map(|form| file.text(form))
        .filter(|text| *text != preferred)
        .unique()
        .collect();

    Ok(Output {
        other_forms,
        ..Output::text(preferred)
    })
}

impl<'a> GresFile<'_, 'a> {
    fn text(&self, form: Form) -> String {
        let mut lines = Vec::new();
        for entry in self.model.in_order(form) {
            lines.push(self.device_line(entry, form));
        }
        lines.extend(self.shard_lines());

        lines
            .iter()
            .map(|line| format!("{}{line}\n", self.prefix))
            .collect()
    }

    fn device_line(&self, entry: &Entry<'a>, form: Form) -> String {
        let mut line = format!("Name={} Type={}", entry.name, entry.gres_type);

        let files = self.files(entry);
        let key = if files.len() > 1 {
            "MultipleFiles"
        } else {
            "File"
        };
        line += &format!(" {key}={}", files.join(","));

        if !self.omit_cores
            && let Some(cores) = self.model.cores_in(form, entry.device)
        {
            line += &format!(" Cores={cores}");
        }
        if let Some(links) = self.model.links_in(form, entry) {
            line += &format!(" Links={links}");
        }
        if entry.name == GPU {
            line += &format!(" Flags={}", self.gpu_flags);
        }
        line
    }

    /// Slurm 22.05 gives a type to each file of a `gpu`, and so confuses the devices of several
    /// types. A partition cannot be used without its first file, so among several types that file
    /// stands for it.
    fn files(&self, entry: &Entry<'a>) -> &'a [String] {
        let files = &entry.device.nodes;
        if entry.name != GPU || entry.device.partition.is_none() {
            return files;
        }

        let has_one_type = self.model.named(GPU).map(|gpu| &gpu.gres_type).all_equal();
        if has_one_type { files } else { &files[..1] }
    }

    fn shard_lines(&self) -> Vec<String> {
        let shared = self.model.shared_gpus();
        if shared.is_empty() {
            return Vec::new();
        }

        // Slurm spreads a bare count evenly over all GPUs.
        let are_all_shared = shared.len() == self.model.named(GPU).count();
        if are_all_shared && shared.iter().map(|gpu| gpu.slots).all_equal() {
            let total: u64 = shared.iter().map(|gpu| gpu.slots).sum();
            return vec![format!("Name={SHARD} Count={total}")];
        }

        shared
            .iter()
            .map(|gpu| format!("Name={SHARD} Count={} File={}", gpu.slots, gpu.first_file))
            .collect()
    }
}

/// The value of `Flags=`. Slurm wants one value on all `gpu` lines, and puts its own index into
/// each variable that the flags name.
fn gpu_flags(model: &Model<'_>, context: &mut RenderContext<'_>) -> &'static str {
    let unlisted = model
        .named(GPU)
        .find_map(|gpu| unlisted_lesser_before(model, gpu.device));
    if let Some(device) = unlisted {
        context.warn(format!(
            "{} shifts the runtime's numbers from Slurm's; use `devagent slurm task-prolog` to \
             set the GPUs' variables",
            device.name
        ));
        return NO_GPU_ENV;
    }

    let flags = model
        .named(GPU)
        .map(|gpu| gpu.device.slurm_env_flag())
        .unique()
        .collect_vec();
    match flags[..] {
        [Some(flag)] => flag,
        [] | [None] => NO_GPU_ENV,
        _ => {
            context.warn(
                "Slurm cannot number several vendors' GPUs; use `devagent slurm task-prolog` to \
                 set their variables",
            );
            NO_GPU_ENV
        }
    }
}

/// A device that is too small to be listed as a `gpu`, and that the runtime counts before this one.
fn unlisted_lesser_before<'a>(model: &Model<'a>, gpu: &Device) -> Option<&'a Device> {
    model
        .inventory
        .devices
        .iter()
        .filter(|other| other.family == gpu.family && other.sysfs.is_some())
        .filter(|other| other.grade() != gpu.grade() && other.runtime_order() < gpu.runtime_order())
        .find(|other| !model.named(GPU).any(|entry| entry.device.id == other.id))
}

/// Warns of what jobs will run into with this file.
fn warn_of_pitfalls(model: &Model<'_>, context: &mut RenderContext<'_>) {
    if model.entries.iter().any(|entry| entry.name == SLICE) {
        context.warn(format!(
            "partitions beside whole cards are listed as `{SLICE}`; use `devagent slurm \
             task-prolog` to set their variables"
        ));
    }

    let gpus = model.named(GPU).map(|entry| entry.device).collect_vec();
    if gpus
        .iter()
        .any(|gpu| gpu.is_partition_beside_card(gpus.iter().copied()))
    {
        context.warn(
            "Slurm may give a partition to a job that names no type of GPU; \
             `slurm.partitions_apart` prevents that",
        );
    }

    let efas = model.entries.iter().filter(|entry| is_efa(entry.device));
    if efas.count() > 1 {
        context.warn(
            "libfabric finds no EFA where a cgroup denies it some of them, so a job must ask for \
             all or none",
        );
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{demo, text};

    use super::*;
    use crate::formats::slurm::conf::GresConf;
    use crate::formats::slurm::form::nearest_form;
    use crate::testing::{inventory_of, rendered};

    /// The form of a new file, and then the others.
    fn forms(machine: &str) -> Vec<String> {
        let output = rendered(&inventory_of(machine), "all", gres_conf).unwrap();
        [vec![output.body.into_text()], output.other_forms].concat()
    }

    #[test]
    fn a_line_has_the_devices_files_cores_and_links() {
        let forms = forms("inf1.6xlarge");
        let lines = forms
            .iter()
            .map(|text| text.lines().nth(1).unwrap())
            .collect_vec();
        let start = "Name=npu Type=inferentia File=/dev/neuron1 Cores=0-11";
        assert_eq!(
            lines,
            ["", " Links=1,-1,1,0", " Links=63,-1,15,15"].map(|end| format!("{start}{end}"))
        );
    }

    #[test]
    fn a_new_file_lists_groups_in_order_and_does_not_steer_slurm() {
        for machine in ["trn1.32xlarge", "hl205", "gaudi2", "gaudi3"] {
            let inventory = inventory_of(machine);
            let text = forms(machine).remove(0);
            assert!(
                !text.contains("Links=") && !text.contains("Cores="),
                "{text}"
            );

            let conf = GresConf::parse(&text, &|_| None);
            let positions = conf.devices.iter().map(|listed| {
                let device = inventory
                    .devices
                    .iter()
                    .find(|device| device.nodes == listed.files);
                device.unwrap().position().unwrap()
            });
            assert!(positions.eq((0..).take(text.lines().count())), "{text}");
        }
        assert_eq!(forms("h100").len(), 1);
    }

    #[test]
    fn a_file_is_nearest_to_its_own_form_even_if_it_lacks_a_device() {
        for machine in demo::all().iter().filter(|machine| machine.name != "empty") {
            let forms = forms(machine.name);
            let forms = forms.iter().map(String::as_str).collect_vec();
            for (at, form) in forms.iter().enumerate() {
                let all_but_last = form.lines().dropping_back(1).join("\r\n");
                let saved = format!("\u{feff}# ours\r\n{all_but_last}");
                let existing = text::decode(saved.as_bytes());
                assert_eq!(nearest_form(&existing, &forms), Some(at), "{form}");
            }
        }
    }
}
