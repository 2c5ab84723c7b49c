//! Safe owners of raw system and driver calls.
