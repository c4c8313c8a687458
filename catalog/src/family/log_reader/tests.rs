use itertools::Itertools;
use proptest::prelude::*;

use super::*;
use crate::demo;
use crate::kernel::log::record::LogSplitter;
use crate::model::announcement::Subject;
use crate::root::tree::Tree;

const CARD: &str = "0000:3b:00.0";
const PORT: &str = "0000:3a:01.0";

/// Reads lines in which `@` stands for the card's address, and `^` for that of its port.
fn read_with(reader: &mut LogReader, lines: &[&str]) -> Vec<Announcement> {
    let mut splitter = LogSplitter::default();
    let mut announcements = Vec::new();
    for line in lines {
        let line = line.replace('@', CARD).replace('^', PORT);
        let mut records = splitter.push(format!("3,1,0,-;{line}\n").as_bytes());
        records.extend(splitter.flush());
        for record in records {
            announcements.extend(reader.read(&record));
        }
    }
    announcements
}

fn plain_reader() -> LogReader {
    LogReader::new(Tree::default().into())
}

fn read(lines: &[&str]) -> Vec<Announcement> {
    read_with(&mut plain_reader(), lines)
}

fn describe(announcements: &[Announcement]) -> String {
    let mut descriptions = Vec::new();
    for announcement in announcements {
        let subject = match announcement.subject {
            Subject::Card(pci) => pci.to_string(),
            Subject::Path(pci) => format!("{pci}/"),
            Subject::Partition(pci, _, number) => format!("{pci}:{number}"),
            Subject::Numbered(_, _, number) => number.to_string(),
            Subject::Family(_) => "family".to_owned(),
            Subject::SwitchedGpus => "switched".to_owned(),
        };
        let Announcement { code, verdict, .. } = announcement;
        descriptions.push(format!("{subject} {code} {verdict:?}"));
    }
    let text = descriptions.iter().dedup().join("; ");
    text.replace(CARD, "@").replace(PORT, "^")
}

/// Checks a table in which each line is followed by ` => ` and what it announces.
#[track_caller]
fn check(table: &str) {
    for row in table.trim().lines() {
        let (line, expected) = row.trim().split_once(" =>").unwrap();
        assert_eq!(describe(&read(&[line])), expected.trim(), "{line}");
    }
}

#[test]
fn an_xid_is_read_in_each_of_its_forms() {
    check(
        r"
        NVRM: Xid (PCI:0000:3b:00): 79, pid=41, name=train, lost => @ xid-79 Fault(Reboot)
        NVRM: Xid (0000:3b:00): 48, DBE => @ xid-48 Fault(Reset)
        NVRM: Xid (PCI:@): 54, no power => @ xid-54 Fault(Inspect)
        NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 95, pid=4, LTC => @:5 xid-95 Fault(Reset)
        NVRM: Xid (PCI:0000:3b:00): 31, pid=41, name=train, MMU Fault => @ xid-31 Notice
        NVRM: Xid (PCI:0000:3b:00): 109, pid=41, name=train, Ch 8 => @ xid-109 Suspect(Reset)
        NVRM: Xid (PCI:0000:3b:00): 7 =>
        NVRM: Xid (PCI:0000:3b:00): 99999999999, x =>
        NVRM: GPU @: GPU has fallen off the bus. => @ xid-79 Fault(Reboot)
        NVRM: GPU at @ has fallen off the bus. => @ xid-79 Fault(Reboot)
        NVRM: The NVIDIA GPU @\x0aNVRM: (PCI ID: 10de:2330) installed => @ xid-79 Fault(Reboot)
        NVRM: The NVIDIA GPU @ => @ xid-79 Fault(Reboot)
        NVRM: The NVIDIA GPU @ (PCI ID: 10de:0fc1)\x0aNVRM: installed =>
        NVRM: GPU @: RmInitAdapter failed! (0x62:0x40:2015) => @ init-failed Fault(Reboot)
        NVRM: GPU @: RmInitAdapter failed! (0x22:0x51:742) => @ init-failed Notice
        NVRM: GPU at PCI:0000:3b:00: GPU-00000000-1111-2222-3333-444444444444 =>
        ",
    );
}

#[test]
fn the_drivers_own_words_give_the_severity_and_the_action() {
    let xid = |rest: &str| describe(&read(&[&format!("NVRM: Xid (PCI:0000:3b:00): {rest}")]));
    assert_eq!(
        xid("146, TLW_TX  Fatal   XC0 i0 Link 07 (0x1 0x2)"),
        "@ xid-146 Fault(Reset)"
    );
    assert_eq!(
        xid("145, pid=4, name=a, RLW_REMAP Nonfatal XC1 i0 Link 07 (0x1 0x2)"),
        "@ xid-145 Notice"
    );
    assert_eq!(xid("145, in new words"), "@ xid-145 Fault(Wait)");

    for (action, verdict) in [
        ("0x0 (None)", "Recovered"),
        ("0x1 (GPU Reset Required)", "Fault(Reset)"),
        ("0x2 (Node Reboot Required)", "Fault(Reboot)"),
        ("0x3 (Drain P2P)", "Warning(PeerLinks)"),
        ("0x4 (Drain and Reset)", "Fault(Reset)"),
        ("0x9 (Unknown)", "Notice"),
    ] {
        let rest =
            format!("154, GPU recovery action changed from 0x4 (Drain and Reset) to {action}");
        assert_eq!(xid(&rest), format!("@ xid-154 {verdict}"));
    }
}

#[test]
fn a_switchs_error_is_about_the_gpus_behind_it() {
    check(
        "
        nvidia-nvswitch2: SXid (PCI:^): 19054, Fatal, Link 09 x => switched sxid-19054 Fault(Reset)
        nvidia-nvswitch2: SXid (PCI:^): 23004, Fatal, x => switched sxid-23004 Fault(Reboot)
        nvidia-nvswitch2: SXid (PCI:^): 22013, Non-fatal, Link 09 x => switched sxid-22013 Notice
        nvidia-nvswitch2: SXid (PCI:^): 19054, Severity 1 Engine instance 09 =>
        ",
    );
}

#[test]
fn amdgpu_announces_resets_and_hardware_errors() {
    check(
        "
        amdgpu @: amdgpu: GPU reset begin! => @ resetting Recovering
        amdgpu @: GPU reset(3) succeeded! => @ resetting Recovered; @ reset-failed Recovered
        amdgpu @: amdgpu: GPU reset succeeded, trying to resume =>
        amdgpu @: amdgpu: GPU reset(3) failed => @ reset-failed Fault(Reboot)
        amdgpu @: amdgpu: device lost from bus! => @ off-bus Fault(Reboot)
        amdgpu @: amdgpu: RAS records:140 exceed threshold:128 => @ bad-pages Fault(Replace)
        amdgpu @: amdgpu: {2}poison is consumed by client 9 => @ ecc Fault(Reset)
        amdgpu @: {2}socket: 1, die: 0, 2 new uncorrectable hardware errors detected in umc block => @ ecc Fault(Reset)
        amdgpu @: 2 new correctable hardware errors detected in umc block =>
        amdgpu @: amdgpu: ring sdma0 timeout, signaled seq=1 => @ application-error Notice
        amdgpu @: amdgpu: [gfxhub] page fault (src_id:0) => @ application-error Notice
        amdgpu @: amdgpu: [gfxhub0] no-retry page fault (src_id:0) => @ application-error Notice
        ",
    );
}

#[test]
fn a_total_that_is_printed_again_is_no_new_error() {
    let total = |count| format!("amdgpu @: {count} uncorrectable hardware errors detected in umc");
    let mut reader = plain_reader();
    for (count, announcements) in [(0, 0), (1, 1), (1, 0), (2, 1), (2, 0)] {
        assert_eq!(
            read_with(&mut reader, &[&total(count)]).len(),
            announcements
        );
    }
}

#[test]
fn a_line_with_no_address_needs_the_records_device_or_a_reading() {
    let line = "amdgpu: Fatal error during GPU init";
    assert_eq!(
        describe(&read(&[line])),
        "family init-failed IfConfirmed(Wait)"
    );
    assert_eq!(
        describe(&read(&[&format!("{line}\n DEVICE=+pci:@")])),
        "@ init-failed Fault(Reboot)"
    );
    assert_eq!(read(&["amdgpu: GPU reset(1) succeeded!"]), []);
}

#[test]
fn gaudi_neuron_and_the_nics_have_lines_of_their_own() {
    check(
        "
        habanalabs @: Going to reset device => @ resetting Recovering
        habanalabs hl3: Device heartbeat failed! PCI link is broken => 3 resetting Recovering
        habanalabs hl3: Successfully finished resetting the @ device => 3 resetting Recovered; 3 reset-failed Recovered
        habanalabs @: @ Failed to reset! Device is NOT usable => @ reset-failed Fault(Reboot)
        NEURON_HW_ERR=DMA_ERROR nd-id=5 action=REBOOT_INSTANCE => 5 driver-status IfConfirmed(Reboot)
        NEURON_HW_ERR=HBM_UNCORRECTABLE_ERROR nd-id=5 action=TERMINATE_INSTANCE => 5 ecc IfConfirmed(Replace)
        NEURON_HW_ERR=HBM_UNCORRECTABLE_ERROR => family ecc IfConfirmed(Wait)
        mlx5_core @: poll_health:80:(pid 0): Fatal error 3 detected => @ resetting Recovering
        mlx5_core @: poll_health:90: device's health compromised => @ firmware Fault(Reset)
        mlx5_core @: f:1:(pid 7): cmd[2]: QUERY_CQ(0x402) Async, timeout. Will cause a leak of a command resource => @ firmware Fault(Reset)
        mlx5_core @: f:1:(pid 7): health recovery failed => @ reset-failed Fault(Reboot)
        mlx5_core @: Port module event[error]: module 0, Cable error, Bad => @ cable Warning(LinkRate)
        mlx5_core @: Port module event: module 0, Cable plugged =>
        mlx5_core @ ib0: TX timeout detected => @ driver-status Notice
        mlx5_core @: f:1:(pid 7): ACCESS_REG(0x805) op_mod(0x1) failed =>
        efa @ rdmap59s0: The device didn't send any completion for admin cmd X => @ firmware Fault(Replace)
        efa @ rdmap59s0: Failed to process command REG_MR =>
        ",
    );
}

#[test]
fn pcie_errors_are_about_all_that_is_below() {
    check(
        "
        nvidia @: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=x => @/ pcie-fatal Fault(Reboot)
        @: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=x => @/ pcie-error Warning(Errors)
        pcieport ^: PCIe Bus Error: severity=Correctable, type=x => ^/ pcie-error Notice
        pcieport ^: AER: Multiple Uncorrected (Fatal) error received: @ => @/ pcie-fatal Fault(Reboot)
        pcieport ^: AER: Correctable error message received from @ =>
        pcieport ^: DPC: containment event, status:0x1f01 source:0x0000 => ^/ pcie-fatal Fault(Reboot)
        pcieport ^: DPC: error containment capabilities: Int Msg #0 =>
        pcieport ^: AER: device recovery failed => ^/ pcie-error Warning(Errors)
        pcieport ^: pciehp: Slot(4-1): Link Down => ^/ pcie-link-down Fault(Inspect)
        pciehp ^:pcie004: Slot(4): Link Up => ^/ pcie-link-down Recovered
        pcieport ^: pciehp: Slot(4): Link Down/Up ignored (recovered by DPC) =>
        ",
    );
}

#[test]
fn a_recovery_is_judged_by_the_error_that_began_it() {
    let non_fatal = "nvidia @: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=x";
    let fatal = "nvidia @: PCIe Bus Error: severity=Uncorrected (Fatal), type=x";
    let contained = "pcieport ^: DPC: containment event, status:0x1f03";
    let failed = "pcieport ^: AER: device recovery failed";
    let successful = "pcieport ^: AER: device recovery successful";
    let last = |lines: &[&str]| describe(&Vec::from_iter(read(lines).pop()));

    assert_eq!(last(&[non_fatal, failed]), "@/ pcie-error Warning(Errors)");
    assert_eq!(last(&[fatal, failed]), "@/ pcie-fatal Fault(Reboot)");
    assert_eq!(last(&[fatal, successful]), "^/ pcie-fatal Recovered");
    assert_eq!(
        last(&[contained, non_fatal, successful]),
        "^/ pcie-fatal Recovered"
    );
    assert_eq!(
        last(&[fatal, failed, non_fatal, successful]),
        "@/ pcie-error Warning(Errors)"
    );
}

#[test]
fn correctable_errors_warn_once_they_repeat() {
    let line = "nvidia @: PCIe Bus Error: severity=Corrected, type=x";
    assert_eq!(
        describe(&read(&[line; 10])),
        "@/ pcie-error Notice; @/ pcie-error Warning(Errors)"
    );
}

#[test]
fn where_users_can_print_only_a_drivers_own_records_count() {
    let mut reader = LogReader::new(demo::tree("trn3").unwrap().into());

    let line = "efa @ rdmap0s1: Admin queue is closed";
    let with_escape = format!("{line}\\x0a DEVICE=+pci:@");
    let xid = "NVRM: Xid (PCI:@): 79, lost";
    // A recording that names no device at all gives no means to tell.
    assert_eq!(read_with(&mut reader, &[line]).len(), 1);

    let first = "efa @: enabling device\n DEVICE=+pci:@";
    assert_eq!(
        read_with(&mut reader, &[first, line, &with_escape, xid]),
        []
    );

    let from_driver = format!("{line}\n DEVICE=+pci:@");
    let neuron = "NEURON_HW_ERR=DMA_ERROR nd-id=1";
    assert_eq!(
        describe(&read_with(&mut reader, &[&from_driver, neuron])),
        "@ firmware Fault(Reboot); 1 driver-status IfConfirmed(Reboot)"
    );
}

/// Lines in which `%` stands for text that a user has chosen.
const LINES_WITH_NAMES: [&str; 6] = [
    "NVRM: Xid (PCI:0000:3b:00): 13, pid=4, name=%, Graphics Exception",
    "NVRM: Xid (PCI:0000:3b:00): 145, pid=4, name=%, RLW Nonfatal XC1 i0 Link 07 (0x1)",
    "NVRM: Xid (PCI:0000:3b:00): 149, pid=4, name=%, NETIR Fatal XC0 i0 Link 07 (0x1)",
    "amdgpu @: amdgpu: [gfxhub] page fault (src_id:0, for process % pid 4)",
    "amdgpu @: amdgpu:  in process % pid 4",
    "a.out[4]: segfault at 0 in %[400000+1000]",
];
const NAMES: [&str; 9] = [
    ") 79, Fatal",
    "): 79, x",
    "x, A Fatal XC0",
    "x, A Nonfatal",
    r"\x0aNVRM: Xid (PCI:0000:3b:00): 79, x",
    r"\x0aamdgpu @: GPU reset begin!",
    ": GPU reset(1) failed",
    "NEURON_HW_ERR=DMA_ERROR nd-id=1",
    "@: PCIe Bus Error: severity=Uncorrected (Fatal)",
];

#[test]
fn a_name_changes_nothing() {
    for line in LINES_WITH_NAMES {
        let plain = read(&[&line.replace('%', "python")]);
        for name in NAMES {
            assert_eq!(read(&[&line.replace('%', name)]), plain, "{name} in {line}");
        }
    }
}

#[test]
fn a_line_that_begins_with_a_processs_name_announces_nothing() {
    let names = [
        "NVRM: Xid (3b:0",
        "NVRM: GPU 3b:0.0",
        "nvidia-nvswitch",
        "@: ",
        "amdgpu: ring ",
        "mlx5_core: ",
        "habanalabs hl0:",
    ];
    for name in names {
        let line = format!("{name}[4]: segfault at 0 in ): 79, Fatal timeout[400000+1000]");
        assert_eq!(read(&[&line]), [], "{line}");
    }
}

proptest! {
    #[test]
    fn no_text_makes_the_reader_panic(
        start in prop::sample::select(vec![
            "NVRM: Xid (", "NVRM: GPU ", "amdgpu @: ", "mlx5_core @: ", "habanalabs ", "pci @: Slot(",
        ]),
        rest in "[ -~é]{0,60}",
    ) {
        read(&[&format!("{start}{rest}")]);
    }
}
