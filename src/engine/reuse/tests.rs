use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::engine::layout::Layout;
use crate::engine::toy::Toy;
use crate::plan::{KvFormat, State, StateShape};
use crate::util::{Rng, Size, fuzz, hash_bytes};

const PLAIN: State = State::Cache { width: 8, window: None };
const WINDOWED: State = State::Cache { width: 8, window: Some(5) };
const RECURRENT: State = State::Recurrent { floats: 2, journal: 0 };
const MODELS: [&[State]; 4] =
    [&[PLAIN], &[WINDOWED, PLAIN], &[RECURRENT, PLAIN], &[PLAIN, WINDOWED, RECURRENT]];
const CONTEXT: usize = 300;

struct Session {
    sequence: Sequence,
    archive: Archive,
}

impl Session {
    fn new(states: &[State], batch: usize, parking_bytes: usize) -> Self {
        let shape = StateShape::single(CONTEXT, batch, KvFormat::F16);
        let backend = Box::new(Toy::with_states(states, &shape));
        let sequence = Sequence::new(backend, Layout::new(states, shape), 4);
        Self { sequence, archive: Archive::new(parking_bytes, None) }
    }

    fn on_disk(states: &[State], batch: usize, folder: &Path, owner: &str, cap: u64) -> Self {
        let mut session = Self::new(states, batch, 0);
        let owner = Owner { name: owner.into(), contents: 0, shards: Vec::new() };
        let directory = StateDir::open(folder, Size(cap), owner, &session.sequence.layout);
        session.archive.directory = Some(directory.unwrap());
        session
    }

    /// Returns how many tokens were computed, and the logits.
    fn feed(&mut self, prompt: &[u32]) -> (usize, Vec<f32>) {
        let mut go_on = |_| Ok(ControlFlow::Continue(()));
        let prefill =
            self.archive.feed(&mut self.sequence, prompt, usize::MAX, &mut go_on).unwrap();
        (prefill.total - prefill.reused, self.sequence.backend.logits(0).unwrap().to_vec())
    }

    /// Like `feed`, holding the logits to those of a fresh start.
    fn computed(&mut self, states: &[State], prompt: &[u32]) -> usize {
        let (computed, logits) = self.feed(prompt);
        assert_eq!(logits, Self::new(states, 7, 0).feed(prompt).1, "{states:?}");
        computed
    }

    fn reply(&mut self, tokens: impl IntoIterator<Item = u32>) {
        tokens.into_iter().for_each(|token| self.sequence.step(&[token], Wanted::Last).unwrap());
    }

    fn close(mut self) {
        self.archive.persist(&mut self.sequence);
    }
}

struct Folder(PathBuf);

impl Folder {
    fn new() -> Self {
        Self(std::env::temp_dir().join(format!("pulsar-states-{:x}", Rng::fresh_seed())))
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn ids(range: std::ops::Range<u32>) -> Vec<u32> {
    range.collect()
}

#[test]
fn reuse_never_changes_the_logits() {
    for (seed, states) in (0..12).zip(MODELS.iter().cycle()) {
        let (mut rng, folder) = (Rng::new(seed), Folder::new());
        let mut session = Session::on_disk(states, 1 + rng.below(20), &folder.0, "model", 1 << 14);
        session.archive.capacity_bytes = rng.below(6000);
        let mut history = vec![Vec::new()];
        for _ in 0..25 {
            let mut prompt = history[rng.below(history.len())].clone();
            prompt.truncate(rng.below(2 * prompt.len()).min(200));
            prompt.extend((0..=rng.below(40)).map(|_| rng.below(3) as u32));
            if rng.below(5) == 0 {
                let failing = [&prompt[..], &[1, 2, Toy::POISON]].concat();
                let mut go_on = |_| Ok(ControlFlow::Continue(()));
                assert!(
                    session
                        .archive
                        .feed(&mut session.sequence, &failing, usize::MAX, &mut go_on)
                        .is_err()
                );
            }
            session.computed(states, &prompt);
            session.reply(0..rng.below(30) as u32);
            history.push(session.sequence.tokens().to_vec());
        }
    }
}

#[test]
fn a_follow_up_a_retry_and_a_return_compute_only_what_is_new() {
    for states in MODELS {
        let mut session = Session::new(states, 16, 1 << 20);
        assert_eq!(session.computed(states, &ids(0..100)), 100);
        session.reply(100..140);
        assert_eq!(session.computed(states, &ids(0..150)), 10, "follow-up, {states:?}");
        session.reply(500..540);
        assert!(session.computed(states, &ids(0..150)) <= PROMPT_TAIL, "retry, {states:?}");
        session.reply(150..190);
        assert_eq!(session.computed(states, &ids(900..950)), 50);
        assert_eq!(session.computed(states, &ids(0..200)), 10, "return, {states:?}");
    }
}

#[test]
fn a_cancelled_prompt_goes_on_from_its_last_chunk() {
    for states in MODELS {
        let mut session = Session::new(states, 16, 0);
        let mut impatient = |prefill: Prefill| {
            Ok(if prefill.done < 48 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        let prefill =
            session.archive.feed(&mut session.sequence, &ids(0..100), usize::MAX, &mut impatient);
        assert_eq!(prefill.unwrap(), Prefill { reused: 0, done: 48, total: 100 });
        assert_eq!(session.computed(states, &ids(0..100)), 52);
    }
}

#[test]
fn parked_conversations_stay_within_their_capacity() {
    let mut session = Session::new(&[PLAIN], 16, 4000);
    for first in 0..10 {
        session.feed(&ids(first * 1000..first * 1000 + 100));
    }
    let sizes: Vec<usize> = session.archive.parked.iter().map(|(_, state)| state.len()).collect();
    assert_eq!(sizes, [1600, 1600]);
}

#[test]
fn a_saved_state_serves_the_same_model_only() {
    for states in MODELS {
        let folder = Folder::new();
        let open = |batch, owner| Session::on_disk(states, batch, &folder.0, owner, 1 << 20);
        let mut first = open(16, "model");
        first.feed(&ids(0..100));
        first.close();
        assert_eq!(open(16, "other").computed(states, &ids(0..110)), 110);
        let mut second = open(3, "model");
        assert_eq!(second.computed(states, &ids(0..110)), 10, "{states:?}");
        second.close();
        assert_eq!(folder.files().len(), 1, "a later turn replaces the earlier one");
    }
}

#[test]
fn a_damaged_state_is_never_trusted() {
    let (states, folder) = (MODELS[3], Folder::new());
    let open = || Session::on_disk(states, 16, &folder.0, "model", 1 << 20);
    let mut first = open();
    first.feed(&ids(0..20));
    first.close();
    let path = folder.files().remove(0);
    let sound = fs::read(&path).unwrap();
    let Session { sequence, archive } = open();
    let accepts = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        archive.directory.as_ref().unwrap().open_checked(&path, &sequence.layout).is_ok()
    };
    assert!(accepts(&sound));
    for at in (0..sound.len()).step_by(3) {
        let mut flipped = sound.clone();
        flipped[at] ^= 0x10;
        assert!(!accepts(&sound[..at]) && !accepts(&flipped), "byte {at}");
    }
    assert_eq!(open().computed(states, &ids(0..30)), 30);
    assert!(!path.exists(), "the damaged file is still there");
}

#[test]
fn a_fuzzed_state_with_a_right_checksum_never_fails_a_prompt() {
    let (states, folder) = (MODELS[3], Folder::new());
    let open = || Session::on_disk(states, 16, &folder.0, "model", 1 << 20);
    let mut first = open();
    first.feed(&ids(0..12));
    first.close();
    let path = folder.files().remove(0);
    let sound = fs::read(&path).unwrap();
    fuzz("engine/reuse", 500, [&sound[..sound.len() - 8]], |bytes| {
        fs::write(&path, [bytes, &hash_bytes(bytes).to_le_bytes()].concat()).unwrap();
        let mut session = open();
        let directory = session.archive.directory.take().unwrap();
        let checked = directory.open_checked(&path, &session.sequence.layout);
        let Ok((outline, mut file)) = checked else { return false };
        session.sequence.restore(&outline, &ids(0..30), &mut file).unwrap();
        let computed = session.feed(&ids(0..30)).0;
        session.feed(&ids(0..9));
        computed < 30
    });
}

#[test]
fn the_directory_stays_within_its_cap_and_keeps_other_files() {
    let folder = Folder::new();
    let mut session = Session::on_disk(&[PLAIN], 16, &folder.0, "model", 5000);
    fs::write(folder.0.join("notes.txt"), [0; 9000]).unwrap();
    for first in 0..10 {
        session.feed(&ids(first * 1000..first * 1000 + 100));
    }
    assert_eq!(folder.files().len(), 3);
    assert!(folder.0.join("notes.txt").exists());
}
