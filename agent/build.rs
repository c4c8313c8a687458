//! Steps that make each command start sooner, since every rank of a launch starts one.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TABLE: &str = "src/caller/launcher/table.toml";
const FUNCTION_ORDER: &str = "function-order.txt";

/// What a trace can miss: the start-up code in C, the waits for a lock, and the tree that holds a long environment.
const ALWAYS_FIRST: &str = "*crt*.o(.text .text.*) *libcompiler_builtins*:*(.text .text.*) \
    *(.text.main .text._R*3std3sys4sync* .text._R*5btree*6os_str8OsString*)";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var("CARGO_CFG_TARGET_ENV")? == "gnu" {
        // At a fixed address, the loader need not copy and patch the binary's 18,000 pointers. See docs/security.md.
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // With the unwinder linked in, libgcc_s is not loaded.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
    if env::var("PROFILE")? == "release" && can_order_functions()? {
        order_functions(&out.join("function-order.ld"))?;
    }
    // Every launch reads the table of launchers, and TOML takes several times as long to parse as JSON.
    println!("cargo::rerun-if-changed={TABLE}");
    let table: serde_json::Value = toml::from_str(&fs::read_to_string(TABLE)?)?;
    Ok(fs::write(out.join("launchers.json"), table["launchers"].to_string())?)
}

/// The list needs the names of `.cargo/config.toml`, and the lld that comes with Rust. GNU ld takes minutes over it.
fn can_order_functions() -> Result<bool, Box<dyn Error>> {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS")?;
    let libraries = Command::new(env::var("RUSTC")?).args(["--print", "target-libdir"]).output()?.stdout;
    let has_lld = Path::new(str::from_utf8(&libraries)?.trim()).with_file_name("bin/gcc-ld").exists();
    let is_lld_default = env::var("TARGET")? == "x86_64-unknown-linux-gnu";
    Ok(flags.contains("symbol-mangling-version=v0") && has_lld && is_lld_default && !flags.contains("-fuse-ld"))
}

/// The kernel maps code 64 kB at a time, so the functions that a command calls are best kept side by side.
fn order_functions(script: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FUNCTION_ORDER}");
    let list = fs::read_to_string(FUNCTION_ORDER)?;
    let inputs = |kind: &str| -> String {
        let sections = |group: &str| -> String {
            let names = group.lines().filter(|line| !line.starts_with('#'));
            names.map(|name| format!(".{kind}.{name} .{kind}.unlikely.{name}\n")).collect()
        };
        let groups = list.split("\n\n").map(sections).filter(|sections| !sections.is_empty());
        groups.map(|sections| format!("*({sections})\n")).collect()
    };
    let (code, jump_tables) = (inputs("text"), inputs("rodata"));
    let commands = [
        format!("SECTIONS {{ .text.often : {{ {ALWAYS_FIRST}\n{code} }} }} INSERT BEFORE .text;"),
        format!("SECTIONS {{ .rodata.often : {{ {jump_tables} }} }} INSERT BEFORE .rodata;"),
        "SECTIONS { .rodata.seldom : { *(.rodata._R* .rodata.unlikely._R*) } } INSERT AFTER .rodata;".to_owned(),
    ];
    fs::write(script, commands.join("\n"))?;
    println!("cargo::rustc-link-arg-bins=-Wl,-T,{}", script.display());
    // Those 64 kB then start at the same places in the file as in memory.
    println!("cargo::rustc-link-arg-bins=-Wl,-z,max-page-size=65536");
    Ok(())
}
