//! Which users may open which device files, and the same as a program for the kernel.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{DeviceId, Inventory};

/// The major and the minor number of a character device.
pub type FileNumber = (u32, u32);

/// For each file that is closed, the users beside root who may still open it.
pub type Rules = BTreeMap<FileNumber, BTreeSet<u32>>;

/// A file that an unleased device needs too stays open. `number_of` gives `None` for what is no character device.
pub fn wanted(
    inventory: &Inventory,
    allowed_users: &BTreeMap<DeviceId, BTreeSet<u32>>,
    exempt: &[u32],
    number_of: impl Fn(&str) -> Option<FileNumber>,
) -> Rules {
    let leased = inventory.devices.iter().filter(|device| allowed_users.contains_key(&device.id));
    let rule = |file: &String| {
        let users = inventory.devices.iter().filter(|device| device.all_nodes().any(|other| other == file));
        let holders: Option<Vec<&BTreeSet<u32>>> = users.map(|device| allowed_users.get(&device.id)).collect();
        let uids = holders?.into_iter().flatten().chain(exempt).copied().collect();
        Some((number_of(file)?, uids))
    };
    leased.flat_map(|device| &device.nodes).filter_map(rule).collect()
}

/// One instruction, as `struct bpf_insn` in `linux/bpf.h`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: u32,
}

const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const AND: u8 = 0x57;
/// These two compare the low 32 bits.
const SKIP_IF_EQUAL: u8 = 0x16;
const SKIP_UNLESS_EQUAL: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const GET_CURRENT_UID_GID: u32 = 15;

/// Registers. A call leaves its result in the first, and keeps those from 6 up.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const SCRATCH: u8 = 2;
const MAJOR: u8 = 6;
const MINOR: u8 = 7;

/// In the first word of `struct bpf_cgroup_dev_ctx`.
const TYPE_BITS: u32 = 0xffff;
const CHARACTER_DEVICE: u32 = 2;
const READ_OR_WRITE: u32 = 6 << 16;

fn step(code: u8, register: u8, offset: i16, value: u32) -> Instruction {
    Instruction { code, registers: registers(register, 0), offset, value }
}

fn registers(target: u8, source: u8) -> u8 {
    if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source }
}

fn load(register: u8, offset: i16) -> Instruction {
    Instruction { code: LOAD_WORD, registers: registers(register, CONTEXT), offset, value: 0 }
}

fn answer(is_allowed: bool) -> [Instruction; 2] {
    [step(MOVE, RESULT, 0, is_allowed.into()), step(EXIT, 0, 0, 0)]
}

/// Allows the access, unless `skip` jumps over that.
fn allow_unless(skip: u8, register: u8, value: u32) -> Vec<Instruction> {
    [&[step(skip, register, 2, value)][..], &answer(true)].concat()
}

/// It allows all but reading and writing, so `nvidia-modprobe` can still make files, and a client can tell this program
/// from its job's own. `None` if one file has more users than a jump can pass.
pub fn program(rules: &Rules) -> Option<Vec<Instruction>> {
    let mut program = [
        vec![load(SCRATCH, 0), step(AND, SCRATCH, 0, TYPE_BITS)],
        allow_unless(SKIP_IF_EQUAL, SCRATCH, CHARACTER_DEVICE),
        vec![load(SCRATCH, 0), step(AND, SCRATCH, 0, READ_OR_WRITE)],
        allow_unless(SKIP_UNLESS_EQUAL, SCRATCH, 0),
        vec![load(MAJOR, 4), load(MINOR, 8), step(CALL, 0, 0, GET_CURRENT_UID_GID)],
        allow_unless(SKIP_UNLESS_EQUAL, RESULT, 0),
    ]
    .concat();
    for (&(major, minor), uids) in rules {
        let mut verdict: Vec<_> = uids.iter().flat_map(|&uid| allow_unless(SKIP_UNLESS_EQUAL, RESULT, uid)).collect();
        verdict.extend(answer(false));
        let rest = i16::try_from(verdict.len() + 1).ok()?;
        program.extend([step(SKIP_UNLESS_EQUAL, MAJOR, rest, major), step(SKIP_UNLESS_EQUAL, MINOR, rest - 1, minor)]);
        program.extend(verdict);
    }
    program.extend(answer(true));
    Some(program)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn only_a_leased_devices_own_files_are_closed() {
        let inventory = inventory_of("a100-mig");
        let files: Vec<&String> = inventory.devices.iter().flat_map(|device| device.all_nodes()).collect();
        let number_of = |file: &str| Some((1, files.iter().position(|other| *other == file)?.try_into().ok()?));
        for device in inventory.devices.iter().filter(|device| !device.is_nic()) {
            let rules = wanted(&inventory, &[(device.id.clone(), [1000].into())].into(), &[7], number_of);
            assert!(!rules.is_empty() && rules.values().all(|uids| uids.iter().eq(&[7, 1000])), "{}", device.name);
            let mut others =
                inventory.devices.iter().filter(|other| other.id != device.id).flat_map(|other| other.all_nodes());
            assert!(others.all(|file| !rules.contains_key(&number_of(file).unwrap())), "{}", device.name);
        }
    }
}
