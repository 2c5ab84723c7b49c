//! Weight formats: their sizes, reference decoders and CPU products.

mod format;

pub use format::Format;
