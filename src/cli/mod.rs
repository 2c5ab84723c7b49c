//! The command line.

use std::ffi::OsString;

use crate::error::{Error, Result};

pub fn run(_arguments: Vec<OsString>) -> Result<()> {
    Err(Error::usage("no command given"))
}
