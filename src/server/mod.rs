//! The HTTP server.
//!
//! Each connection has a thread, which reads a request ([`api`]), renders and tokenizes it, and
//! puts a [`job`] in the [`queue`]. The engine stays on the thread that loaded it, and runs one job
//! at a time. It never waits for a client: [`relay`] writes its updates out.

mod access;
mod alignment;
mod api;
mod http;
mod job;
mod oversize;
mod queue;
mod refusal;
mod relay;
mod reply;
mod routes;
mod stats;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

pub use access::Access;
use api::Items;
pub use http::Listener;
use job::Job;
use queue::Queue;
use stats::Stats;

use crate::chat::Chat;
use crate::engine::{Engine, Model, Outcome, Sampling};
use crate::error::{Result, note};
use crate::experts::{Snapshot, Usage};
use crate::sys::{cuda, signals};

const SIGNAL_POLL: Duration = Duration::from_millis(50);
const LAST_RESPONSES: Duration = Duration::from_secs(2);
/// Saving can take seconds, so it waits for a pause, unless none comes.
const SAVE_PAUSE: Duration = Duration::from_secs(2);
const SAVE_AT_MOST_EVERY: Duration = Duration::from_secs(60);
const SAVE_AT_LEAST_EVERY: Duration = Duration::from_secs(600);

pub struct Config {
    /// The model's name in responses.
    pub name: String,
    pub access: Access,
    /// For what a request leaves unsaid.
    pub sampling: Sampling,
    pub max_waiting: usize,
    /// How long the running reply may go on after a signal to stop.
    pub grace: Duration,
    /// Hears of each generation, and of what the expert tiers did for it.
    pub log: fn(&Outcome, &Snapshot),
}

/// What the threads share.
struct Service {
    config: Config,
    model: Arc<Model>,
    chat: Chat,
    usage: Arc<Usage>,
    context_tokens: usize,
    queue: Queue<Job>,
    items: Arc<Items>,
    stats: Mutex<Stats>,
    preparing: Mutex<()>,
    stopped_at: OnceLock<Instant>,
}

/// Serves until SIGINT, SIGTERM or the loss of the GPU.
pub fn serve(listener: &Listener, engine: &mut Engine, chat: Chat, config: Config) -> Result<()> {
    let service = Arc::new(Service {
        model: Arc::clone(&engine.model),
        chat,
        usage: Arc::clone(&engine.usage),
        context_tokens: engine.context(),
        queue: Queue::new(config.max_waiting),
        items: Arc::default(),
        stats: Mutex::new(Stats::new()),
        preparing: Mutex::default(),
        stopped_at: OnceLock::new(),
        config,
    });
    // A card that failed while the model loaded is not one that it runs on.
    cuda::take_loss();
    signals::catch_stop();
    let (attendant, watcher) = (Arc::clone(&service), Arc::clone(&service));
    listener.spawn(move |connection, refusal| attendant.attend(connection, refusal))?;
    thread::Builder::new().name("signals".into()).spawn(move || watcher.close_on_signal())?;
    note!("Listening on http://{} (context {} tokens)", listener.address, service.context_tokens);

    let worked = service.work(engine).inspect_err(|_| service.queue.close());
    listener.wait_until_idle(LAST_RESPONSES);
    worked
}

impl Service {
    fn work(&self, engine: &mut Engine) -> Result<()> {
        let mut unsaved_since: Option<Instant> = None;
        let mut last_saved: Option<Instant> = None;
        while !self.queue.is_closed() {
            let next = self.queue.take(SAVE_PAUSE);
            if let Some((job, claim)) = &next {
                self.run(job, claim, engine)?;
                unsaved_since.get_or_insert_with(Instant::now);
            }
            cuda::take_loss().map_or(Ok(()), Err)?;
            let is_a_good_time =
                next.is_none() && last_saved.is_none_or(|time| time.elapsed() > SAVE_AT_MOST_EVERY);
            if unsaved_since
                .is_some_and(|time| is_a_good_time || time.elapsed() > SAVE_AT_LEAST_EVERY)
            {
                engine.save();
                (unsaved_since, last_saved) = (None, Some(Instant::now()));
            }
        }
        Ok(())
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
