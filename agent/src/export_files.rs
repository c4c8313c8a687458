//! Brings an export's files up to date.

use std::borrow::Cow;
use std::fs;
use std::path::{Path, PathBuf};

use devagent_catalog::text;
use devagent_exporters::slurm::{self, GresConf};
use devagent_exporters::{Body, Format, Output};

use crate::base::failure::{Code, Result, cannot};
use crate::base::files::{self, Durability};

/// One file that differs from its export.
pub struct Change {
    pub path: PathBuf,
    /// `None` if the file does not exist.
    old: Option<Vec<u8>>,
    /// `None` if the file should not exist.
    new: Option<String>,
}

impl Change {
    /// The files at `path` that differ from `output`.
    pub fn all(path: &Path, format: Format, output: Output) -> Result<Vec<Self>> {
        let mut changes = Vec::new();
        for (path, new) in wanted_files(path, output)? {
            let old = existing_content(&path)?;
            let mut change = Self { path, old, new };
            if format == Format::Gres {
                change.keep_site_comments();
            }
            if change.old_as_stored().as_deref() != change.new.as_deref() {
                changes.push(change);
            }
        }
        Ok(changes)
    }

    /// Puts the site's comments in a gres.conf at the top of the new file.
    fn keep_site_comments(&mut self) {
        if let (Some(old), Some(new)) = (&self.old, &mut self.new) {
            new.insert_str(0, &slurm::comments(&text::decode(old)));
        }
    }

    /// The old text with its byte order mark, if it has one. An export has none, so such a file
    /// differs from its export and is replaced.
    fn old_as_stored(&self) -> Option<Cow<'_, str>> {
        self.old.as_deref().map(String::from_utf8_lossy)
    }

    pub fn difference(&self) -> String {
        let old = self.old_as_stored();
        let old = old.as_deref().unwrap_or_default();
        let new = self.new.as_deref().unwrap_or_default();
        let name = self.path.display().to_string();
        similar::TextDiff::from_lines(old, new)
            .unified_diff()
            .header(&name, &format!("{name} (current)"))
            .to_string()
    }

    /// Writes or removes the file. It refuses to harm a gres.conf, unless it is forced to.
    pub fn apply(&self, format: Format, force: bool) -> Result<()> {
        let Some(new) = &self.new else {
            return fs::remove_file(&self.path).map_err(cannot("remove", &self.path));
        };

        if format == Format::Gres && !force {
            self.check_gres_conf_unharmed(new)?;
        }
        if format == Format::Cdi
            && let Some(folder) = self.path.parent()
        {
            fs::create_dir_all(folder).map_err(cannot("create", folder))?;
        }
        files::replace(&self.path, new.as_bytes(), 0o644, Durability::Power)
    }

    fn check_gres_conf_unharmed(&self, new: &str) -> Result<()> {
        let Some(old) = &self.old else { return Ok(()) };
        let old = GresConf::parse(&text::decode(old), &|_| None);
        let new = GresConf::parse(new, &|_| None);
        let Some(harm) = old.harm_from(&new) else {
            return Ok(());
        };

        Err(Code::Failed.because(format!(
            "{} is left as it is, because {harm}. That can abort running jobs: drain the node, \
             then use `devagent export gres -o` with --force",
            self.path.display()
        )))
    }
}

/// The export in the form that the gres.conf at `path` has. `None` if a new file would get that
/// form anyway.
pub fn kept_form<'a>(path: &Path, output: &'a Output) -> Result<Option<&'a String>> {
    let Body::Text(preferred) = &output.body else {
        return Ok(None);
    };
    if output.other_forms.is_empty() {
        return Ok(None);
    }
    let Some(existing) = existing_content(path)? else {
        return Ok(None);
    };

    let mut forms = vec![preferred.as_str()];
    forms.extend(output.other_forms.iter().map(String::as_str));
    match slurm::nearest_form(&text::decode(&existing), &forms) {
        None | Some(0) => Ok(None),
        Some(index) => Ok(output.other_forms.get(index - 1)),
    }
}

/// Each file of an export, with its text. A file that has no text should not exist.
fn wanted_files(path: &Path, output: Output) -> Result<Vec<(PathBuf, Option<String>)>> {
    if let Some(text) = kept_form(path, &output)? {
        return Ok(vec![(path.to_owned(), Some(text.clone()))]);
    }
    match output.body {
        Body::Text(text) => Ok(vec![(path.to_owned(), Some(text))]),
        Body::Folder(files) => Ok(files
            .into_iter()
            .map(|(name, text)| (path.join(name), text))
            .collect()),
    }
}

/// `None` if there is no such file, and for a terminal or a pipe, which has no content to compare.
fn existing_content(path: &Path) -> Result<Option<Vec<u8>>> {
    if path
        .metadata()
        .is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
    {
        return Ok(None);
    }
    files::read(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gres_conf_with_a_byte_order_mark_is_understood_and_rewritten_without_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("gres.conf");
        let devices = "Name=gpu File=/dev/nvidia0\n";
        let plain = format!("# ours\n{devices}");

        let marked = format!("\u{feff}{plain}");
        let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [marked.into_bytes(), utf16] {
            fs::write(&path, saved).unwrap();
            let output = Output {
                body: Body::Text(devices.to_owned()),
                warnings: Vec::new(),
                other_forms: Vec::new(),
                earlier_types: None,
                topology: None,
            };

            for change in Change::all(&path, Format::Gres, output).unwrap() {
                change.apply(Format::Gres, false).unwrap();
            }
            assert_eq!(fs::read_to_string(&path).unwrap(), plain);
        }
    }
}
