//! Users' names. A directory service may take minutes to answer, so no caller waits long for it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::base::sync::{lock, within};

const TIMEOUT: Duration = Duration::from_millis(100);
/// The time after which a uid that has no name is looked up again.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);

static CACHE: LazyLock<Mutex<HashMap<u32, Lookup>>> = LazyLock::new(Mutex::default);
static HOST_PASSWD: OnceLock<PathBuf> = OnceLock::new();

enum Lookup {
    Found(String),
    /// A lookup began at this time. It has found no name, or has not ended yet.
    Started(Instant),
}

/// Takes all names from this file. An agent in a container needs that, because the container's own
/// users are not the node's.
pub fn read_only_from(passwd: PathBuf) {
    HOST_PASSWD.get_or_init(|| passwd);
}

/// `None` for a uid that has no name, and until a slow answer has come.
pub fn name(uid: u32) -> Option<String> {
    match lock(&CACHE).get(&uid) {
        Some(Lookup::Found(name)) => return Some(name.clone()),
        Some(Lookup::Started(time)) if time.elapsed() < RETRY_INTERVAL => return None,
        _ => {}
    }
    lock(&CACHE).insert(uid, Lookup::Started(Instant::now()));

    match within(TIMEOUT, "no answer in time", move || {
        Ok(look_up_and_cache(uid))
    }) {
        Ok(name) => name,
        Err(error) => {
            tracing::debug!("cannot look up uid {uid}: {error}");
            None
        }
    }
}

fn look_up_and_cache(uid: u32) -> Option<String> {
    let name = match HOST_PASSWD.get() {
        Some(passwd) => name_in_passwd(passwd, uid)?,
        None => uzers::get_user_by_uid(uid)?
            .name()
            .to_string_lossy()
            .into_owned(),
    };
    lock(&CACHE).insert(uid, Lookup::Found(name.clone()));
    Some(name)
}

fn name_in_passwd(passwd: &Path, uid: u32) -> Option<String> {
    let text = match fs::read_to_string(passwd) {
        Ok(text) => text,
        Err(error) => {
            tracing::debug!("cannot read {passwd:?}: {error}");
            return None;
        }
    };

    for line in text.lines() {
        let fields: Vec<&str> = line.split(':').collect();
        if let [name, _password, id, ..] = fields[..]
            && id.parse() == Ok(uid)
        {
            return Some(name.to_owned());
        }
    }
    None
}
