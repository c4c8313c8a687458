//! The list of the built-in machines. Each is described in the module of its devices' family.

use crate::demo::board::Board;
use crate::demo::{accel, amd, grace, habana, intel, lab, neuron, nvidia, tenstorrent, tpu};

#[derive(Debug)]
pub struct Demo {
    pub name: &'static str,
    pub summary: &'static str,
    pub(super) build: fn() -> Board,
}

pub(super) const ALL: &[Demo] = &[
    Demo {
        name: "trn1.32xlarge",
        summary: "16 Trainium1 and 8 EFA",
        build: neuron::trn1,
    },
    Demo {
        name: "trn3",
        summary: "16 Trainium3, with the sysfs layout of driver 2.31",
        build: neuron::trn3,
    },
    Demo {
        name: "inf1.6xlarge",
        summary: "4 Inferentia",
        build: neuron::inf1,
    },
    Demo {
        name: "hl205",
        summary: "8 Gaudi HL-205 and an InfiniBand NIC",
        build: habana::hl205,
    },
    Demo {
        name: "gaudi2",
        summary: "8 Gaudi 2 HL-225 and an InfiniBand NIC",
        build: habana::gaudi2,
    },
    Demo {
        name: "gaudi3",
        summary: "8 Gaudi 3 HL-325L and an InfiniBand NIC",
        build: habana::gaudi3,
    },
    Demo {
        name: "goya",
        summary: "2 Goya, with the legacy driver",
        build: habana::goya,
    },
    Demo {
        name: "h100",
        summary: "8 NVIDIA H100 on NVSwitches, and 8 InfiniBand NICs",
        build: nvidia::h100,
    },
    Demo {
        name: "a100-mig",
        summary: "4 NVIDIA A100, one of them in MIG mode",
        build: nvidia::a100_mig,
    },
    Demo {
        name: "gh200",
        summary: "1 NVIDIA GH200 on arm64, and 2 InfiniBand NICs",
        build: grace::gh200,
    },
    Demo {
        name: "gb200",
        summary: "4 NVIDIA GB200 on arm64 in an NVLink rack, and 4 InfiniBand NICs",
        build: grace::gb200,
    },
    Demo {
        name: "mi300x",
        summary: "8 AMD MI300X and 8 RoCE NICs",
        build: amd::mi300x,
    },
    Demo {
        name: "mi300x-cpx",
        summary: "2 AMD MI300X in 8 partitions each, and 2 RoCE NICs",
        build: amd::mi300x_cpx,
    },
    Demo {
        name: "intel-xe",
        summary: "2 Intel Arc B580 under xe, and the CPU's own graphics",
        build: intel::workstation,
    },
    Demo {
        name: "tenstorrent",
        summary: "4 Tenstorrent n300",
        build: tenstorrent::quiet_box,
    },
    Demo {
        name: "tpu-v4",
        summary: "4 Google TPU v4",
        build: tpu::v4,
    },
    Demo {
        name: "tpu-v6e",
        summary: "8 Google TPU v6e, under vfio",
        build: tpu::v6e,
    },
    Demo {
        name: "accel",
        summary: "4 Qualcomm Cloud AI 100 chips, and an Intel CPU's own NPU",
        build: accel::workstation,
    },
    Demo {
        name: "lab",
        summary: "GPUs with no driver or under vfio, and every sort of NIC",
        build: lab::server,
    },
];
