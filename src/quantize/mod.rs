//! Makes models: converts and quantizes real ones, and writes random ones for benchmarks.

mod checkpoint;
mod convert;
mod draft;
mod fetch;
pub mod imatrix;
mod journal;
mod output;
mod recipe;
mod run;
mod source;
pub mod synth;
mod transcode;

pub use convert::Conversion;
pub use fetch::Fetcher;
pub use recipe::{Recipe, Rule};
