//! A drive's measured rate and its reads in flight, by which copies of a file share its reads.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A small read takes a drive about as long as this many bytes of a large one.
const LEAST_READ_BYTES: usize = 64 << 10;
/// A rate is that of about so much of the latest busy time.
const MEMORY_S: f64 = 0.5;
/// A drive that is passed over is tried again after so many times its last read's time, since it
/// may only have been waking up. That bounds what a slow one can cost.
const RETRY_FACTOR: u32 = 200;
const LEAST_RETRY: Duration = Duration::from_millis(200);
/// A read may also have been long because the process was stopped.
const MOST_RETRY: Duration = Duration::from_secs(120);
/// What is expected of a drive before its first read has ended.
const UNTRIED_BYTES_PER_S: f64 = 1e8;

#[derive(Debug)]
pub struct Drive {
    /// That of the first of its files.
    pub folder: PathBuf,
    pub(super) device: u64,
    load: Mutex<Load>,
}

#[derive(Debug)]
struct Load {
    in_flight_bytes: usize,
    /// The reads in flight that another drive has taken over.
    late_reads: usize,
    /// When a read last ended, or an idle drive was given one.
    since: Instant,
    last_read: Duration,
    /// What the rate is taken from. Both fade.
    recent_bytes: f64,
    recent_s: f64,
    read_bytes: u64,
    has_failed: bool,
}

/// What a drive has done.
pub struct DriveUse {
    pub read_bytes: u64,
    /// While it had work.
    pub bytes_per_s: Option<f64>,
    pub has_failed: bool,
}

impl Drive {
    pub(super) fn new(folder: PathBuf, device: u64) -> Self {
        Self { folder, device, load: Mutex::new(Load::new(Instant::now())) }
    }

    fn load(&self) -> MutexGuard<'_, Load> {
        self.load.lock().expect("nothing panics under the lock")
    }

    /// The seconds in which it would be through with one more read.
    pub(super) fn finish_s(&self, bytes: usize) -> f64 {
        self.load().finish_s(bytes, Instant::now())
    }

    /// The same by its rate alone, or `None` while it is late with a read.
    pub(super) fn expected_s(&self, bytes: usize) -> Option<f64> {
        let load = self.load();
        let queued_bytes = (load.in_flight_bytes + bytes.max(LEAST_READ_BYTES)) as f64;
        (load.late_reads == 0).then(|| queued_bytes / load.rate().unwrap_or(UNTRIED_BYTES_PER_S))
    }

    /// Says that one of its reads has been taken over, or that such a read has ended.
    pub fn set_late(&self, is_late: bool) {
        let mut load = self.load();
        load.late_reads = if is_late { load.late_reads + 1 } else { load.late_reads - 1 };
    }

    pub fn begin_read(&self, bytes: usize) {
        self.load().begin(bytes, Instant::now());
    }

    /// Takes the `bytes` that [`Self::begin_read`] took.
    pub fn end_read(&self, bytes: usize, succeeded: bool) {
        self.load().end(bytes, succeeded, Instant::now());
    }

    /// Returns whether that is news.
    pub(super) fn mark_failed(&self) -> bool {
        !std::mem::replace(&mut self.load().has_failed, true)
    }

    pub fn usage(&self) -> DriveUse {
        let load = self.load();
        let Load { read_bytes, has_failed, .. } = *load;
        DriveUse { read_bytes, bytes_per_s: load.rate(), has_failed }
    }
}

impl Load {
    fn new(now: Instant) -> Self {
        Self {
            in_flight_bytes: 0,
            late_reads: 0,
            since: now,
            last_read: Duration::ZERO,
            recent_bytes: 0.0,
            recent_s: 0.0,
            read_bytes: 0,
            has_failed: false,
        }
    }

    fn rate(&self) -> Option<f64> {
        (self.recent_s > 0.0).then(|| self.recent_bytes / self.recent_s)
    }

    fn is_due_for_retry(&self, now: Instant) -> bool {
        self.in_flight_bytes == 0
            && now - self.since >= (RETRY_FACTOR * self.last_read).clamp(LEAST_RETRY, MOST_RETRY)
    }

    fn finish_s(&self, bytes: usize, now: Instant) -> f64 {
        let queued_bytes = (self.in_flight_bytes + bytes.max(LEAST_READ_BYTES)) as f64;
        match self.rate() {
            _ if self.late_reads > 0 => f64::INFINITY,
            _ if self.is_due_for_retry(now) => 0.0,
            // A drive that has stalled takes no more while the others work.
            Some(rate) if self.in_flight_bytes > 0 => {
                (queued_bytes / rate).max((now - self.since).as_secs_f64())
            }
            Some(rate) => queued_bytes / rate,
            // Until its first read has ended, a drive may be as slow as a byte a second.
            None => self.in_flight_bytes as f64,
        }
    }

    fn begin(&mut self, bytes: usize, now: Instant) {
        let bytes = bytes.max(LEAST_READ_BYTES);
        if self.is_due_for_retry(now) {
            self.fade(bytes as f64 / self.recent_bytes.max(bytes as f64));
        }
        if self.in_flight_bytes == 0 {
            self.since = now;
        }
        self.in_flight_bytes += bytes;
    }

    fn end(&mut self, bytes: usize, succeeded: bool, now: Instant) {
        let counted_bytes = bytes.max(LEAST_READ_BYTES);
        self.in_flight_bytes -= counted_bytes;
        self.last_read = now - std::mem::replace(&mut self.since, now);
        if succeeded {
            let busy_s = self.last_read.as_secs_f64();
            self.fade((-busy_s / MEMORY_S).exp());
            self.recent_bytes += counted_bytes as f64;
            self.recent_s += busy_s;
            self.read_bytes += bytes as u64;
        }
    }

    fn fade(&mut self, share: f64) {
        self.recent_bytes *= share;
        self.recent_s *= share;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ_BYTES: usize = 256 << 10;

    /// The seconds that rounds of twelve reads take, each round after the last, on drives that
    /// have these rates in a round.
    fn seconds(rounds: usize, rates: impl Fn(usize) -> Vec<f64>) -> f64 {
        let start = Instant::now();
        let (mut now, mut loads) =
            (start, Vec::from_iter(rates(0).iter().map(|_| Load::new(start))));
        for round in 0..rounds {
            let mut counts = vec![0; loads.len()];
            for _ in 0..12 {
                let finish_s = |&drive: &usize| loads[drive].finish_s(READ_BYTES, now);
                let best = (0..loads.len()).min_by(|a, b| finish_s(a).total_cmp(&finish_s(b)));
                loads[best.unwrap()].begin(READ_BYTES, now);
                counts[best.unwrap()] += 1;
            }
            let began = now;
            for ((load, count), rate) in loads.iter_mut().zip(counts).zip(rates(round)) {
                for read in 1..=count {
                    let ended = began + Duration::from_secs_f64((read * READ_BYTES) as f64 / rate);
                    load.end(READ_BYTES, true, ended);
                    now = now.max(ended);
                }
            }
        }
        (now - start).as_secs_f64()
    }

    #[test]
    fn drives_add_up_and_a_slow_one_costs_next_to_nothing() {
        let gain = |rates: &[f64]| seconds(9000, |_| vec![3e9]) / seconds(9000, |_| rates.to_vec());
        assert!(gain(&[3e9, 3e9]) > 1.95 && gain(&[3e9, 3e9, 3e9]) > 2.9);
        assert!(gain(&[3e9, 1e9]) > 1.3 && gain(&[1e9, 3e9]) > 1.3);
        assert!(gain(&[3e9, 3e7]) > 0.985 && gain(&[3e7, 3e9]) > 0.985);
    }

    #[test]
    fn a_drive_that_was_slow_to_wake_gets_its_share_later() {
        let waking = |round| vec![3e9, if round == 0 { 1e8 } else { 3e9 }];
        assert!(seconds(9000, |_| vec![3e9]) / seconds(9000, waking) > 1.7);
    }
}
