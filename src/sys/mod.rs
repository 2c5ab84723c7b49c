//! Safe owners of raw system and driver calls.

pub mod workers;

pub mod files;
pub mod memory;
pub mod signals;
