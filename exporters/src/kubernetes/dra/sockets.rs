//! The driver's two sockets. The kubelet finds the one in `plugins_registry` by itself, also after it restarts.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::prepare::Service;
use crate::DOMAIN;
use crate::kubernetes::grpc::SocketFile;
use crate::kubernetes::grpc::dra::dra_plugin_server::DraPluginServer;
use crate::kubernetes::grpc::plugin_registration::registration_server::{Registration, RegistrationServer};
use crate::kubernetes::grpc::plugin_registration::{Empty, Info, Outcome};
use crate::kubernetes::{Part, Source};

const RECHECK: Duration = Duration::from_secs(2);

struct Greeter {
    endpoint: String,
}

#[tonic::async_trait]
impl Registration for Greeter {
    async fn get_info(&self, _: Request<Empty>) -> Result<Response<Info>, Status> {
        let supported_versions = vec!["v1.DRAPlugin".to_owned()];
        Ok(Response::new(Info {
            r#type: "DRAPlugin".to_owned(),
            name: DOMAIN.to_owned(),
            endpoint: self.endpoint.clone(),
            supported_versions,
        }))
    }

    async fn notify_registration_status(&self, outcome: Request<Outcome>) -> Result<Response<Empty>, Status> {
        match outcome.into_inner() {
            Outcome { registered: true, .. } => tracing::info!("registered the DRA driver {DOMAIN} with the kubelet"),
            Outcome { error, .. } => tracing::warn!("the kubelet refused the DRA driver: {error}"),
        }
        Ok(Response::new(Empty {}))
    }
}

fn listen(path: &Path) -> io::Result<(SocketFile, UnixListenerStream)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::remove_file(path).unwrap_or_default();
    Ok((SocketFile(path.to_owned()), UnixListenerStream::new(UnixListener::bind(path)?)))
}

pub(super) async fn keep(source: &dyn Source, service: Service) {
    let folder = source.current().1.kubernetes.kubelet_dir.clone();
    // The kubelet sends this socket's path as the HTTP/2 authority. Only with an `@` in it does that parse.
    let (registration, endpoint) =
        (folder.join(format!("plugins_registry/{DOMAIN}@reg.sock")), folder.join(format!("plugins/{DOMAIN}/dra.sock")));
    loop {
        let sockets = listen(&endpoint).and_then(|calls| Ok((calls, listen(&registration)?)));
        source.complain(
            Part::Sockets,
            sockets
                .as_ref()
                .err()
                .map(|error| format!("cannot make the DRA driver's sockets in {}: {error}", folder.display())),
        );
        let Ok(((_endpoint, calls), (_registration, greetings))) = sockets else {
            tokio::time::sleep(RECHECK).await;
            continue;
        };
        let greeter = Greeter { endpoint: endpoint.display().to_string() };
        let deleted = async {
            while endpoint.exists() && registration.exists() {
                tokio::time::sleep(RECHECK).await;
            }
        };
        tokio::select! {
            _ = Server::builder().serve_with_incoming(DraPluginServer::new(service.clone()), calls) => {}
            _ = Server::builder().serve_with_incoming(RegistrationServer::new(greeter), greetings) => {}
            () = deleted => {}
        }
    }
}
