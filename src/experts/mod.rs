//! Where each routed expert is: the cache policy, the host cache, disk reads and the census.

mod catalog;
mod disk;
mod heat;
mod pool;
mod store;
mod usage;

pub use catalog::{Catalog, ExpertId};
pub use disk::{Faults, Io};
pub use heat::Heat;
pub use pool::{Pool, Slot};
pub use store::{Lease, Options, Store};
pub use usage::{Snapshot, Tier, Usage};
