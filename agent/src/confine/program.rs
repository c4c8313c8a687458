//! Compiles the rules into a BPF program, which the kernel runs at each access to a device file.

use crate::confine::rules::Rules;

/// One instruction, as `struct bpf_insn` in `linux/bpf.h`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    value: u32,
}

// The opcodes. The two that skip compare only the low 32 bits of a register.
const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const AND: u8 = 0x57;
const SKIP_IF_EQUAL: u8 = 0x16;
const SKIP_UNLESS_EQUAL: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// The kernel's helper function whose result has the uid in its low 32 bits.
const GET_CURRENT_UID_GID: u32 = 15;

// The registers. A call leaves its result in register 0, and preserves those from 6 up.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const SCRATCH: u8 = 2;
const MAJOR: u8 = 6;
const MINOR: u8 = 7;

// The offsets of the fields of `struct bpf_cgroup_dev_ctx`, which is the program's context.
const ACCESS_TYPE_OFFSET: i16 = 0;
const MAJOR_OFFSET: i16 = 4;
const MINOR_OFFSET: i16 = 8;

// The bits of the context's `access_type`.
const TYPE_BITS: u32 = 0xffff;
const CHARACTER_DEVICE: u32 = 2;
const READ_OR_WRITE: u32 = 6 << 16;

// The program's results.
const DENY: u32 = 0;
const ALLOW: u32 = 1;

/// The program restricts only reading and writing. `nvidia-modprobe` can therefore still make
/// files, and a client can tell this program from its job's own.
///
/// `None` if one file has more users than a jump can skip.
pub fn compile(rules: &Rules) -> Option<Vec<Instruction>> {
    let mut program = Vec::new();

    // Allow whatever is not a character device.
    program.extend(load_access_bits(TYPE_BITS));
    program.extend(allow_unless_equal(SCRATCH, CHARACTER_DEVICE));

    // Allow an access that neither reads nor writes.
    program.extend(load_access_bits(READ_OR_WRITE));
    program.extend(allow_if_equal(SCRATCH, 0));

    // The call overwrites the register of the context, so the device's number is loaded first.
    program.push(load(MAJOR, MAJOR_OFFSET));
    program.push(load(MINOR, MINOR_OFFSET));
    program.push(instruction(CALL, 0, 0, GET_CURRENT_UID_GID));

    // Allow root.
    program.extend(allow_if_equal(RESULT, 0));

    // Each rule is skipped unless it is for this device. It allows its users, and denies the rest.
    for (number, uids) in rules {
        let mut verdict = Vec::new();
        for &uid in uids {
            verdict.extend(allow_if_equal(RESULT, uid));
        }
        verdict.extend(exit_with(DENY));

        let to_next_rule = i16::try_from(verdict.len() + 1).ok()?;
        program.push(instruction(
            SKIP_UNLESS_EQUAL,
            MAJOR,
            to_next_rule,
            number.major,
        ));
        program.push(instruction(
            SKIP_UNLESS_EQUAL,
            MINOR,
            to_next_rule - 1,
            number.minor,
        ));
        program.extend(verdict);
    }

    // Allow a device that has no rule.
    program.extend(exit_with(ALLOW));
    Some(program)
}

/// Puts these bits of the context's `access_type` into [`SCRATCH`].
fn load_access_bits(mask: u32) -> [Instruction; 2] {
    [
        load(SCRATCH, ACCESS_TYPE_OFFSET),
        instruction(AND, SCRATCH, 0, mask),
    ]
}

fn allow_if_equal(register: u8, value: u32) -> [Instruction; 3] {
    let [set_result, exit] = exit_with(ALLOW);
    [
        instruction(SKIP_UNLESS_EQUAL, register, 2, value),
        set_result,
        exit,
    ]
}

fn allow_unless_equal(register: u8, value: u32) -> [Instruction; 3] {
    let [set_result, exit] = exit_with(ALLOW);
    [
        instruction(SKIP_IF_EQUAL, register, 2, value),
        set_result,
        exit,
    ]
}

fn exit_with(result: u32) -> [Instruction; 2] {
    [
        instruction(MOVE, RESULT, 0, result),
        instruction(EXIT, 0, 0, 0),
    ]
}

/// Loads one field of the context into a register.
fn load(register: u8, offset: i16) -> Instruction {
    Instruction {
        opcode: LOAD_WORD,
        registers: pack_registers(register, CONTEXT),
        offset,
        value: 0,
    }
}

/// An instruction that has no source register.
fn instruction(opcode: u8, register: u8, offset: i16, value: u32) -> Instruction {
    Instruction {
        opcode,
        registers: pack_registers(register, 0),
        offset,
        value,
    }
}

/// The two registers are bit fields, whose order depends on the byte order.
fn pack_registers(target: u8, source: u8) -> u8 {
    if cfg!(target_endian = "little") {
        source << 4 | target
    } else {
        target << 4 | source
    }
}
