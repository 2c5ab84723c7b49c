//! The local date and time.

use std::ffi::CString;

/// Formats the present moment with C's `strftime`. A result past 1 KiB comes back empty.
pub fn format_local_time(format: &str) -> String {
    let Ok(format) = CString::new(format) else { return String::new() };
    let mut text = [0u8; 1024];
    // SAFETY: an all-zero `tm` is valid; `time` accepts null; `localtime_r` writes only to
    // `moment`; `strftime` reads a terminated format and writes at most `text.len()` bytes.
    let len = unsafe {
        let mut moment: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut moment);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &moment)
    };
    String::from_utf8_lossy(&text[..len]).into_owned()
}
