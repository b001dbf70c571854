//! TLS. It uses the crypto provider that the application has installed, or else ring, and never
//! installs one itself.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::error::Error;

/// PEM text, as the user gave it.
#[derive(Clone, Default)]
pub(in crate::redis) struct TlsOptions {
    pub(in crate::redis) roots: Option<Vec<u8>>,
    /// The certificate chain and its key.
    pub(in crate::redis) identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
pub(in crate::redis) struct Tls(TlsConnector);

impl Tls {
    pub(in crate::redis) fn new(options: &TlsOptions) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        match &options.roots {
            Some(pem) => {
                for certificate in certificates("tls_ca", pem)? {
                    roots.add(certificate).map_err(|cause| {
                        Error::option("tls_ca", format!("is not usable: {cause}"))
                    })?;
                }
            }
            None => drop(
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
            ),
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let ring = || Arc::new(crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(
            crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring),
        )
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::option("tls", cause))?
        .with_root_certificates(roots);
        let config = match &options.identity {
            Some((chain, key)) => {
                const OPTION: &str = "tls_client_certificate";
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| Error::option(OPTION, "has no private key in PEM form"))?;
                let config = config.with_client_auth_cert(certificates(OPTION, chain)?, key);
                config.map_err(|cause| Error::option(OPTION, format!("is not usable: {cause}")))?
            }
            None => config.with_no_client_auth(),
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub(super) async fn secure(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(name, stream).await
    }
}

fn certificates(option: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    certificates
        .filter(|all| !all.is_empty())
        .ok_or_else(|| Error::option(option, "has no certificate in PEM form"))
}
