//! What a connection logs in with.

use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::error::BoxError;

pub(in crate::redis) type CredentialSource =
    Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync>;

/// A user name and a password. `Debug` shows only the name.
///
/// ```
/// # use herdless::Credentials;
/// assert!(!format!("{:?}", Credentials::new("shop", "hunter2")).contains("hunter2"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub(super) user: Option<String>,
    pub(super) password: String,
}

impl Credentials {
    /// An ACL user.
    ///
    /// ```
    /// # use herdless::Credentials;
    /// let login = Credentials::new("shop", "p@ss/word");
    /// ```
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), password: password.into() }
    }

    /// The default user, whose password `requirepass` sets.
    ///
    /// ```
    /// # use herdless::Credentials;
    /// let login = Credentials::password("p@ss/word");
    /// ```
    pub fn password(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into() }
    }

    pub(in crate::redis) fn into_source(self) -> CredentialSource {
        Arc::new(move || std::future::ready(Ok(self.clone())).boxed())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}
