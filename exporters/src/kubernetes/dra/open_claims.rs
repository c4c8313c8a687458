//! The claims that the kubelet has asked to prepare, and has yet to unprepare.
//!
//! The kubelet ends no pod until the driver has unprepared its claims, even after a reboot or a
//! refusal, when a claim has no CDI spec. So each claim also has a file in the driver's folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::kubernetes::blocking;
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::dra::prepared;
use crate::kubernetes::kubelet::grpc::dra::{Claim, Claims, Removal, Removals};
use crate::settings::kubernetes::KubernetesSettings;
use crate::shared::domain::DOMAIN;

/// By each claim's UID, the UID of the pod for which it was made. `None` if other pods may share it.
pub(super) type Owners = BTreeMap<String, Option<String>>;

#[derive(Clone)]
pub(super) struct OpenClaims {
    folder: PathBuf,
    cdi_dir: PathBuf,
}

impl OpenClaims {
    pub fn new(settings: &KubernetesSettings) -> Self {
        Self {
            folder: settings
                .kubelet_dir
                .join(format!("plugins/{DOMAIN}/claims")),
            cdi_dir: settings.cdi_dir.clone(),
        }
    }

    pub async fn add(&self, claim: &Claim, owner: Option<&str>) -> Result<(), ClaimError> {
        let path = self.folder.join(checked_uid(claim)?);
        let (file, owner) = (path.clone(), owner.unwrap_or_default().to_owned());
        blocking::run(move || prepared::write_if_changed(&file, &owner))
            .await
            .map_err(|error| ClaimError::file("write", &path, error))
    }

    pub async fn list(&self) -> io::Result<Owners> {
        let Self { folder, cdi_dir } = self.clone();
        blocking::run(move || {
            // An earlier release kept only the files of the prepared claims.
            let prepared = prepared::uids(&cdi_dir)?;
            let mut owners: Owners = prepared.into_iter().map(|uid| (uid, None)).collect();
            owners.extend(read_owners(&folder)?);
            Ok(owners)
        })
        .await
    }

    pub fn spec_path(&self, claim: &Claim) -> Result<PathBuf, ClaimError> {
        Ok(prepared::spec_path(&self.cdi_dir, checked_uid(claim)?))
    }

    /// Answers the kubelet's `NodeUnprepareResources`.
    pub async fn unprepare(&self, claims: &Claims) -> Removals {
        let mut answer = Removals::default();
        for claim in &claims.claims {
            let error = match self.remove(claim).await {
                Ok(()) => String::new(),
                Err(error) => error.to_string(),
            };
            answer.claims.insert(claim.uid.clone(), Removal { error });
        }
        answer
    }

    async fn remove(&self, claim: &Claim) -> Result<(), ClaimError> {
        prepared::remove(&self.spec_path(claim)?).await?;
        prepared::remove_file(&self.folder.join(checked_uid(claim)?)).await
    }
}

/// A UID becomes part of a file's name.
fn checked_uid(claim: &Claim) -> Result<&str, ClaimError> {
    if is_uid(&claim.uid) {
        Ok(&claim.uid)
    } else {
        Err(ClaimError::BadUid(claim.uid.clone()))
    }
}

fn is_uid(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    !text.is_empty() && text.bytes().all(is_plain)
}

fn read_owners(folder: &Path) -> io::Result<Owners> {
    let mut owners = Owners::new();
    for name in prepared::file_names(folder)? {
        if !is_uid(&name) {
            continue;
        }
        match fs::read_to_string(folder.join(&name)) {
            Ok(owner) => {
                owners.insert(name, Some(owner).filter(|owner| !owner.is_empty()));
            }
            // The claim was unprepared while the folder was being read.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(owners)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(uid: &str) -> Claim {
        Claim {
            uid: uid.to_owned(),
            ..Claim::default()
        }
    }

    #[tokio::test]
    async fn a_claim_is_open_until_it_is_unprepared_whichever_release_prepared_it() {
        let folder = tempfile::tempdir().unwrap();
        let open = OpenClaims::new(&KubernetesSettings {
            kubelet_dir: folder.path().join("kubelet"),
            cdi_dir: folder.path().to_owned(),
            ..KubernetesSettings::default()
        });
        fs::write(folder.path().join("devagent.io-claim_old.held"), "[]").unwrap();
        open.add(&claim("new"), Some("pod")).await.unwrap();
        assert!(open.add(&claim("../new"), None).await.is_err());

        let expected = [
            ("new".to_owned(), Some("pod".to_owned())),
            ("old".to_owned(), None),
        ];
        assert_eq!(open.list().await.unwrap(), Owners::from(expected));

        let claims = vec![claim("old"), claim("new"), claim("unknown")];
        let answer = open.unprepare(&Claims { claims }).await;
        assert!(answer.claims.values().all(|claim| claim.error.is_empty()));
        assert_eq!(open.list().await.unwrap(), Owners::new());
    }
}
