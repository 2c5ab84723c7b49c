//! The HTTP server.
//!
//! Each connection has a thread, which reads a request ([`api`]), renders and tokenizes it
//! ([`intake`]), and puts a [`job`] in the [`queue`]. The engine stays on the thread that loaded it,
//! where the [`runner`] steps all the jobs together. It never waits for a client: each connection's
//! thread writes its own [`response`].

mod access;
mod alignment;
mod api;
mod batch;
mod defaults;
mod echo;
mod http;
mod intake;
mod job;
mod oversize;
mod page;
mod queue;
mod refusal;
mod reply;
mod response;
mod routes;
mod runner;
mod stats;
mod tokens;

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

pub use access::Access;
pub use batch::Batch;
pub use defaults::Defaults;
pub use http::Listener;
pub use intake::Intake;
use queue::Queue;
use runner::Runner;
use stats::Stats;
pub use stats::Totals;

use crate::engine::{Engine, Outcome};
use crate::error::{Result, note};
use crate::experts::{Snapshot, Usage};
use crate::sys::{cuda, signals};

/// Connections beyond those of running and waiting requests: idle ones, and those of other routes.
const SPARE_CONNECTIONS: usize = 128;
const SIGNAL_POLL: Duration = Duration::from_millis(50);
const LAST_RESPONSES: Duration = Duration::from_secs(2);
const WARMING_POLL: Duration = Duration::from_millis(5);
/// Saving slows the steps, so it waits for a pause, unless none comes.
const SAVE_PAUSE: Duration = Duration::from_secs(2);
const SAVING_POLL: Duration = Duration::from_millis(1);
const SAVE_AT_MOST_EVERY: Duration = Duration::from_secs(60);
const SAVE_AT_LEAST_EVERY: Duration = Duration::from_secs(600);

pub struct Config {
    pub access: Access,
    pub max_waiting: usize,
    /// How long running replies may go on after a signal to stop.
    pub grace: Duration,
    /// Hears of each generation, and of what the expert tiers did while it ran.
    pub log: fn(&Outcome, &Snapshot),
}

/// What the threads share.
struct Service {
    config: Config,
    intake: Intake,
    usage: Arc<Usage>,
    queue: Queue,
    stats: Mutex<Stats>,
    preparing: Mutex<()>,
    stopped_at: OnceLock<Instant>,
}

/// Serves until SIGINT, SIGTERM or the loss of the GPU.
pub fn serve(
    listener: &Listener,
    engine: &mut Engine,
    intake: Intake,
    config: Config,
) -> Result<()> {
    let load = engine.load_report();
    let connections = load.slots + config.max_waiting + SPARE_CONNECTIONS;
    let service = Arc::new(Service {
        intake,
        usage: Arc::clone(&engine.usage),
        queue: Queue::new(load.slots, config.max_waiting),
        stats: Mutex::new(Stats::new(load)),
        preparing: Mutex::default(),
        stopped_at: OnceLock::new(),
        config,
    });
    // A card that failed while the model loaded is not one that it runs on.
    cuda::take_loss();
    signals::catch_stop();
    let (attendant, watcher) = (Arc::clone(&service), Arc::clone(&service));
    listener.spawn(
        connections,
        intake::max_body_bytes(&engine.model),
        move |connection, refusal| attendant.attend(connection, refusal),
    )?;
    thread::Builder::new().name("signals".into()).spawn(move || watcher.close_on_signal())?;
    note!("Listening on http://{} (context {} tokens)", listener.address, engine.context());

    let mut runner = Runner::new(&service.intake.chat, &service.stats, service.config.log);
    let worked = service.work(&mut runner, engine);
    // First, so that a client that hears of a failure finds `/health` agreeing.
    service.queue.close();
    runner.end(worked.as_ref().err());
    listener.wait_until_idle(LAST_RESPONSES);
    worked
}

impl Service {
    fn work(&self, runner: &mut Runner, engine: &mut Engine) -> Result<()> {
        let mut unsaved_since: Option<Instant> = None;
        let mut last_saved: Option<Instant> = None;
        let (mut last_step, mut is_warming) = (Instant::now(), true);
        let waker = spawn_waker()?;
        loop {
            let pause = match () {
                () if engine.is_saving() => SAVING_POLL,
                () if is_warming => WARMING_POLL,
                () => SAVE_PAUSE,
            };
            let patience = if runner.is_idle() { pause } else { Duration::ZERO };
            let (jobs, is_closed) = self.queue.take(patience);
            jobs.into_iter().for_each(|job| runner.add(job));
            if is_closed {
                runner.give_up(self.is_out_of_grace());
            }
            if !runner.is_idle() {
                match runner.step(engine)? {
                    [] => {}
                    [only] => only.unpark(),
                    many => drop(waker.send(many.to_vec())),
                }
                unsaved_since.get_or_insert_with(Instant::now);
                (last_step, is_warming) = (Instant::now(), true);
            } else if is_closed {
                return Ok(());
            } else {
                engine.save_some();
                is_warming = is_warming && engine.warm_up()?;
            }
            cuda::take_loss().map_or(Ok(()), Err)?;
            let is_a_good_time = last_step.elapsed() >= SAVE_PAUSE
                && last_saved.is_none_or(|time| time.elapsed() > SAVE_AT_MOST_EVERY);
            if unsaved_since
                .is_some_and(|time| is_a_good_time || time.elapsed() > SAVE_AT_LEAST_EVERY)
            {
                engine.save();
                (unsaved_since, last_saved) = (None, Some(Instant::now()));
            }
        }
    }

    /// On a thread of its own, since one step of the engine can take minutes.
    fn close_on_signal(&self) {
        while !signals::stop_requested() {
            thread::sleep(SIGNAL_POLL);
        }
        note!("Stopping; a second signal stops at once, without saving");
        self.stopped_at.get_or_init(Instant::now);
        self.queue.close();
    }

    fn is_out_of_grace(&self) -> bool {
        self.stopped_at.get().is_some_and(|time| time.elapsed() >= self.config.grace)
    }
}

/// Waking a thread takes microseconds, which for many streams is a good part of a step.
fn spawn_waker() -> Result<Sender<Vec<Thread>>> {
    let (sender, due) = mpsc::channel::<Vec<Thread>>();
    let wake = move || due.iter().flatten().for_each(|thread| thread.unpark());
    thread::Builder::new().name("waker".into()).spawn(wake)?;
    Ok(sender)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
