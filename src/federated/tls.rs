//! Mutual TLS from three PEM files.
//!
//! XGBoost's users often make one self-signed certificate for each end, and give each end the
//! other's as its trust root. `openssl req -x509` marks those as authorities and lists no host name,
//! which WebPKI forbids in a peer's certificate. So a peer may also show the very certificate that is trusted.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme};
use tokio_rustls::{TlsAcceptor, rustls};
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

use crate::{Error, Result, text::escape};

const MAX_FILE: u64 = 4 << 20;

/// The three PEM files of one end of mutual TLS. They are read when a server starts or a client connects.
#[derive(Clone, Debug)]
pub struct Tls {
    key: PathBuf,
    certificate: PathBuf,
    trusted: PathBuf,
}

impl Tls {
    /// This end's private `key` and `certificate` chain, and the `trusted` certificates: those of the
    /// authorities that signed the other end's, or the other end's own self-signed ones.
    pub fn new(
        key: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        trusted: impl Into<PathBuf>,
    ) -> Self {
        Self { key: key.into(), certificate: certificate.into(), trusted: trusted.into() }
    }

    pub(super) fn acceptor(&self) -> Result<TlsAcceptor> {
        let identity = Arc::new(SingleCertAndKey::from(self.identity()?));
        let verifier =
            self.trust(|roots| WebPkiClientVerifier::builder_with_provider(roots, provider()).build())?;
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::config(format!("cannot set up TLS: {cause}")))?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(identity);
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config).into())
    }

    pub(super) fn secure(&self, endpoint: Endpoint, host: &str) -> Result<Endpoint> {
        // tonic's own errors would not name the file.
        self.identity()?;
        let identity = Identity::from_pem(read(&self.certificate)?, read(&self.key)?);
        let verifier =
            self.trust(|roots| WebPkiServerVerifier::builder_with_provider(roots, provider()).build())?;
        endpoint
            .tls_config_with_verifier(ClientTlsConfig::new().domain_name(host).identity(identity), verifier)
            .map_err(|cause| {
                Error::config(format!("cannot set up TLS: {}", super::causes::root_cause(&cause)))
            })
    }

    fn identity(&self) -> Result<CertifiedKey> {
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?)
            .map_err(|_| unusable(&self.key, "it holds no unencrypted private key in PEM"))?;
        CertifiedKey::from_der(certificates(&self.certificate)?, key, &provider()).map_err(|cause| {
            unusable(&self.key, format_args!("it does not go with {} ({cause})", shown(&self.certificate)))
        })
    }

    fn trust<V: ?Sized>(
        &self,
        build: impl FnOnce(Arc<RootCertStore>) -> Result<Arc<V>, rustls::server::VerifierBuilderError>,
    ) -> Result<Arc<Trust<V>>> {
        let listed = certificates(&self.trusted)?;
        let mut roots = RootCertStore::empty();
        for certificate in &listed {
            roots.add(certificate.clone()).map_err(|cause| unusable(&self.trusted, cause))?;
        }
        let webpki = build(roots.into()).map_err(|cause| unusable(&self.trusted, cause))?;
        Ok(Arc::new(Trust { webpki, listed }))
    }
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with no more than a C compiler"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn shown(path: &Path) -> String {
    escape(&path.to_string_lossy())
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::config(format!("cannot use {}: {why}", shown(path)))
}

/// The file's text without byte-order marks, of which joined files can have several.
fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    if length.map_err(|cause| unusable(path, cause))? as u64 > MAX_FILE {
        return Err(unusable(path, "it is larger than 4 MiB"));
    }
    // PEM is ASCII, so this also reads UTF-16.
    bytes.retain(|byte| (1..0x80).contains(byte));
    Ok(bytes)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(path, "it holds no certificate in PEM")),
        found => found.map_err(|cause| unusable(path, cause)),
    }
}

/// WebPKI's checks, with one exception for the `listed` certificates themselves.
#[derive(Debug)]
struct Trust<V: ?Sized> {
    webpki: Arc<V>,
    listed: Vec<CertificateDer<'static>>,
}

impl<V: ?Sized> Trust<V> {
    /// Whether all that is wrong with `peer` is that it is itself a trusted authority. webpki checks
    /// the dates before that, and the handshake still proves that the peer has the key.
    fn is_trusted_itself(&self, peer: &CertificateDer<'_>, error: &rustls::Error) -> bool {
        let rustls::Error::InvalidCertificate(CertificateError::Other(cause)) = error else { return false };
        matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
            && self.listed.iter().any(|listed| listed[..] == peer[..])
    }
}

/// The methods that both kinds of verifier leave to WebPKI.
macro_rules! verify_signatures {
    ($($method:ident),*) => {
        $(fn $method(
            &self,
            message: &[u8],
            peer: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            self.webpki.$method(message, peer, signature)
        })*

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.webpki.supported_verify_schemes()
        }
    };
}

impl ClientCertVerifier for Trust<dyn ClientCertVerifier> {
    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        match self.webpki.verify_client_cert(peer, chain, now) {
            Err(error) if self.is_trusted_itself(peer, &error) => Ok(ClientCertVerified::assertion()),
            outcome => outcome,
        }
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    verify_signatures!(verify_tls12_signature, verify_tls13_signature);
}

impl ServerCertVerifier for Trust<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.webpki.verify_server_cert(peer, chain, name, ocsp, now) {
            Err(error) if self.is_trusted_itself(peer, &error) => Ok(ServerCertVerified::assertion()),
            outcome => outcome,
        }
    }

    verify_signatures!(verify_tls12_signature, verify_tls13_signature);
}
