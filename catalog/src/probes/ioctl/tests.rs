use std::io::Write;
use std::mem::offset_of;
use std::process::Command;

use super::*;

/// The figures of `neuron_ioctl.h` (driver 2.24) and `drm/habanalabs_accel.h`, which distributions do not ship.
#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn requests_have_the_drivers_numbers() {
    assert_eq!(NEURON_DEVICE_BDF_EXT, 0x8008_4e6a);
    assert_eq!(HABANA_INFO_ACCEL, 0xc018_6440);
    assert_eq!(HABANA_INFO_LEGACY, 0xc018_4801);
    let offsets = [
        offset_of!(NeuronBdf, domain),
        offset_of!(NeuronBdf, bus),
        offset_of!(NeuronBdf, slot),
        offset_of!(NeuronBdf, function),
    ];
    assert_eq!((offsets, size_of::<NeuronBdf>()), ([4, 8, 12, 13], 16));
}

/// Has the C compiler hold our layout to the kernel's own header, in whichever of its two places it is installed.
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
        #define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
        _Static_assert(sizeof(struct hl_info_args) == {}, "size");
        _Static_assert(HL_INFO_HW_IP_INFO == {HABANA_INFO_HW_IP}, "op");
        AT(hl_info_args, return_size, {}); AT(hl_info_args, op, {});
        AT(hl_info_hw_ip_info, dram_size, {DRAM_SIZE}); AT(hl_info_hw_ip_info, module_id, {MODULE_ID});
        AT(hl_info_hw_ip_info, card_name, {REPLY_SIZE} - HL_INFO_CARD_NAME_MAX_LEN);
        AT(hl_info_hw_ip_info, card_name, {CARD_NAME});"#,
        size_of::<HabanaInfoArgs>(),
        offset_of!(HabanaInfoArgs, return_size),
        offset_of!(HabanaInfoArgs, op),
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("layout.c"), source).unwrap();
    let output = Command::new("cc").args(["-fsyntax-only", "layout.c"]).current_dir(&folder).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    if errors.contains("#error NO_HEADER") && std::env::var_os("CI").is_none() {
        // The test harness would swallow `eprintln!`.
        return writeln!(std::io::stderr(), "SKIPPED: the kernel's Habana header is not installed").unwrap();
    }
    assert!(output.status.success(), "{errors}");
}

#[test]
fn a_reply_gives_name_memory_and_module() {
    let mut reply = vec![0; REPLY_SIZE as usize];
    reply[16..24].copy_from_slice(&(32_u64 << 30).to_ne_bytes());
    reply[36..40].copy_from_slice(&5_u32.to_ne_bytes());
    reply[200..205].copy_from_slice(b"HL205");
    let facts = habana_facts(&reply);
    assert_eq!(
        (facts.card_name.as_deref(), facts.memory_bytes, facts.module_id),
        (Some("HL205"), Some(32 << 30), Some(5))
    );
}

#[test]
fn a_node_of_another_driver_gives_an_error() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("node"), "").unwrap();
    let root = Root::open(folder.path()).unwrap();
    assert_eq!(neuron_address(&root, &root.at("/node"), 0).unwrap_err().raw_os_error(), Some(libc::ENOTTY));
    assert_eq!(habana_info(&root, &root.at("/node")).unwrap_err().raw_os_error(), Some(libc::ENOTTY));
}
