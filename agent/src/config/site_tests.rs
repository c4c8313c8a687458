//! `[[tests]]`: the site's own tests of a device.

use std::str::FromStr;

use devagent_catalog::{BuiltInTest, Device, Inventory, Selector};
use itertools::Itertools;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::config::hooks::CommandLine;
use crate::config::period::Period;

const MAX_TESTS: usize = 32;
const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteTest {
    pub name: String,
    #[serde(rename = "match")]
    selector: String,
    pub run: CommandLine,
    #[serde(default = "default_timeout")]
    pub timeout: Period,
}

fn default_timeout() -> Period {
    Period::from_secs(300)
}

impl SiteTest {
    /// One config serves many kinds of node, so a selector may name what this one lacks.
    pub fn matches(&self, device: &Device, inventory: &Inventory) -> bool {
        Selector::parse(&self.selector, inventory).is_ok_and(|selector| selector.matches(device))
    }

    fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control)
        {
            return Err(format!(
                "a test's name must be one line of 1 to {MAX_NAME_BYTES} bytes"
            ));
        }
        if BuiltInTest::from_str(name).is_ok() {
            return Err(format!("{name:?} is the name of a built-in test"));
        }
        Selector::check_form(&self.selector).map_err(|error| error.to_string())
    }
}

pub(super) fn deserialize_tests<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<SiteTest>, D::Error> {
    let tests = Vec::<SiteTest>::deserialize(deserializer)?;
    if tests.len() > MAX_TESTS {
        return Err(D::Error::custom(format!(
            "there may be {MAX_TESTS} tests, not {}",
            tests.len()
        )));
    }
    for test in &tests {
        test.check().map_err(D::Error::custom)?;
    }
    if let Some(name) = tests.iter().map(|test| &test.name).duplicates().next() {
        return Err(D::Error::custom(format!("two tests are named {name:?}")));
    }
    Ok(tests)
}
