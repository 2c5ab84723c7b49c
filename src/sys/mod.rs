//! Safe owners of raw system and driver calls.

pub mod workers;
