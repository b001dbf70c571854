//! A private certificate authority, made anew for each server.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

/// What a client needs to reach a TLS server, all in PEM.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The authority that signed the server's certificate, valid for `localhost` and `127.0.0.1`.
    pub ca: String,
    /// A client certificate that the server accepts.
    pub client_certificate: String,
    /// Its private key (PKCS #8).
    pub client_key: String,
}

impl Certificates {
    /// Writes the server's files into `dir`, and returns the arguments that make it use them.
    pub(crate) fn generate(dir: &Path) -> Result<(Self, Vec<String>), rcgen::Error> {
        let mut params = subject("testbed authority", &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate()?;
        let ca = params.self_signed(&key)?.pem();
        let issuer = Issuer::new(params, key);

        let issue = |name, hosts| {
            let key = KeyPair::generate()?;
            let certificate = subject(name, hosts)?.signed_by(&key, &issuer)?;
            Ok::<_, rcgen::Error>((certificate.pem(), key.serialize_pem()))
        };
        let (server_certificate, server_key) = issue("server", &["localhost", "127.0.0.1"])?;
        let (client_certificate, client_key) = issue("client", &["client"])?;

        let mut args = Vec::new();
        for (option, pem) in [
            ("tls-ca-cert-file", &ca),
            ("tls-cert-file", &server_certificate),
            ("tls-key-file", &server_key),
        ] {
            let path = dir.join(option);
            fs::write(&path, pem).expect("write a PEM file");
            args.extend([format!("--{option}"), path.display().to_string()]);
        }
        let certificates = Self { ca, client_certificate, client_key };
        Ok((certificates, args))
    }
}

fn subject(name: &str, hosts: &[&str]) -> Result<CertificateParams, rcgen::Error> {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}
