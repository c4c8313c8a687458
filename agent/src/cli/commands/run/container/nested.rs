//! The commands that a command runs in its turn: those of a shell's script, or the one behind a
//! launcher.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use devagent_catalog::text;

use crate::base::executable;
use crate::caller::container::options::{Options, is_among};
use crate::cli::commands::run::container::line::{self, file_name};
use crate::cli::commands::run::container::shell;

const SHELLS: &str = "sh ash bash dash ksh zsh";
const SHELL_SWITCHES: &str =
    "-a -B -c -C -e -E -f -h -i -l -m -p -s -T -u -v -x --login --noprofile --norc --posix";
/// Programs whose arguments are no command. Any other program may be a launcher or a wrapper.
const NON_LAUNCHERS: &str =
    "[ cat devagent echo git grep ls man node perl printf pytest python ruby ssh test type which";
/// A variable in a program's place is taken to hold one of these runtimes if its name says so.
const RUNTIMES: [&str; 5] = ["docker", "podman", "apptainer", "singularity", "enroot"];
/// How many bytes of a program are read in order to tell whether it is a script.
const HEAD_LENGTH: u64 = 256;
const LONGEST_SCRIPT: u64 = 1 << 20;
/// A script may run itself, so the search ends at this depth.
const MAX_DEPTH: usize = 4;

/// Every command that can be seen below this one.
pub fn commands(words: &[String]) -> Vec<Vec<String>> {
    let mut search = Search::default();
    let mut all = Vec::new();
    let mut level = vec![with_program_path(words)];
    for _ in 0..MAX_DEPTH {
        let mut next_level = Vec::new();
        for command in &level {
            next_level.extend(search.run_by(command).into_iter().map(with_runtime_named));
        }
        all.extend_from_slice(&next_level);
        level = next_level;
    }
    all
}

/// The command with its program's path, if the search path leads to a program that is not the
/// distribution's own.
fn with_program_path(words: &[String]) -> Vec<String> {
    let mut words = words.to_vec();
    let position = line::program_position(&words);
    if let Some(program) = words.get_mut(position)
        && let Ok(path) = executable::find(program.as_ref(), std::env::var_os("PATH").as_deref())
        && !path.starts_with("/usr/bin")
        && !path.starts_with("/bin")
    {
        *program = path.to_string_lossy().into_owned();
    }
    words
}

/// The command with `docker` in place of `$DOCKER`, and so on.
fn with_runtime_named(mut words: Vec<String>) -> Vec<String> {
    let position = line::program_position(&words);
    if let Some(program) = words.get_mut(position)
        && let Some(runtime) = runtime_in_variable(program)
    {
        *program = runtime.to_owned();
    }
    words
}

fn runtime_in_variable(word: &str) -> Option<&'static str> {
    if !word.starts_with('$') || word.contains('/') {
        return None;
    }
    let name = word.to_lowercase();
    RUNTIMES.into_iter().find(|runtime| name.contains(runtime))
}

/// How a command uses a file.
#[derive(Clone, Copy, PartialEq)]
enum FileUse {
    /// A shell reads the file, whatever it holds.
    Script,
    /// The file is run as a program, and may or may not be a shell script.
    Program,
}

#[derive(Default)]
struct Search {
    /// Each file is read only once.
    read_files: HashSet<String>,
}

impl Search {
    /// The commands that this one runs directly.
    fn run_by(&mut self, words: &[String]) -> Vec<Vec<String>> {
        let words = line::without_wrappers(words);
        let Some((program, arguments)) = words.split_first() else {
            return Vec::new();
        };
        // What runs inside a container is not looked at.
        if line::recognise(words).is_some() {
            return Vec::new();
        }

        if program == "eval" {
            return shell::commands(&arguments.join(" "));
        }
        if program == "." || program == "source" {
            let Some(path) = arguments.first() else {
                return Vec::new();
            };
            return self.in_file(path, FileUse::Script);
        }
        if is_shell(program) {
            return self.run_by_shell(words);
        }
        if !may_be_launcher(program) {
            return Vec::new();
        }

        let mut commands = Vec::new();
        if program.contains('/') {
            commands = self.in_file(program, FileUse::Program);
        }
        commands.extend(run_by_launcher(arguments));
        commands
    }

    fn run_by_shell(&mut self, words: &[String]) -> Vec<Vec<String>> {
        let options = Options::read(words, 1, SHELL_SWITCHES);
        // With `-n`, a shell only checks the script's syntax.
        if options.has(&["-n"]) {
            return Vec::new();
        }
        let Some((script, arguments)) = words[options.end..].split_first() else {
            return Vec::new();
        };

        if options.has(&["-c"]) {
            return in_inline_script(script, arguments);
        }
        let mut commands = self.in_file(script, FileUse::Script);
        commands.extend(run_by_launcher(arguments));
        commands
    }

    fn in_file(&mut self, path: &str, file_use: FileUse) -> Vec<Vec<String>> {
        // Reading a pipe, or the standard input under another name, would take the script away from
        // its shell.
        let is_plain_file =
            Path::new(path).is_file() && !path.starts_with("/dev/") && !path.starts_with("/proc/");
        if !is_plain_file || self.read_files.contains(path) {
            return Vec::new();
        }
        self.read_files.insert(path.to_owned());

        match read_script(path, file_use) {
            Ok(Some(script)) => shell::commands(&script),
            Ok(None) => Vec::new(),
            // A file that cannot be read cannot be run as a script either, and the shell that tries
            // will say why.
            Err(error) => {
                tracing::debug!("cannot look for containers in {path:?}: {error}");
                Vec::new()
            }
        }
    }
}

fn is_shell(program: &str) -> bool {
    is_among(file_name(program), SHELLS)
}

/// A version at the end of the program's name does not count, as in `python3.12`.
fn may_be_launcher(program: &str) -> bool {
    let name = file_name(program).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    !is_among(name, NON_LAUNCHERS)
}

/// The commands of `sh -c SCRIPT ARGUMENTS…`. In `sh -c 'exec "$@"' sh docker run …`, the arguments
/// are the command.
fn in_inline_script(script: &str, arguments: &[String]) -> Vec<Vec<String>> {
    // The first argument becomes `$0`, which is not part of `$@`.
    let parameters = arguments.get(1..).unwrap_or_default();
    let mut commands = shell::commands(script);
    for command in &mut commands {
        if let Some(position) = command.iter().position(|word| word == "$@") {
            command.splice(position..=position, parameters.iter().cloned());
        }
    }
    commands
}

/// It is unknown where a launcher's own options end, so its command starts at the first word that
/// is known as a program.
fn run_by_launcher(arguments: &[String]) -> Vec<Vec<String>> {
    for (position, word) in arguments.iter().enumerate() {
        if word.ends_with(".sif") || line::is_wrapper_or_assignment(word) {
            continue;
        }
        let name = file_name(word);
        if matches!(name, "devagent" | "echo" | "printf" | "grep") || name.starts_with("python") {
            break;
        }

        let rest = &arguments[position..];
        if is_shell(word) || line::recognise(rest).is_some() {
            return vec![rest.to_vec()];
        }
        // Programs such as `sg` take a whole command line as the value of an option.
        if (word == "-c" || word == "--command")
            && let Some(script) = rest.get(1)
            && script.contains(' ')
        {
            return shell::commands(script);
        }
    }
    Vec::new()
}

/// `None` for a program that is no shell script. Most programs are none, and a launch should not
/// pay for reading them whole.
fn read_script(path: &str, file_use: FileUse) -> io::Result<Option<String>> {
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    (&file).take(HEAD_LENGTH).read_to_end(&mut bytes)?;
    if file_use == FileUse::Program && !is_shell_script(&text::decode(&bytes)) {
        return Ok(None);
    }

    file.take(LONGEST_SCRIPT).read_to_end(&mut bytes)?;
    // An installer carries its archive behind its script.
    let script = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(Some(text::decode(script)))
}

fn is_shell_script(head: &str) -> bool {
    let Some(rest) = head.strip_prefix("#!") else {
        // A text that names no interpreter is run by `sh`.
        return !head.contains('\0');
    };
    let interpreter = rest.lines().next().unwrap_or_default();
    interpreter.split_whitespace().any(is_shell)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts_container(line: &str) -> bool {
        commands(&shell::commands(line)[0])
            .iter()
            .any(|words| line::recognise(words).is_some())
    }

    #[test]
    fn a_container_is_found_behind_shells_and_launchers() {
        for line in [
            "bash -euo pipefail -c 'cd a; A=1 exec docker  run image'",
            "sudo sh -c \"bash -lc 'eval podman run image'\"",
            "sh -c 'exec \"$@\"' sh docker run image",
            "mpirun.openmpi -n 2 apptainer exec image app",
            "sg docker -c 'docker compose up'",
            "prlimit --nofile=64 apptainer exec image app",
            "./wrapper docker run image",
            "bash wrapper docker run image",
            "sh -c 'retry 3 docker run image'",
            "sh -c 'line=(docker run\n image); \"${line[@]}\"'",
            "sh -c '${DOCKER:-docker} run image'",
        ] {
            assert!(starts_container(line), "{line}");
        }
    }

    #[test]
    fn a_mention_is_no_container() {
        for line in [
            "sh -c 'echo docker run image; docker ps # docker run image'",
            "sh -c 'command -v docker && devagent run gpu -- docker run image'",
            "python3 app.py docker run image",
            "mpirun -n 2 devagent run gpu -- apptainer exec image app",
            "srun ./convert a.sif",
            "srun python3 app.py docker run image",
            "sh -c 'images=(a.sif b.sif); $DOCKER_DIR/tool run; docker run --help'",
        ] {
            assert!(!starts_container(line), "{line}");
        }
    }
}
