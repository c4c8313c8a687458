//! Recognises a command that starts a container.

use devagent_exporters::{Format, HpcRuntime};

use crate::caller::container::options::Options;

/// Programs that run the rest of their line on this node, each with its options that take no value.
const WRAPPERS: [(&str, &str); 14] = [
    (
        "sudo",
        "-A -b -E -H -i -k -n -P -S -s --background --login --non-interactive --preserve-env \
         --set-home --stdin",
    ),
    ("doas", "-n"),
    ("env", "-i -v --ignore-environment"),
    ("nice", ""),
    ("ionice", "-t --ignore"),
    ("chrt", "-b -f -i -o -r --batch --fifo --idle --other --rr"),
    ("nohup", ""),
    ("setsid", "-c -f -w --ctty --fork --wait"),
    (
        "time",
        "-a -p -q -v --append --portability --quiet --verbose",
    ),
    (
        "timeout",
        "-f -p -v --foreground --preserve-status --verbose",
    ),
    ("taskset", "-a -c --all-tasks --cpu-list"),
    ("numactl", "-a -b -l --all --balancing --localalloc"),
    ("stdbuf", ""),
    ("exec", "-c -l"),
];

// These are the options that take no value, before a runtime's verb and after it. Each list serves
// all of the runtime's programs.
const ENGINE_SWITCHES: &str = "-D --debug --debug-full --experimental --insecure-registry --noout \
    -r --remote --syslog --tls --tlsverify --transient-store";
const RUN_SWITCHES: &str = "-d --detach --disable-content-trust --env-host --help --http-proxy \
    --init -i --interactive --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd \
    --privileged -P --publish-all -q --quiet --read-only --read-only-tmpfs --replace --rm --rmi \
    --rootfs --sig-proxy --tls-verify -t --tty --unsetenv-all --use-api-socket --debug \
    --debug-full --insecure-registry --noout --syslog --transient-store";
const COMPOSE_SWITCHES: &str = "--all-resources --compatibility --dry-run --no-ansi \
    --skip-hostname-check --tls --tlsverify --verbose";
const APPTAINER_SWITCHES: &str = "--build-config -d --debug --nocolor -q --quiet -s --silent -v \
    --verbose";
const EXEC_SWITCHES: &str = "--allow-setuid --boot -e --cleanenv --compat --compat32 -c --contain \
    -C --containall --disable-cache --docker-login -f --fakeroot -h --help \
    --ignore-fakeroot-command --ignore-subuid --ignore-userns --intel-hpu -i --ipc --keep-layers \
    --keep-privs -n --net --no-compat --no-eval --no-home --no-https --nohttps --no-init --no-nv \
    --no-oci --no-pid --no-privs --no-rocm --no-setgroups --no-tmp-sandbox --no-umask --nv \
    --nvccli --oci --oom-kill-disable --passphrase -p --pid --rocm --sharens --sif-fuse \
    --tmp-sandbox --underlay --unsquash -u --userns --uts -w --writable --writable-tmpfs";
const ENROOT_SWITCHES: &str = "-h --help --ipc --net --pid -r --root -w --rw --uts";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    /// A daemon or a monitor starts the container, which inherits nothing from the command.
    Engine,
    Hpc(HpcRuntime),
}

impl Runtime {
    /// The export that writes options for this runtime.
    pub fn format(self) -> Format {
        match self {
            Self::Engine => Format::DockerArgs,
            Self::Hpc(HpcRuntime::Enroot) => Format::Enroot,
            Self::Hpc(HpcRuntime::Apptainer) => Format::Apptainer,
        }
    }
}

/// A line such as `[WRAPPER…] docker [OPTION…] [container] run [OPTION…] IMAGE …`, which can be
/// given devices.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub words: Vec<String>,
    pub runtime: Runtime,
    /// The position of the runtime's program.
    pub program_position: usize,
    /// The options before the verb.
    pub global: Options,
    /// The position behind the verb, where options can be inserted.
    pub options_start: usize,
    /// The options behind the verb.
    pub options: Options,
}

impl Line {
    /// The runtime's program, as the line names it.
    pub fn program(&self) -> &str {
        &self.words[self.program_position]
    }

    /// The words before the runtime's program.
    pub fn wrappers(&self) -> &[String] {
        &self.words[..self.program_position]
    }
}

/// How a command starts a container.
#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Line(Line),
    /// The command starts containers that a file describes, or that outlive the command. Only an
    /// export in this format can give them devices.
    NeedsExport(Format),
    /// The command starts or enters a container whose devices were fixed when the container was
    /// made.
    Existing,
}

pub fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The name and the value, if the word is an assignment such as `NAME=VALUE`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return None;
    }
    Some((name, value))
}

/// The position of the program that the wrappers and assignments at the start of a command lead to.
/// It is the end of the command if there is no such program.
pub fn program_position(words: &[String]) -> usize {
    let mut position = 0;
    while let Some(word) = words.get(position) {
        if let Some(switches) = wrapper_switches(word) {
            position = Options::read(words, position + 1, switches).end;
        } else if assignment(word).is_some() || (position > 0 && is_wrapper_argument(word)) {
            position += 1;
        } else {
            break;
        }
    }
    position
}

/// The command from its program on.
pub fn without_wrappers(words: &[String]) -> &[String] {
    &words[program_position(words)..]
}

/// Whether the word can stand before a command's own program.
pub fn is_wrapper_or_assignment(word: &str) -> bool {
    wrapper_switches(word).is_some() || assignment(word).is_some()
}

fn wrapper_switches(word: &str) -> Option<&'static str> {
    let (_, switches) = WRAPPERS.iter().find(|(name, _)| *name == file_name(word))?;
    Some(switches)
}

/// Whether the word could be a time, a priority or a list of CPUs.
fn is_wrapper_argument(word: &str) -> bool {
    word.starts_with(|c: char| c == '-' || c.is_ascii_digit()) && !word.contains('/')
}

pub fn recognise(words: &[String]) -> Option<Start> {
    let position = program_position(words);
    let path = words.get(position)?;
    // An image that is run as a program starts Apptainer with no options. In a script, `*.sif` is a
    // pattern.
    if path.ends_with(".sif") && !path.contains('*') {
        return Some(Start::NeedsExport(Format::Apptainer));
    }

    match file_name(path) {
        "docker" | "podman" | "podman-remote" | "nerdctl" | "nvidia-docker" => {
            recognise_engine(words, position)
        }
        "docker-compose" | "podman-compose" => recognise_compose(words, position + 1),
        "apptainer" | "singularity" => recognise_apptainer(words, position),
        "enroot" => recognise_enroot(words, position),
        _ => None,
    }
}

fn recognise_engine(words: &[String], program_position: usize) -> Option<Start> {
    let global = Options::read(words, program_position + 1, ENGINE_SWITCHES);
    let mut verb_position = global.end;
    if words.get(verb_position)? == "container" {
        verb_position += 1;
    }

    let verb = words.get(verb_position)?.as_str();
    let behind_verb = verb_position + 1;
    let next = words.get(behind_verb).map_or("", String::as_str);
    match (verb, next) {
        (_, "--help") => None,
        ("run", _) => Some(Start::Line(Line {
            words: words.to_vec(),
            runtime: Runtime::Engine,
            program_position,
            global,
            options_start: behind_verb,
            options: Options::read(words, behind_verb, RUN_SWITCHES),
        })),
        ("compose", _) => recognise_compose(words, behind_verb),
        ("stack", "deploy" | "up") => Some(Start::NeedsExport(Format::Compose)),
        ("create" | "runlabel", _) | ("service", "create") => {
            Some(Start::NeedsExport(Format::DockerArgs))
        }
        ("kube", "play") | ("play", "kube") => Some(Start::NeedsExport(Format::Cdi)),
        ("start" | "restart" | "exec", _) | ("pod", "start" | "restart") => Some(Start::Existing),
        _ => None,
    }
}

/// `first` is the position of Compose's first argument.
fn recognise_compose(words: &[String], first: usize) -> Option<Start> {
    let global = Options::read(words, first, COMPOSE_SWITCHES);
    let asks_for_help = words
        .get(global.end + 1)
        .is_some_and(|word| word == "--help");
    if asks_for_help || global.has(&["--dry-run"]) {
        return None;
    }

    match words.get(global.end)?.as_str() {
        "up" | "run" | "create" | "scale" | "watch" => Some(Start::NeedsExport(Format::Compose)),
        "start" | "restart" | "exec" => Some(Start::Existing),
        _ => None,
    }
}

fn recognise_apptainer(words: &[String], program_position: usize) -> Option<Start> {
    let global = Options::read(words, program_position + 1, APPTAINER_SWITCHES);
    let verb = words.get(global.end)?.as_str();
    let behind_verb = global.end + 1;
    let next = words.get(behind_verb).map_or("", String::as_str);

    match (verb, next) {
        ("instance" | "oci", "start" | "run") => Some(Start::NeedsExport(Format::Apptainer)),
        ("exec" | "run" | "shell" | "test", _) => {
            let options = Options::read(words, behind_verb, EXEC_SWITCHES);
            let image = words.get(options.end);
            if image.is_some_and(|image| image.starts_with("instance://")) {
                return Some(Start::Existing);
            }
            Some(Start::Line(Line {
                words: words.to_vec(),
                runtime: Runtime::Hpc(HpcRuntime::Apptainer),
                program_position,
                global,
                options_start: behind_verb,
                options,
            }))
        }
        _ => None,
    }
}

fn recognise_enroot(words: &[String], program_position: usize) -> Option<Start> {
    let verb = words.get(program_position + 1)?.as_str();
    let behind_verb = program_position + 2;
    match verb {
        "start" => Some(Start::Line(Line {
            words: words.to_vec(),
            runtime: Runtime::Hpc(HpcRuntime::Enroot),
            program_position,
            global: Options::default(),
            options_start: behind_verb,
            options: Options::read(words, behind_verb, ENROOT_SWITCHES),
        })),
        "batch" => Some(Start::NeedsExport(Format::Enroot)),
        "exec" => Some(Start::Existing),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(line: &str) -> Option<Start> {
        recognise(&Vec::from_iter(line.split(' ').map(str::to_owned)))
    }

    #[test]
    fn options_go_behind_the_verb() {
        for (line, position) in [
            ("docker run image", 2),
            ("apptainer -q -c exec exec image", 5),
            ("apptainer exec image cat instance://a", 2),
            ("enroot start image", 2),
            (
                "sudo -E /usr/bin/podman --root run --log-level=info -r container run image",
                9,
            ),
            (
                "timeout -s KILL 1h env -u B A=1 sudo -u docker nice -5 docker -Hunix:///a \
                 run image",
                16,
            ),
        ] {
            let Some(Start::Line(found)) = start(line) else {
                panic!("{line}")
            };
            assert_eq!(found.options_start, position, "{line}");
        }
    }

    #[test]
    fn other_ways_to_start_a_container_are_told_apart() {
        for line in [
            "docker compose -f up.yaml run app",
            "podman-compose up",
            "sudo docker-compose --verbose up -d",
        ] {
            assert_eq!(
                start(line),
                Some(Start::NeedsExport(Format::Compose)),
                "{line}"
            );
        }
        for line in ["apptainer instance start a.sif a", "./a.sif"] {
            assert_eq!(
                start(line),
                Some(Start::NeedsExport(Format::Apptainer)),
                "{line}"
            );
        }
        for line in [
            "docker exec box run",
            "podman container start box",
            "apptainer exec -e instance://a app",
        ] {
            assert_eq!(start(line), Some(Start::Existing), "{line}");
        }
    }

    #[test]
    fn a_mention_starts_nothing() {
        for line in [
            "sudo -E echo docker run a",
            "docker compose -f up logs",
            "docker ps",
            "enroot create a",
            "*.sif",
            "docker",
        ] {
            assert_eq!(start(line), None, "{line}");
        }
    }
}
