//! Tells beforehand whether `execvp` will find a program.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::io::Errno;

/// Where the C library looks if `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Fails as `execvp` would if no file of this name may be executed. `path` is the value of `PATH`.
pub fn find(program: &OsStr, path: Option<&OsStr>) -> io::Result<PathBuf> {
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        check_file(Path::new(program))?;
        return Ok(program.into());
    }

    let mut failure = Errno::NOENT;
    for folder in std::env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref())) {
        let file = folder.join(program);
        match check_file(&file) {
            Ok(()) => return Ok(file),
            Err(Errno::ACCESS) => failure = Errno::ACCESS,
            Err(_) => {}
        }
    }
    Err(failure.into())
}

fn check_file(path: &Path) -> Result<(), Errno> {
    access(path, Access::EXEC_OK)?;
    if !path.is_file() {
        return Err(Errno::ACCESS);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    fn problem(program: &str, path: Option<&str>) -> Option<ErrorKind> {
        let error = find(program.as_ref(), path.map(AsRef::as_ref)).err()?;
        Some(error.kind())
    }

    #[test]
    fn a_program_is_found_as_the_shell_finds_it() {
        assert_eq!(problem("sh", None), None);
        assert_eq!(problem("sh", Some("/nowhere:/bin")), None);
        assert_eq!(problem("/bin/sh", Some("")), None);

        for missing in ["", "TOKEN=x", "TOKEN=a/b", "sh -c true"] {
            assert_eq!(
                problem(missing, None),
                Some(ErrorKind::NotFound),
                "{missing}"
            );
        }
        for (program, path) in [
            ("/etc/passwd", None),
            ("/etc", None),
            ("passwd", Some("/etc:/nowhere")),
        ] {
            assert_eq!(
                problem(program, path),
                Some(ErrorKind::PermissionDenied),
                "{program}"
            );
        }
    }
}
