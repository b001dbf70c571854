//! Reading Redis URLs. No error quotes one, since it may hold a password.

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::Credentials;
use super::dial::Endpoint;
use crate::error::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::redis) enum Transport {
    Plain,
    Tls,
}

/// What a list of URLs says. They may differ only in where they point.
pub(in crate::redis) struct Urls {
    pub(in crate::redis) endpoints: Vec<Endpoint>,
    pub(in crate::redis) transport: Transport,
    pub(in crate::redis) credentials: Option<Credentials>,
    pub(in crate::redis) database: i64,
}

impl Urls {
    pub(in crate::redis) fn parse(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let mut parsed = urls.into_iter().map(|url| Self::parse_one(url.as_ref().trim()));
        let mut all = parsed.next().ok_or_else(|| Error::option("urls", "is empty"))??;
        for other in parsed {
            let other = other?;
            let logins_agree = all.credentials.is_none()
                || other.credentials.is_none()
                || all.credentials == other.credentials;
            let agree =
                logins_agree && (all.transport, all.database) == (other.transport, other.database);
            Error::require(
                agree,
                "urls",
                "must agree on the scheme, the credentials and the database",
            )?;
            all.endpoints.extend(other.endpoints);
            all.credentials = all.credentials.or(other.credentials);
        }
        Ok(all)
    }

    fn parse_one(url: &str) -> Result<Self, Error> {
        let bad = |problem: &str| {
            Error::option(
                "url",
                format!("{problem}; it should look like redis://user:password@host:6379/0"),
            )
        };
        // TLS is set up here and not by the client, which is given the plain form.
        let (transport, plain) = match url.split_once("://") {
            Some((scheme, rest))
                if ["rediss", "valkeys"].iter().any(|tls| scheme.eq_ignore_ascii_case(tls)) =>
            {
                (Transport::Tls, format!("redis://{rest}"))
            }
            _ => (Transport::Plain, url.to_owned()),
        };
        let info = plain.into_connection_info().map_err(|_| {
            bad("has a bad scheme, host, port or database number, or a password that needs \
                 percent-encoding")
        })?;
        let endpoint = match info.addr() {
            ConnectionAddr::Tcp(host, port) => Endpoint::Tcp(host.clone(), *port),
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => Endpoint::Unix(path.clone()),
            _ => return Err(bad("has a kind of address that is not supported here")),
        };
        let login = info.redis_settings();
        if login.db() < 0 {
            return Err(bad("has a negative database number"));
        }
        // A user with no password must still be logged in, or the default user's rights apply.
        let credentials = login.password().or(login.username().map(|_| "")).map(|password| {
            Credentials { user: login.username().map(str::to_owned), password: password.to_owned() }
        });
        Ok(Self { endpoints: vec![endpoint], transport, credentials, database: login.db() })
    }
}
