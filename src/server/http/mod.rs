//! HTTP/1.1 on a thread per connection, with a limit on everything that a client controls.

mod connection;
mod listener;
mod request;

pub use connection::{Connection, EventStream};
pub use listener::Listener;
pub use request::Head;
