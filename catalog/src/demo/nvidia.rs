//! Machines with NVIDIA's GPUs, the files of its driver, and NVML's answers.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, scramble};
use crate::demo::verbs::{CX7_INFINIBAND, MLX_NDR, Rails};
use crate::family::nvidia::report::{MigInstance, NvmlGpu, NvmlReport, SECTION};
use crate::model::device::{Link, LinkKind, Peer};

const H100: PciIds = PciIds::new(0x10de, 0x2330, PciClass::Controller3d);
const A100: PciIds = PciIds::new(0x10de, 0x20f1, PciClass::Controller3d);
const NVSWITCH: PciIds = PciIds::new(0x10de, 0x22a3, PciClass::OtherBridge);

pub(super) struct GpuModel {
    pub name: &'static str,
    pub memory_mib: u64,
    /// The major and the minor version.
    pub compute_capability: (u32, u32),
    /// Every pair of the GPUs is joined through NVSwitches.
    pub has_nvswitch: bool,
}

/// One MIG instance of a GPU.
struct MigSlice {
    gpu_instance: u32,
    profile: &'static str,
    memory_mib: u64,
}

pub(super) fn h100() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "HGX H100 server",
        sockets: 2,
        cores_per_socket: 56,
        threads_per_core: 2,
        memory_gib: 2048,
    });
    let gpus = board.rails(&Rails {
        count: 8,
        gpu: H100,
        nic: CX7_INFINIBAND,
        nic_model: MLX_NDR,
        netdev_prefix: "ib",
    });
    board.bmc();

    let model = GpuModel {
        name: "NVIDIA H100 80GB HBM3",
        memory_mib: 81559,
        compute_capability: (9, 0),
        has_nvswitch: true,
    };
    board.nvidia(&gpus, &model);
    for nvswitch in board.switch(0x04, 0, &[NVSWITCH; 4]) {
        board.bind(&nvswitch, "nvidia-nvswitch");
    }
    board
}

pub(super) fn a100_mig() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "A100 server",
        sockets: 2,
        cores_per_socket: 16,
        threads_per_core: 2,
        memory_gib: 512,
    });
    let mut gpus = board.switch(0x17, 0, &[A100; 2]);
    gpus.extend(board.switch(0xb0, 1, &[A100; 2]));

    let model = GpuModel {
        name: "NVIDIA A100-PCIE-40GB",
        memory_mib: 40960,
        compute_capability: (8, 0),
        has_nvswitch: false,
    };
    board.nvidia(&gpus, &model);

    let slices = [
        MigSlice {
            gpu_instance: 2,
            profile: "3g.20gb",
            memory_mib: 19968,
        },
        MigSlice {
            gpu_instance: 3,
            profile: "2g.10gb",
            memory_mib: 9856,
        },
        MigSlice {
            gpu_instance: 9,
            profile: "1g.5gb",
            memory_mib: 4864,
        },
        MigSlice {
            gpu_instance: 10,
            profile: "1g.5gb",
            memory_mib: 4864,
        },
    ];
    divide_gpu(&mut board, 3, &gpus[3], &slices);
    board
}

impl Board {
    /// Binds these GPUs to NVIDIA's driver, and records NVML's answers for them.
    pub fn nvidia(&mut self, slots: &[Slot], model: &GpuModel) {
        self.module("nvidia", "570.86.15");
        self.file(
            "/proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX Open Kernel Module  570.86.15",
        );
        for name in ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] {
            self.device_file(name);
        }

        let mut report = NvmlReport::default();
        for (position, slot) in (0..).zip(slots) {
            // Neighbours swap their minors. Only a lone GPU in its own PCI domain keeps minor 0.
            let is_lone_in_domain = slots.len() == 1 && slot.address.domain != 0;
            let minor = if is_lone_in_domain { 0 } else { position ^ 1 };

            let mut gpu = add_gpu(self, slot, minor, model);
            if model.has_nvswitch {
                gpu.links = nvswitch_links(slot, slots);
            }
            report.gpus.push(gpu);
        }
        self.answers.set_section(SECTION, report);
    }
}

/// Changes the answers that [`Board::nvidia`] has recorded.
pub(super) fn edit_nvml_report(board: &mut Board, edit: impl FnOnce(&mut NvmlReport)) {
    let mut report: NvmlReport = board
        .answers
        .section(SECTION)
        .expect("the board has written it")
        .unwrap_or_default();
    edit(&mut report);
    board.answers.set_section(SECTION, report);
}

/// Writes one GPU's files, and returns NVML's answer for it.
fn add_gpu(board: &mut Board, slot: &Slot, minor: u32, model: &GpuModel) -> NvmlGpu {
    let name = model.name;
    let uuid = uuid("GPU", scramble(slot));
    board.bind(slot, "nvidia");
    board.device_file(&format!("nvidia{minor}"));
    board.file(
        &format!("/proc/driver/nvidia/gpus/{}/information", slot.address),
        format!(
            "Model: \t\t {name}\n\
             GPU UUID: \t {uuid}\n\
             Video BIOS: \t 96.00.99.00.01\n\
             Device Minor: \t {minor}\n\
             GPU Excluded:\t No"
        ),
    );

    let (_, minor_capability) = model.compute_capability;
    NvmlGpu {
        pci: Some(slot.address),
        uuid: Some(uuid),
        name: Some(name.to_owned()),
        minor: Some(minor),
        memory_bytes: Some(model.memory_mib << 20),
        compute_capability: Some(model.compute_capability),
        cuda_version: Some("12.8".to_owned()),
        is_mig_capable: minor_capability == 0,
        ..NvmlGpu::default()
    }
}

/// The links from the GPU in `slot` to every other.
fn nvswitch_links(slot: &Slot, slots: &[Slot]) -> Vec<Link> {
    slots
        .iter()
        .filter(|peer| peer.address != slot.address)
        .map(|peer| Link {
            kind: LinkKind::NvSwitch,
            to: Peer::Pci(peer.address),
            count: 18,
        })
        .collect()
}

/// Divides the GPU at this position of NVML's answers into MIG instances.
fn divide_gpu(board: &mut Board, position: usize, slot: &Slot, slices: &[MigSlice]) {
    let minor = position ^ 1;
    let mut minors_table = vec!["config 1".to_owned(), "monitor 2".to_owned()];
    let mut instances = Vec::new();

    for slice in slices {
        // The GPU instance and its compute instance each have a capability, with a device file.
        let gi = slice.gpu_instance;
        let gi_cap = 3 + 135 * minor + 9 * gi as usize;
        let ci_cap = gi_cap + 1;
        minors_table.push(format!("gpu{minor}/gi{gi}/access {gi_cap}"));
        minors_table.push(format!("gpu{minor}/gi{gi}/ci0/access {ci_cap}"));
        board.device_file(&format!("nvidia-caps/nvidia-cap{gi_cap}"));
        board.device_file(&format!("nvidia-caps/nvidia-cap{ci_cap}"));
        let access = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}/ci0/access");
        board.file(&access, format!("DeviceFileMinor: {ci_cap}"));

        instances.push(MigInstance {
            gpu_instance: gi,
            compute_instance: 0,
            uuid: Some(uuid("MIG", scramble(slot).rotate_left(gi + 1))),
            memory_bytes: Some(slice.memory_mib << 20),
            profile: Some(slice.profile.to_owned()),
            multiprocessors: None,
        });
    }

    board.file(
        "/proc/driver/nvidia-caps/mig-minors",
        minors_table.join("\n"),
    );
    edit_nvml_report(board, |report| report.gpus[position].mig = Some(instances));
}

fn uuid(prefix: &str, seed: u64) -> String {
    let second_half = seed.rotate_left(23).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let digits = format!("{seed:016x}{second_half:016x}");
    format!(
        "{prefix}-{}-{}-{}-{}-{}",
        &digits[..8],
        &digits[8..12],
        &digits[12..16],
        &digits[16..20],
        &digits[20..]
    )
}
