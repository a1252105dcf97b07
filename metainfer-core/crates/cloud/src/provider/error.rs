//! Provider errors, which record whether the request may have taken effect.

/// A failed call to a provider.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// The category, for programmatic handling.
    pub kind: ErrorKind,
    /// A human-readable description, with no key or password.
    pub message: String,
}

impl Error {
    /// The caller must keep secrets out of `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Whether the request may have taken effect. If so, list the instances before retrying.
    pub fn may_have_happened(&self) -> bool {
        self.kind == ErrorKind::Lost
    }

    /// Whether a request for any other instance or offer would fail too.
    pub(crate) fn is_account_wide(&self) -> bool {
        matches!(self.kind, ErrorKind::Arrears | ErrorKind::BadKey | ErrorKind::Unavailable)
    }
}

/// The kinds of failure. All but `Lost` mean that nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The GPU type is out of stock in the zone.
    NoStock,
    /// The account balance is negative or insufficient.
    Arrears,
    /// The account's instance quota is exhausted.
    InstanceLimit,
    /// The API key is missing, invalid or unauthorized.
    BadKey,
    /// The image is not in that zone.
    MissingImage,
    /// There is no such instance.
    NotFound,
    /// The instance's state does not allow the operation, such as deletion while running.
    WrongState,
    /// The options or arguments are invalid, so a retry will not help.
    Invalid,
    /// The provider rejected the request for another reason.
    Refused,
    /// The provider was unreachable or overloaded, or a read-only request got no valid response. Retrying is safe.
    Unavailable,
    /// A mutating request got no conclusive response, so it may have taken effect.
    Lost,
}
