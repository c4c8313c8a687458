//! The site's `apptainer.conf` or `singularity.conf`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use devagent_catalog::text;

use crate::base::failure::{Code, Result};
use crate::base::files;
use crate::base::process::Variables;
use crate::base::program::{self, ProgramError};

const BUILDCFG_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct SiteConfig {
    pub path: PathBuf,
    directives: Vec<Directive>,
}

#[derive(Debug)]
struct Directive {
    key: String,
    /// The values, separated by commas.
    list: String,
}

impl SiteConfig {
    /// The config that `program` will read. `named` is the file that the caller has told the
    /// program to read in place of its usual one.
    pub fn find(program: &str, named: Option<&str>, variables: &Variables) -> Result<Self> {
        let paths = if let Some(path) = named {
            vec![PathBuf::from(path)]
        } else if let Some(path) = built_in_path(program)? {
            vec![path]
        } else {
            usual_paths(program, variables)
        };

        for path in paths {
            if let Some(bytes) = files::read(&path)? {
                return Ok(Self::parse(path, &bytes));
            }
        }
        // Apptainer does not start without its config, and says so itself.
        Ok(Self::default())
    }

    pub fn parse(path: PathBuf, bytes: &[u8]) -> Self {
        let mut directives = Vec::new();
        for line in text::decode(bytes).lines() {
            if let Some((key, list)) = line.split_once('=') {
                directives.push(Directive {
                    key: key.trim().to_owned(),
                    list: list.to_owned(),
                });
            }
        }
        Self { path, directives }
    }

    /// All values of a directive, which may be repeated.
    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.directives
            .iter()
            .filter(move |directive| directive.key == key)
            .flat_map(|directive| directive.list.split(','))
            .map(str::trim)
            .filter(|value| !value.is_empty())
    }

    /// Whether a directive has this value. Of several values, Apptainer takes the first.
    pub fn says(&self, key: &str, value: &str) -> bool {
        self.values(key).next() == Some(value)
    }
}

/// The config's path is fixed when Apptainer is built, and differs between packages, modules and
/// conda.
fn built_in_path(program: &str) -> Result<Option<PathBuf>> {
    let output = match program::run(Command::new(program).arg("buildcfg"), BUILDCFG_TIMEOUT) {
        Ok(output) => output,
        Err(ProgramError::Io(error))
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            ) =>
        {
            return Ok(None);
        }
        Err(error) => {
            return Err(Code::Failed.because(format!(
                "cannot learn the site's bind paths from `{program} buildcfg`: {error}"
            )));
        }
    };

    for line in String::from_utf8_lossy(&output.stdout).lines() {
        if let Some(("APPTAINER_CONF_FILE" | "SINGULARITY_CONF_FILE", path)) = line.split_once('=')
        {
            return Ok(Some(PathBuf::from(path)));
        }
    }
    Ok(None)
}

/// Where to look if the program is a wrapper that does not pass `buildcfg` on: below the program's
/// own prefix, and where packages put the config.
fn usual_paths(program: &str, variables: &Variables) -> Vec<PathBuf> {
    let installed = if program.contains('/') {
        Some(PathBuf::from(program))
    } else {
        find_on_path(program, variables)
    };

    let mut prefixes = vec![Path::new("/"), Path::new("/usr/local")];
    if let Some(installed) = &installed
        && let Some(own_prefix) = installed.ancestors().nth(2)
    {
        prefixes.insert(0, own_prefix);
    }

    let mut paths = Vec::new();
    for prefix in prefixes {
        paths.push(prefix.join("etc/apptainer/apptainer.conf"));
        paths.push(prefix.join("etc/singularity/singularity.conf"));
    }
    paths
}

/// The first file of this name in the folders of `PATH`.
pub(super) fn find_on_path(program: &str, variables: &Variables) -> Option<PathBuf> {
    let search_path = variables.get("PATH").map_or("", String::as_str);
    std::env::split_paths(search_path)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "bind path = /a:/b, /c\n\n#bind path = /d\n  bind path=/e f\nbind path =\n\
                    mount tmp = no\nmount tmp = yes";
        for text in [
            text.to_owned(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ] {
            let config = SiteConfig::parse(PathBuf::new(), text.as_bytes());
            assert_eq!(
                Vec::from_iter(config.values("bind path")),
                ["/a:/b", "/c", "/e f"]
            );
            assert!(config.says("mount tmp", "no") && !config.says("mount home", "no"));
        }
    }
}
