//! The command line as other processes see it, in `ps` and `/proc/PID/cmdline`.

use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;

unsafe extern "C" {
    /// The C library's copy of `argv[0]`.
    static program_invocation_name: *mut c_char;
}

/// Overwrites each value of `flag`, given as `FLAG VALUE` or `FLAG=VALUE`. Call it before any
/// thread starts.
pub fn conceal(flag: &str) {
    let (mut offset, mut follows_flag) = (0, false);
    for word in std::env::args_os() {
        let word = word.as_bytes();
        let attached = word.strip_prefix(flag.as_bytes()).and_then(|rest| rest.strip_prefix(b"="));
        let secret = if follows_flag { word } else { attached.unwrap_or_default() };
        offset += word.len();
        // SAFETY: Linux lays the arguments out end to end on the stack, each with a zero byte after
        // it, so these bytes are the end of `word`'s original. Nothing else refers to them.
        unsafe { program_invocation_name.add(offset - secret.len()).write_bytes(0, secret.len()) };
        offset += 1;
        follows_flag = word == flag.as_bytes();
    }
}
