//! GPU cloud providers, behind one blocking trait.

mod autodl;
mod compshare;
mod error;
mod http;
mod response;
mod secrets;
mod types;

pub use autodl::AutoDl;
pub use compshare::CompShare;
pub use error::{Error, ErrorKind};
pub use types::{Access, Disk, Instance, Offer, State, Wanted};

use crate::Password;

/// One account at one provider. Implement it to run the nomad on another cloud.
///
/// Calls return once the provider has accepted them, before the instance changes state: poll
/// [`instances`](Self::instances) for that. A mutating call is never retried. If it fails, nothing has changed, unless
/// [`Error::may_have_happened`].
pub trait Provider: Send + Sync {
    /// A short name that never changes, such as `compshare`.
    fn name(&self) -> &str;

    /// Every match, also those with no stock, in the order of `requirements.gpus` and then `requirements.zones`.
    fn offers(&self, requirements: &Wanted) -> Result<Vec<Offer>, Error>;

    /// Every instance of the account in every zone, whoever created it. An incomplete listing is an error.
    fn instances(&self) -> Result<Vec<Instance>, Error>;

    /// Creates a pay-as-you-go instance, which starts automatically, and returns its id.
    ///
    /// Names are not unique, so two calls create two instances. After a lost response, search the listing for `name`.
    /// Up to 32 lower-case letters, digits and `-` are valid at every provider.
    fn create(&self, name: &str, offer: &Offer) -> Result<String, Error>;

    /// Starts a stopped instance with its GPU. Fails with [`ErrorKind::NoStock`] if none is available.
    fn start(&self, id: &str) -> Result<(), Error>;

    /// Stops an instance, which releases its GPU and keeps its disks.
    fn stop(&self, id: &str) -> Result<(), Error>;

    /// Permanently deletes a stopped instance and its system disk. Instances from `create` have no other disk.
    fn delete(&self, id: &str, disk: Disk) -> Result<(), Error>;

    /// Returns SSH credentials, which may change at each start. Fails with [`ErrorKind::WrongState`] unless running.
    fn access(&self, id: &str) -> Result<Access, Error>;
}
