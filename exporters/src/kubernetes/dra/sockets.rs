//! The driver's two sockets. The kubelet finds the one in `plugins_registry` by itself, also after
//! it restarts, and learns there of the other.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::kubernetes::cause::root_cause;
use crate::kubernetes::kubelet::grpc::SocketFile;
use crate::kubernetes::kubelet::grpc::plugin_registration::registration_server::{
    Registration, RegistrationServer,
};
use crate::kubernetes::kubelet::grpc::plugin_registration::{Empty, Info, Outcome};
use crate::kubernetes::source::{Part, Source};
use crate::shared::domain::DOMAIN;

pub(super) const DRA_SERVICE: &str = "v1.DRAPlugin";

const REGISTRATION_STEP: &str = "the registration of the DRA driver with the kubelet";
/// How often the sockets are looked for, and how soon a failure to make them is tried again.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What the kubelet can call.
#[derive(Clone)]
pub(super) struct Services {
    pub routes: Routes,
    /// The names under which the kubelet knows the services in `routes`.
    pub versions: &'static [&'static str],
    /// The agent is not ready until the kubelet has accepted the services.
    pub is_needed_by_new_pods: bool,
}

struct Registrar {
    /// The path of the socket that serves the DRA calls.
    endpoint: String,
    services: Services,
    source: Arc<dyn Source>,
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<Empty>) -> Result<Response<Info>, Status> {
        Ok(Response::new(Info {
            r#type: "DRAPlugin".to_owned(),
            name: DOMAIN.to_owned(),
            endpoint: self.endpoint.clone(),
            supported_versions: self
                .services
                .versions
                .iter()
                .map(|&version| version.to_owned())
                .collect(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<Outcome>,
    ) -> Result<Response<Empty>, Status> {
        let outcome = request.into_inner();
        let is_pending = self.services.is_needed_by_new_pods && !outcome.registered;
        self.source.awaits(REGISTRATION_STEP, is_pending);
        if outcome.registered {
            tracing::info!("registered the DRA driver {DOMAIN} with the kubelet");
        } else {
            tracing::warn!("the kubelet refused the DRA driver: {}", outcome.error);
        }
        Ok(Response::new(Empty {}))
    }
}

/// Serves on both sockets, and makes them again whenever one is removed.
pub(super) async fn serve(source: &Arc<dyn Source>, services: Services) {
    let kubelet_dir = source.current().settings.kubernetes.kubelet_dir.clone();
    loop {
        source.awaits(REGISTRATION_STEP, services.is_needed_by_new_pods);
        if let Err(error) = serve_once(source, &services, &kubelet_dir).await {
            let problem = format!(
                "cannot make the DRA driver's sockets in {}: {error}",
                kubelet_dir.display()
            );
            source.set_problem(Part::Sockets, Some(problem));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Serves until one of the sockets is removed.
async fn serve_once(
    source: &Arc<dyn Source>,
    services: &Services,
    kubelet_dir: &Path,
) -> io::Result<()> {
    let dra_path = kubelet_dir.join(format!("plugins/{DOMAIN}/dra.sock"));
    // The kubelet sends this socket's path as the HTTP/2 authority, which parses only if the path
    // has an `@` in it.
    let registration_path = kubelet_dir.join(format!("plugins_registry/{DOMAIN}@reg.sock"));
    let registrar = Registrar {
        endpoint: dra_path.display().to_string(),
        services: services.clone(),
        source: source.clone(),
    };

    let (dra_socket, dra_connections) = SocketFile::bind(dra_path).await?;
    let (registration_socket, registration_connections) =
        SocketFile::bind(registration_path).await?;
    source.set_problem(Part::Sockets, None);

    let dra_server = Server::builder()
        .add_routes(services.routes.clone())
        .serve_with_incoming(dra_connections);
    let registration_server = Server::builder()
        .serve_with_incoming(RegistrationServer::new(registrar), registration_connections);
    let outcome = tokio::select! {
        outcome = dra_server => outcome,
        outcome = registration_server => outcome,
        () = wait_for_removal(&dra_socket, &registration_socket) => Ok(()),
    };
    if let Err(error) = outcome {
        tracing::debug!(
            "a server of the DRA driver has failed: {}",
            root_cause(&error)
        );
    }

    registration_socket.remove().await;
    dra_socket.remove().await;
    Ok(())
}

async fn wait_for_removal(first: &SocketFile, second: &SocketFile) {
    while first.exists().await && second.exists().await {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
