//! Notices a file that is written to while it is open. Reads of it still succeed, with the bytes of
//! another model.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::util::StableHash;

const SAMPLES: u64 = 32;
const SAMPLE_BYTES: u64 = 512;

/// Seconds and nanoseconds.
type Time = (i64, i64);

#[derive(Debug)]
pub(super) struct Watch {
    len_bytes: u64,
    modified: Time,
    seen: Mutex<Seen>,
}

#[derive(Debug)]
struct Seen {
    status_changed: Time,
    sample: Option<u64>,
    has_changed: bool,
}

impl Watch {
    pub fn new(about: &Metadata) -> Self {
        let status_changed = (about.ctime(), about.ctime_nsec());
        let seen = Mutex::new(Seen { status_changed, sample: None, has_changed: false });
        Self { len_bytes: about.len(), modified: (about.mtime(), about.mtime_nsec()), seen }
    }

    pub fn modified(&self) -> Time {
        self.modified
    }

    /// A writer can put the modification time back, as `cp -p` does. That leaves the same trace as
    /// a harmless `chmod` or `mv`, so only the contents tell them apart.
    pub fn take_sample(&self, file: &File) {
        let mut seen = self.seen.lock().expect("nothing panics under the lock");
        seen.sample = seen.sample.or_else(|| self.sample(file));
    }

    fn sample(&self, file: &File) -> Option<u64> {
        let mut bytes = vec![0; SAMPLE_BYTES.min(self.len_bytes) as usize];
        let step = (self.len_bytes - bytes.len() as u64) / (SAMPLES - 1);
        let hash = (0..SAMPLES).try_fold(StableHash::EMPTY, |hash, index| {
            file.read_exact_at(&mut bytes, index * step).ok().map(|()| hash.and(&bytes))
        });
        hash.map(|hash| hash.0)
    }

    /// The kernel dates a file before it writes to it, so this vouches for all earlier reads.
    pub fn check(&self, file: &File) -> Result<()> {
        let about = file.metadata()?;
        let status_changed = (about.ctime(), about.ctime_nsec());
        let mut seen = self.seen.lock().expect("nothing panics under the lock");
        let is_suspect =
            std::mem::replace(&mut seen.status_changed, status_changed) != status_changed;
        seen.has_changed = seen.has_changed
            || (about.len(), (about.mtime(), about.mtime_nsec()))
                != (self.len_bytes, self.modified)
            || (is_suspect && seen.sample.is_some() && seen.sample != self.sample(file));
        match seen.has_changed {
            true if about.len() < self.len_bytes => Err(changed("truncated")),
            true => Err(changed("modified")),
            false => Ok(()),
        }
    }
}

pub(super) fn changed(how: &str) -> Error {
    Error::new(format!("the file was {how} while in use"))
        .cure("start Pulsar again; to replace a loaded model safely, mv the new file over it")
        .fatal()
}
