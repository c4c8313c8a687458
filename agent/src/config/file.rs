//! Reads the config file, and says in one line what is wrong with it.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use devagent_catalog::text;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::base::failure::{Code, Failure, Result};
use crate::config::keys::Config;

const DEFAULT_PATH: &str = "/etc/devagent/config.toml";
/// An empty file that is younger than this is taken to be in the middle of a save.
const SAVE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// The path that the user has named, if any.
    named: Option<PathBuf>,
}

impl ConfigFile {
    pub fn new(named: Option<PathBuf>) -> Self {
        Self { named }
    }

    pub fn path(&self) -> &Path {
        self.named.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
    }

    /// An editor empties the file before it writes it, and an empty config would give every device
    /// its default owner.
    pub fn is_being_written(&self) -> bool {
        self.path().metadata().is_ok_and(|file| file.len() == 0) && self.was_just_written()
    }

    pub fn was_just_written(&self) -> bool {
        let Ok(modified) = self.path().metadata().and_then(|file| file.modified()) else {
            return false;
        };
        modified.elapsed().is_ok_and(|age| age < SAVE_TIME)
    }

    pub fn load(&self) -> Result<Config> {
        match self.read()? {
            Some(bytes) => self.parse(&bytes),
            None => Ok(Config::default()),
        }
    }

    /// Only the default file may be absent.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(self.path()) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound && self.named.is_none() => Ok(None),
            Err(error) => Err(self.unreadable(&error)),
        }
    }

    pub fn parse(&self, bytes: &[u8]) -> Result<Config> {
        let text = self.decode(bytes)?;
        toml::from_str(&text).map_err(|error| self.invalid(&text, &error))
    }

    /// Follows a byte order mark as [`text::decode`] does, but refuses bytes that are not UTF-8
    /// instead of replacing them.
    fn decode(&self, bytes: &[u8]) -> Result<String> {
        let mut decoder = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        let mut decoded = Vec::new();
        decoder
            .read_to_end(&mut decoded)
            .map_err(|error| self.unreadable(&error))?;

        String::from_utf8(decoded).map_err(|error| {
            let path = self.path().display();
            let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            Code::Usage.because(format!(
                "{path}:{line}: this line is not UTF-8; save the file as UTF-8"
            ))
        })
    }

    fn unreadable(&self, error: &io::Error) -> Failure {
        let path = self.path().display();
        Code::Usage.because(format!("cannot read the config {path}: {error}"))
    }

    fn invalid(&self, text: &str, error: &toml::de::Error) -> Failure {
        let path = self.path().display();
        let place = match error.span() {
            Some(span) => format!("{path}:{}", line_at(text.as_bytes(), span.start)),
            None => path.to_string(),
        };
        let problem = with_suggestion(error.message().trim());
        Code::Usage.because(format!("{place}: {problem}"))
    }
}

/// The number, from 1, of the line that has this offset.
fn line_at(text: &[u8], offset: usize) -> usize {
    let newlines = text.iter().take(offset).filter(|&&byte| byte == b'\n');
    newlines.count() + 1
}

/// Rewords one of serde's messages for a user. It has to read the text, because serde gives the
/// valid spellings nowhere else:
///
/// ```text
/// unknown field `onwer`, expected one of `match`, `owner`
/// ```
pub fn with_suggestion(message: &str) -> String {
    // The first quoted word is the unknown one, and the others are the valid spellings.
    let mut quoted = message.split('`').skip(1).step_by(2);
    if let Some(word) = quoted.next() {
        if message.starts_with("unknown field") {
            return text::unknown("key", word, quoted);
        }
        if message.starts_with("unknown variant") {
            return text::unknown("value", word, quoted);
        }
    }

    if message == "invalid type: map, expected a sequence" {
        return "this is a list, so its heading needs double brackets, as in [[expect]]".to_owned();
    }
    message
        .replace("a nonzero u32", "a whole number from 1")
        .replace("expected u32", "expected a whole number")
}
