//! The config that a running agent follows. A file that turns bad or goes away changes nothing.
//!
//! While the config has leases enforced, a copy of it is kept in the state folder until the agent
//! is stopped. An agent that comes back from a crash to a bad file goes on with that copy, since an
//! agent that failed to start would leave every device open.

use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::config::file::ConfigFile;
use crate::config::keys::Config;

pub(super) struct LastConfig {
    pub file: ConfigFile,
    copy: PathBuf,
    /// The file was there when it was last read. The default file need not be.
    had_file: bool,
    /// The config that was last read.
    last: Option<Config>,
}

/// Why the config is read again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Poll,
    /// Someone has asked, so the file is as they want it.
    Signal,
}

pub(super) fn copy_in(state_dir: &Path) -> PathBuf {
    state_dir.join("enforced-config.toml")
}

/// The config that an agent starts with.
pub fn at_start(file: &ConfigFile, state_dir: &Path) -> Result<Config> {
    let config = file.load();
    if config.is_ok() && file.path().exists() {
        return config;
    }

    let copy = copy_in(state_dir);
    if !copy.exists() {
        return config;
    }
    ConfigFile::new(Some(copy)).load().or(config)
}

impl LastConfig {
    pub fn new(file: ConfigFile, state_dir: &Path) -> Self {
        let copy = copy_in(state_dir);
        let had_file = copy.exists() || file.path().exists();
        Self {
            file,
            copy,
            had_file,
            last: None,
        }
    }

    /// It reads the file once, so that the copy has the very text that was found to be good.
    pub fn reload(&mut self, cause: Cause) -> Result<Config> {
        let bytes = self.file.read()?;
        if self.had_file && bytes.is_none() {
            return Err(Code::Usage.because(format!(
                "the config {} is gone; for the defaults, leave an empty file",
                self.file.path().display()
            )));
        }
        self.had_file = bytes.is_some();

        let bytes = bytes.unwrap_or_default();
        // An editor empties the file before it writes it.
        if let Some(last) = &self.last
            && cause == Cause::Poll
            && bytes.is_empty()
            && self.file.was_just_written()
        {
            return Ok(last.clone());
        }

        let config = self.file.parse(&bytes)?;
        if let Err(failure) = self.update_copy(&config, &bytes) {
            tracing::warn!("{failure}");
        }
        self.last = Some(config.clone());
        Ok(config)
    }

    fn update_copy(&self, config: &Config, bytes: &[u8]) -> Result<()> {
        if !config.leases.enforce {
            return files::remove(&self.copy);
        }
        if files::read(&self.copy)?.as_deref() == Some(bytes) {
            return Ok(());
        }
        files::replace(&self.copy, bytes, 0o600, Durability::Process)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_that_an_editor_has_just_emptied_changes_nothing() {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join("config.toml");
        let mut last = LastConfig::new(ConfigFile::new(Some(path.clone())), state.path());
        fs::write(&path, "[leases]\nenforce = true\n").unwrap();
        last.reload(Cause::Poll).unwrap();

        let file = fs::File::create(&path).unwrap();
        assert!(last.reload(Cause::Poll).unwrap().leases.enforce);
        assert!(copy_in(state.path()).exists());

        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(!last.reload(Cause::Poll).unwrap().leases.enforce);
    }

    #[test]
    fn only_a_config_that_enforces_leases_stands_in_for_a_bad_file() {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join("config.toml");
        let file = ConfigFile::new(Some(path.clone()));
        let mut last = LastConfig::new(file.clone(), state.path());

        for enforce in [true, false] {
            fs::write(&path, format!("[leases]\nenforce = {enforce}\n")).unwrap();
            last.reload(Cause::Poll).unwrap();

            fs::write(&path, "[leases").unwrap();
            assert!(last.reload(Cause::Poll).is_err());
            match at_start(&file, state.path()) {
                Ok(config) => assert!(enforce && config.leases.enforce),
                Err(failure) => assert!(!enforce, "{failure}"),
            }
        }
    }

    #[test]
    fn a_file_that_was_just_emptied_counts_at_once_on_a_signal() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        let mut last = LastConfig::new(ConfigFile::new(Some(path.clone())), folder.path());
        std::fs::write(&path, "health.repeats = 9").unwrap();
        last.reload(Cause::Poll).unwrap();

        std::fs::write(&path, "").unwrap();
        assert_eq!(last.reload(Cause::Signal).unwrap(), Config::default());
    }
}
