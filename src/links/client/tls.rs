//! The TLS settings of a URI, as a client's config.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::uri::TlsOptions;

/// Makes a config from the file of the authorities, if not the system's, and the files of a certificate and its key.
pub type TlsLoader = fn(Option<&Path>, Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, String>;

const FILE_BYTES_MAX: u64 = 4 << 20;

/// It reads files, so it runs on a thread that may block.
pub fn config(options: &TlsOptions, load: TlsLoader) -> Result<Arc<ClientConfig>, String> {
    // A device or a pipe could be read for ever.
    for path in [&options.ca, &options.certificate, &options.key].into_iter().flatten() {
        if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > FILE_BYTES_MAX) {
            return Err(format!("{} is not a PEM file", path.display()));
        }
    }
    let identity = options.certificate.as_deref().map(|it| (it, options.key.as_deref().unwrap_or(it)));
    let mut config = load(options.ca.as_deref(), identity)?;
    if options.skips_verification {
        let verifier = AnyCertificate(config.crypto_provider().signature_verification_algorithms);
        Arc::make_mut(&mut config).dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(config)
}

/// For `verify=verify_none`. The server must only hold the key of the certificate that it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
