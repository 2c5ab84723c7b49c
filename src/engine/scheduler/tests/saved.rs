//! The state directory.

use std::fs;

use super::*;
use crate::util::{TestFolder, fuzz};

fn on_disk(setup: Setup, folder: &TestFolder, owner: &'static str) -> Setup {
    Setup { directory: Some((folder.path().into(), owner, 1 << 20)), ..setup }
}

fn files(folder: &TestFolder) -> Vec<PathBuf> {
    fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// One run of the program. Returns how many tokens were reused.
fn run(setup: &Setup, request: Request) -> usize {
    let mut rig = setup.start();
    let reused = rig.answer(request).1;
    rig.scheduler.close();
    reused
}

#[test]
fn a_saved_state_serves_the_same_model_and_salt_only() {
    for states in MODELS {
        let folder = TestFolder::new();
        let open = |batch, owner| on_disk(Setup::new(states, batch, 1, 4), &folder, owner);
        run(&open(16, "model"), request(&text(1, 0..300), 1));
        let (longer, setup) = (text(1, 0..310), open(3, "model"));
        assert_eq!(open(16, "other").start().answer(request(&longer, 1)).1, 0);
        let mut second = setup.start();
        assert_eq!(second.converse(&setup, &longer, 1).1, 10, "{states:?}");
        second.scheduler.close();
        assert_eq!(files(&folder).len(), 1, "a later turn replaces the earlier one");
        let salted =
            |salt: &str| Request { cache_salt: salt.into(), ..request(&text(1, 0..320), 1) };
        assert_eq!(
            ["red", "blue", "red", ""].map(|salt| run(&setup, salted(salt)) >= 310),
            [false, false, true, true]
        );
    }
}

#[test]
fn a_saved_state_knows_its_phases() {
    let folder = TestFolder::new();
    let setup = on_disk(Setup::new(MODELS[0], 300, 1, 4).on_card(), &folder, "model");
    let mut first = setup.start();
    let (history, _) = first.converse(&setup, &text(1, 0..100), 40);
    first.scheduler.close();
    assert_eq!(setup.start().converse(&setup, &history, 5).1, 40);
    assert_eq!(setup.start().answer(unseeded(&history, 5)).1, 139);
}

#[test]
fn a_conversation_is_written_before_it_is_lost_and_between_steps() {
    for (states, host_bytes) in
        MODELS.into_iter().flat_map(|states| [(states, 0), (states, 1 << 20)])
    {
        let folder = TestFolder::new();
        let setup = on_disk(Setup::new(states, 300, 1, 4).with_ram(host_bytes), &folder, "model");
        let mut rig = setup.start();
        let (history, _) = rig.converse(&setup, &text(1, 0..600), 5);
        rig.answer(request(&text(2, 0..900), 5));
        rig.scheduler.cache.finish_writing(&mut rig.scheduler.backends);
        assert_eq!(setup.start().converse(&setup, &history, 5).1, 1, "{states:?}");
    }
}

#[test]
fn a_damaged_state_is_never_trusted() {
    let folder = TestFolder::new();
    let setup = on_disk(Setup::new(MODELS[4], 16, 1, 4), &folder, "model");
    run(&setup, request(&text(1, 0..20), 1));
    let path = files(&folder).remove(0);
    let sound = fs::read(&path).unwrap();
    let accepts = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        setup.start().answer(request(&text(1, 0..30), 1)).1 > 0
    };
    assert!(accepts(&sound));
    for at in (0..sound.len()).step_by(7) {
        let mut flipped = sound.clone();
        flipped[at] ^= 0x10;
        assert!(!accepts(&sound[..at]) && !accepts(&flipped), "byte {at}");
    }
    assert!(!path.exists(), "the damaged file is still there");
}

#[test]
fn a_fuzzed_state_with_a_right_checksum_never_fails_a_prompt() {
    let folder = TestFolder::new();
    let setup = on_disk(Setup::new(MODELS[4], 24, 1, 4).on_card(), &folder, "model");
    run(&setup, request(&text(1, 0..20), 3));
    let path = files(&folder).remove(0);
    let sound = fs::read(&path).unwrap();
    fuzz("engine/cache", 500, [&sound[..sound.len() - 8]], |bytes| {
        fs::write(&path, [bytes, &hash_bytes(bytes).to_le_bytes()].concat()).unwrap();
        let mut rig = setup.start();
        let reused = rig.answer(unseeded(&text(1, 0..30), 2)).1;
        rig.answer(request(&text(1, 0..19), 2));
        reused > 0
    });
}

#[test]
fn the_directory_stays_within_its_cap_and_keeps_other_files() {
    let folder = TestFolder::new();
    let setup = Setup {
        directory: Some((folder.path().into(), "model", 5000)),
        ..Setup::new(MODELS[0], 16, 1, 4)
    };
    let notes = folder.write("notes.txt", [0; 9000]);
    (1..7).for_each(|seed| _ = run(&setup, request(&text(seed, 0..100), 1)));
    assert_eq!(files(&folder).len(), 3);
    assert!(notes.exists());
}

#[test]
fn a_state_is_checked_while_others_run() {
    for is_damaged in [false, true] {
        let folder = TestFolder::new();
        let setup = on_disk(Setup::new(MODELS[2], 300, 2, 8), &folder, "model");
        run(&setup, request(&text(1, 0..300), 1));
        let path = files(&folder).remove(0);
        let mut bytes = fs::read(&path).unwrap();
        bytes[2000] ^= u8::from(is_damaged);
        fs::write(path, bytes).unwrap();
        let mut rig = setup.start();
        rig.add(request(&text(2, 0..20), 300));
        let id = rig.add(request(&text(1, 0..310), 5));
        rig.step();
        assert_eq!(rig.scheduler.load_report().waiting, 1);
        rig.finish();
        assert_eq!(rig.reused(id), if is_damaged { 0 } else { 300 });
        assert_eq!(rig.tokens[&id], setup.alone(request(&text(1, 0..310), 5)));
    }
}
