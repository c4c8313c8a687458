//! Generates the kubelet's gRPC types. protox stands in for `protoc`, so that nothing needs
//! installing.

const PROTO_FILES: [&str; 6] = [
    "device_plugin.proto",
    "dra.proto",
    "dra_health.proto",
    "dra_health_v1.proto",
    "plugin_registration.proto",
    "pod_resources.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");

    let descriptors = protox::compile(PROTO_FILES, ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .compile_fds(descriptors)?;
    Ok(())
}
