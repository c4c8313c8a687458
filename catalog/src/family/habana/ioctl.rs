//! The ioctl that gives a card's name, memory and readings. It neither claims nor resets the card.
#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;

use rustix::ioctl::{Opcode, opcode};
use serde::{Deserialize, Serialize};

use crate::kernel::ioctl::call;
use crate::root::{Entry, Root};

/// This ioctl's section of `probes.json`, in which answers are keyed by PCI address.
pub(crate) const SECTION: &str = "habana";

/// `struct hl_info_args` of `habanalabs.h`.
#[repr(C)]
struct HabanaInfoArgs {
    return_pointer: u64,
    return_size: u32,
    op: u32,
    unused: [u32; 2],
}

const HABANA_INFO_LEGACY: Opcode = opcode::read_write::<HabanaInfoArgs>(b'H', 0x01);
/// The first of the driver's own DRM commands.
const HABANA_INFO_ACCEL: Opcode = opcode::read_write::<HabanaInfoArgs>(b'd', 0x40);
const HABANA_INFO_HW_IP: u32 = 0;

// Offsets in `struct hl_info_hw_ip_info`. The driver fills no more than the size that it is given.
const DRAM_SIZE: usize = 16;
const MODULE_ID: usize = 36;
const CARD_NAME: usize = 200;
const REPLY_SIZE: u32 = 216;

/// Asks a card's control node for the card's facts. The main node must never be opened: only one
/// process can have it open, and a Gaudi 2 resets when it is closed.
pub(super) fn read_facts(root: &Root, control_node: &Entry<'_>) -> io::Result<HabanaFacts> {
    let reply = query(root, control_node, HABANA_INFO_HW_IP)?;
    Ok(parse_facts(&reply))
}

/// Returns the driver's reply to one `op`.
pub(super) fn query(root: &Root, control_node: &Entry<'_>, op: u32) -> io::Result<Vec<u8>> {
    control_node.watched(|| {
        // Early accel drivers kept the old request number, so the node's name does not show which
        // one works.
        match send(root, control_node, HABANA_INFO_ACCEL, op) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTTY | libc::EINVAL)) => {
                send(root, control_node, HABANA_INFO_LEGACY, op)
            }
            result => result,
        }
    })
}

/// `request` is [`HABANA_INFO_ACCEL`] or [`HABANA_INFO_LEGACY`].
fn send(root: &Root, control_node: &Entry<'_>, request: Opcode, op: u32) -> io::Result<Vec<u8>> {
    let mut reply = vec![0_u8; REPLY_SIZE as usize];
    let mut args = HabanaInfoArgs {
        return_pointer: reply.as_mut_ptr().expose_provenance() as u64,
        return_size: REPLY_SIZE,
        op,
        unused: [0; 2],
    };
    let mut mode = OpenOptions::new();
    mode.read(true);

    // SAFETY: `HabanaInfoArgs` has the layout that both requests take, and points at `return_size`
    // bytes that outlive the call.
    unsafe { call(root, control_node, &mode, request, &mut args) }?;
    Ok(reply)
}

fn parse_facts(reply: &[u8]) -> HabanaFacts {
    let memory_bytes = bytes_at(reply, DRAM_SIZE).map(u64::from_ne_bytes);
    HabanaFacts {
        card_name: parse_card_name(reply),
        memory_bytes: memory_bytes.filter(|&size| size > 0),
        module_id: bytes_at(reply, MODULE_ID).map(u32::from_ne_bytes),
    }
}

/// The name is padded with NUL bytes.
fn parse_card_name(reply: &[u8]) -> Option<String> {
    let field: [u8; 16] = bytes_at(reply, CARD_NAME)?;
    let name = String::from_utf8_lossy(field.split(|&byte| byte == 0).next()?);
    match name.trim() {
        "" => None,
        name => Some(name.to_owned()),
    }
}

fn bytes_at<const N: usize>(reply: &[u8], offset: usize) -> Option<[u8; N]> {
    reply.get(offset..)?.first_chunk().copied()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HabanaFacts {
    pub card_name: Option<String>,
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_id: Option<u32>,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    /// The figures of `drm/habanalabs_accel.h`, which distributions do not ship.
    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn requests_have_the_drivers_numbers() {
        assert_eq!(HABANA_INFO_ACCEL, 0xc018_6440);
        assert_eq!(HABANA_INFO_LEGACY, 0xc018_4801);
    }

    /// Has the C compiler check our layout against the kernel's own header, in whichever of its two
    /// places it is installed.
    #[test]
    fn the_habana_layout_is_the_kernel_headers() {
        let source = format!(
            r#"#include <stddef.h>
        #if __has_include(<misc/habanalabs.h>)
        #include <misc/habanalabs.h>
        _Static_assert(HL_IOCTL_INFO == {HABANA_INFO_LEGACY}u, "request");
        #elif __has_include(<drm/habanalabs_accel.h>)
        #include <drm/habanalabs_accel.h>
        #else
        #error NO_HEADER
        #endif
        #define AT(type, field, offset) \
            _Static_assert(offsetof(struct type, field) == offset, #field)
        _Static_assert(sizeof(struct hl_info_args) == {}, "size");
        _Static_assert(HL_INFO_HW_IP_INFO == {HABANA_INFO_HW_IP}, "op");
        AT(hl_info_args, return_size, {});
        AT(hl_info_args, op, {});
        AT(hl_info_hw_ip_info, dram_size, {DRAM_SIZE});
        AT(hl_info_hw_ip_info, module_id, {MODULE_ID});
        AT(hl_info_hw_ip_info, card_name, {REPLY_SIZE} - HL_INFO_CARD_NAME_MAX_LEN);
        AT(hl_info_hw_ip_info, card_name, {CARD_NAME});"#,
            size_of::<HabanaInfoArgs>(),
            offset_of!(HabanaInfoArgs, return_size),
            offset_of!(HabanaInfoArgs, op),
        );
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("layout.c"), source).unwrap();

        let output = Command::new("cc")
            .args(["-fsyntax-only", "layout.c"])
            .current_dir(&folder)
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        if errors.contains("#error NO_HEADER") && std::env::var_os("CI").is_none() {
            // The test harness would swallow `eprintln!`.
            let reason = "the kernel's Habana header is not installed";
            writeln!(std::io::stderr(), "SKIPPED: {reason}").unwrap();
            return;
        }
        assert!(output.status.success(), "{errors}");
    }

    #[test]
    fn a_reply_gives_name_memory_and_module() {
        let mut reply = vec![0; REPLY_SIZE as usize];
        reply[16..24].copy_from_slice(&(32_u64 << 30).to_ne_bytes());
        reply[36..40].copy_from_slice(&5_u32.to_ne_bytes());
        reply[200..205].copy_from_slice(b"HL205");

        let facts = parse_facts(&reply);
        assert_eq!(facts.card_name.as_deref(), Some("HL205"));
        assert_eq!(facts.memory_bytes, Some(32 << 30));
        assert_eq!(facts.module_id, Some(5));
    }

    #[test]
    fn a_node_of_another_driver_gives_an_error() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("node"), "").unwrap();
        let root = Root::open(folder.path()).unwrap();

        let error = read_facts(&root, &root.at("/node")).unwrap_err();
        // qemu-user gives ENOSYS for a request that it does not know.
        assert!(matches!(
            error.raw_os_error(),
            Some(libc::ENOTTY | libc::ENOSYS)
        ));
    }
}
