//! Reads certificates and keys from PEM files, and builds the TLS config of the listeners. The admin commands read
//! their client certificate here too. Every error names the file, and says what is wrong with it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::private_key::{self, KeyError};
use super::{Error, text_file};
use crate::reactor::certificate_user::UserFrom;
use crate::reactor::peers::PeerTls;

#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, then those that lead to its root.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// With this, clients are asked for a certificate, which one of these must have signed.
    pub client_ca: Option<PathBuf>,
    pub requires_client_certificate: bool,
    pub user_from: UserFrom,
}

/// The files of `[peer_tls]`. A node shows the same certificate whether it dials or accepts.
#[derive(Clone, Debug)]
pub struct PeerTlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities that sign the certificates of nodes.
    pub ca: PathBuf,
}

#[expect(
    deprecated,
    reason = "it has no post-quantum key exchange, but takes seconds to build, with a C compiler alone"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn read_pem(path: &Path) -> Result<String, Error> {
    let bytes = std::fs::read(path).map_err(|error| Error::in_file(path, error))?;
    text_file::decode(path, bytes).map_err(|_| {
        Error::in_file(path, "this is not PEM text in UTF-8; convert it, if it is DER, PKCS #12 or a Java key store")
    })
}

fn pem_error(path: &Path, error: &pem::Error) -> Error {
    // The library's own message is not used, because it would quote parts of a key.
    let cause = match error {
        pem::Error::MissingSectionEnd { .. } => "its END line is missing",
        pem::Error::IllegalSectionStart { .. } => "its BEGIN line is malformed",
        _ => "it is not valid base64",
    };
    Error::in_file(path, format!("a PEM section cannot be read: {cause}"))
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect();
    Some(certificates.map_err(|error| pem_error(path, &error))?)
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| Error::in_file(path, "no line starts a PEM certificate (-----BEGIN CERTIFICATE-----)"))
}

fn read_roots(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        roots.add(certificate).map_err(|error| Error::in_file(path, error))?;
    }
    Ok(roots)
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let text = read_pem(path)?;
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(Error::in_file(path, "the key has a passphrase; `openssl pkey` makes a copy without"));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => Error::in_file(path, "no line starts a PEM key (-----BEGIN PRIVATE KEY-----)"),
        error => pem_error(path, &error),
    })
}

/// A chain of certificates with the key of the first, which have been checked to work together.
pub struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Identity {
    pub fn read(certificate_path: &Path, key_path: &Path) -> Result<Self, Error> {
        let mismatch = || {
            let cause = format!("this is not the key of the first certificate in {}", certificate_path.display());
            Error::in_file(key_path, cause)
        };
        let chain = read_certificates(certificate_path)?;
        let key = private_key::prepare(read_key(key_path)?, &chain[0], &provider()).map_err(|error| match error {
            KeyError::Mismatch => mismatch(),
            KeyError::Unusable(cause) => Error::in_file(key_path, cause),
        })?;
        match CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider()) {
            Ok(_) => Ok(Self { chain, key }),
            Err(rustls::Error::InconsistentKeys(_)) => Err(mismatch()),
            Err(rustls::Error::InvalidCertificate(cause)) => {
                Err(Error::in_file(certificate_path, format!("a valid X.509 version 3 certificate is needed: {cause}")))
            }
            Err(error) => Err(Error::in_file(key_path, error)),
        }
    }

    /// The key as PEM text, which is the only form that the admin commands' HTTP client takes.
    pub fn key_as_pem(&self) -> String {
        let label = match self.key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let body = base64::prelude::BASE64_STANDARD.encode(self.key.secret_der());
        format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n")
    }
}

/// The config of `leveret-bench`. It trusts the authorities in the file `ca`, or else the system's. `identity` is the
/// file of a client certificate and that of its key.
pub fn client_config(ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, Error> {
    let mut roots = ca.map_or(Ok(RootCertStore::empty()), read_roots)?;
    if ca.is_none() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::new)?.with_root_certificates(roots);
    let Some((certificate, key)) = identity else { return Ok(Arc::new(builder.with_no_client_auth())) };
    let Identity { chain, key } = Identity::read(certificate, key)?;
    builder.with_client_auth_cert(chain, key).map(Arc::new).map_err(Error::new)
}

/// The same for shovels, federation and `leveret migrate`.
pub fn link_config(ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, String> {
    client_config(ca, identity).map_err(|error| error.to_string())
}

impl TlsFiles {
    /// The earliest expiry in the server's chain of certificates, in seconds since 1970.
    pub fn expiry(&self) -> Result<u64, Error> {
        let certificates = read_certificates(&self.certificate)?;
        let decoded = certificates.iter().filter_map(|der| x509_cert::der::Decode::from_der(der).ok());
        let expiry =
            |it: x509_cert::Certificate| it.tbs_certificate().validity().not_after.to_unix_duration().as_secs();
        Ok(decoded.map(expiry).min().unwrap_or(u64::MAX))
    }

    pub fn load(&self) -> Result<Arc<ServerConfig>, Error> {
        let provider = provider();
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let builder = WebPkiClientVerifier::builder_with_provider(read_roots(path)?.into(), provider.clone());
                let builder = if self.requires_client_certificate { builder } else { builder.allow_unauthenticated() };
                builder.build().map_err(|error| Error::in_file(path, error))?
            }
        };
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(Error::new)?.with_client_cert_verifier(verifier);
        let Identity { chain, key } = Identity::read(&self.certificate, &self.key)?;
        builder.with_single_cert(chain, key).map(Arc::new).map_err(Error::new)
    }
}

impl PeerTlsFiles {
    /// The configs for accepting and for dialling. Both take TLS 1.3 alone, and a certificate that the CA has signed.
    pub fn load(&self) -> Result<PeerTls, Error> {
        let (roots, versions) = (Arc::new(read_roots(&self.ca)?), &[&rustls::version::TLS13]);
        let Identity { chain, key } = Identity::read(&self.certificate, &self.key)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build();
        let verifier = verifier.map_err(|error| Error::in_file(&self.ca, error))?;

        let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(versions);
        let server = server.map_err(Error::new)?.with_client_cert_verifier(verifier);
        let mut server = server.with_single_cert(chain.clone(), key.clone_key()).map_err(Error::new)?;
        // Sessions are not resumed, so that each link checks the certificates.
        server.send_tls13_tickets = 0;

        let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(versions);
        let client = client.map_err(Error::new)?.with_root_certificates(roots).with_client_auth_cert(chain, key);
        Ok(PeerTls { server: Arc::new(server), client: Arc::new(client.map_err(Error::new)?) })
    }
}
