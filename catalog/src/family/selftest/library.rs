//! A vendor's library, loaded while the program runs.

use std::error::Error;
use std::path::Path;

use crate::model::selftest::{TestError, Tested};

/// It is never unloaded, so its functions stay valid.
#[derive(Clone, Copy)]
pub(crate) struct Library(&'static libloading::Library);

impl Library {
    /// Loads `chosen`, or else the first of the usual `names` that can be loaded.
    pub fn load(chosen: Option<&Path>, names: &[&str]) -> Tested<Self> {
        let paths = match chosen {
            Some(path) => vec![path],
            None => names.iter().map(Path::new).collect(),
        };

        let mut first_error = None;
        for path in paths {
            // SAFETY: this runs the library's initialisers, as any program that uses it does.
            match unsafe { libloading::Library::new(path) } {
                Ok(library) => return Ok(Self(Box::leak(Box::new(library)))),
                Err(error) => first_error.get_or_insert(describe(&error)),
            };
        }
        let cause = first_error.unwrap_or_default();
        Err(TestError::Skipped(format!("cannot load {cause}")))
    }

    /// # Safety
    ///
    /// `F` must be the type that the library's header gives the function.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Tested<F> {
        // SAFETY: the caller vouches for the type.
        match unsafe { self.0.get::<F>(name.as_bytes()) } {
            Ok(function) => Ok(*function),
            Err(error) => Err(TestError::Skipped(describe(&error))),
        }
    }
}

fn describe(error: &libloading::Error) -> String {
    error.source().unwrap_or(error).to_string()
}
