//! A stand-in for a vendor's device plugin or DRA driver, which gives the kubelet fixed answers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use devagent_tests::Rig;
use h2::server::SendResponse;
use hyper::body::Bytes;
use hyper::{HeaderMap, Response};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

/// The encoded message that answers each method.
type Answers = HashMap<&'static str, Vec<u8>>;

/// It serves until it is dropped.
pub struct VendorPlugin {
    socket: PathBuf,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl VendorPlugin {
    /// Offers these ids, and gives a container nothing for them.
    pub fn device_plugin(rig: &Rig<'_>, resource: &str, ids: &[String]) -> Self {
        let tokens = ids
            .iter()
            .flat_map(|id| field(1, [field(1, id), field(2, "Healthy")].concat()));
        let answers = Answers::from([
            ("GetInfo", info("DevicePlugin", resource, "v1beta1")),
            ("NotifyRegistrationStatus", Vec::new()),
            ("GetDevicePluginOptions", Vec::new()),
            ("ListAndWatch", tokens.collect()),
            ("Allocate", field(1, "")),
        ]);
        Self::start(rig, answers)
    }

    /// Prepares the claim with this UID, which has `device`, as one CDI device.
    pub fn dra_driver(rig: &Rig<'_>, name: &str, uid: &str, device: &str, cdi_name: &str) -> Self {
        let prepared = [field(2, "rig"), field(3, device), field(4, cdi_name)].concat();
        let entry = [field(1, uid), field(2, field(1, prepared))].concat();
        let answers = Answers::from([
            ("GetInfo", info("DRAPlugin", name, "v1.DRAPlugin")),
            ("NotifyRegistrationStatus", Vec::new()),
            ("NodePrepareResources", field(1, entry)),
            ("NodeUnprepareResources", field(1, field(1, uid))),
        ]);
        Self::start(rig, answers)
    }

    fn start(rig: &Rig<'_>, answers: Answers) -> Self {
        // The kubelet sends the path as the authority, which is valid only with an `@` in it.
        let socket = rig
            .node
            .path("rig/k8s.state/lib/kubelet/plugins_registry/vendor@reg.sock");
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .unwrap();
        let listener = runtime.block_on(async { UnixListener::bind(&socket).unwrap() });

        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(serve(stream, answers.clone()));
                }
            });
            runtime.block_on(stopped).unwrap();
        });
        Self {
            socket,
            server: Some((stop, thread)),
        }
    }
}

impl Drop for VendorPlugin {
    fn drop(&mut self) {
        std::fs::remove_file(&self.socket).unwrap();
        let (stop, thread) = self.server.take().unwrap();
        stop.send(()).unwrap();
        thread.join().unwrap();
    }
}

async fn serve(stream: UnixStream, answers: Answers) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(stream).await?;
    // A call whose handles are dropped is reset, and `ListAndWatch` must stay open.
    let mut calls = Vec::new();
    while let Some(call) = connection.accept().await {
        let (request, reply) = call?;
        let method = request.uri().path().rsplit('/').next().unwrap();
        let body = answer(reply, answers.get(method), method == "ListAndWatch")?;
        calls.push((request, body));
    }
    Ok(())
}

fn answer(
    mut reply: SendResponse<Bytes>,
    message: Option<&Vec<u8>>,
    stays_open: bool,
) -> Result<h2::SendStream<Bytes>, h2::Error> {
    let head = Response::builder().header("content-type", "application/grpc");
    let mut body = reply.send_response(head.body(()).unwrap(), false)?;
    if let Some(message) = message {
        let length = u32::try_from(message.len()).unwrap().to_be_bytes();
        body.send_data([&[0][..], &length, message].concat().into(), false)?;
    }

    if !stays_open {
        const UNIMPLEMENTED: u16 = 12;
        let status = if message.is_some() { 0 } else { UNIMPLEMENTED };
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", status.into());
        body.send_trailers(trailers)?;
    }
    Ok(body)
}

fn info(kind: &str, name: &str, version: &str) -> Vec<u8> {
    [field(1, kind), field(2, name), field(4, version)].concat()
}

/// A protobuf field that holds a string or a message.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    let mut length = value.as_ref().len();
    while length >= 0x80 {
        encoded.push(length.to_le_bytes()[0] | 0x80);
        length >>= 7;
    }
    encoded.push(length.to_le_bytes()[0]);
    encoded.extend(value.as_ref());
    encoded
}
