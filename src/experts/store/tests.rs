use std::fs;
use std::path::PathBuf;

use super::*;
use crate::experts::catalog::byte_bank;
use crate::util::{Rng, TestFolder};

const EXPERTS: usize = 6;
const TOP_K: usize = 2;

/// Three banks of two sizes in two shards, with odd offsets, and files that end inside a sector.
struct Model {
    catalog: Catalog,
    paths: Vec<PathBuf>,
    shards: [Vec<u8>; 2],
    _folder: TestFolder,
}

impl Model {
    fn new(large_bytes: usize) -> Self {
        let first = byte_bank(0, EXPERTS, TOP_K, 5_004, 32);
        let second = byte_bank(1, EXPERTS, TOP_K, 5_004, 100_001);
        let mut third = byte_bank(2, EXPERTS, TOP_K, large_bytes, 96);
        third.matrices.iter_mut().for_each(|matrix| matrix.shard = 1);
        let mut rng = Rng::new(1);
        let shards = [100_001 + 3 * EXPERTS * 5_004, 96 + 3 * EXPERTS * large_bytes]
            .map(|bytes| (0..bytes).map(|_| rng.next_u64() as u8).collect::<Vec<_>>());
        let folder = TestFolder::new();
        let paths = vec![folder.write("a", &shards[0]), folder.write("b", &shards[1])];
        Self { catalog: Catalog::new(&[first, second, third]), paths, shards, _folder: folder }
    }

    fn store(&self, io: Io, cache_bytes: usize, faults: &str) -> Store {
        let options =
            Options { cache_bytes, io, faults: faults.parse().unwrap(), ..Options::default() };
        let usage = Arc::new(Usage::new(&self.catalog));
        let shards =
            Vec::from_iter(self.paths.iter().flat_map(|path| Shard::holding(path, Vec::new())));
        Store::new(self.catalog.clone(), &shards, options, usage).unwrap()
    }

    fn check(&self, store: &Store, lease: Lease, case: &str) {
        store.wait(lease).unwrap_or_else(|error| panic!("{case}: {error}"));
        for (got, extent) in store.matrices(lease).into_iter().zip(self.catalog.extents(lease.id)) {
            let want = &self.shards[extent.shard][extent.file_offset as usize..][..extent.bytes];
            assert!(got == want, "{case}: {lease:?} differs from the file");
        }
    }

    fn fetch_and_check(&self, store: &mut Store, id: u32) {
        let lease = store.fetch(ExpertId(id)).unwrap();
        self.check(store, lease, "fetch");
        store.release(lease);
    }
}

/// Decodes as a back end does, with look-ahead that is mostly wrong, while a warm start runs.
fn decode(model: &Model, store: &mut Store, seed: u64, case: &str) {
    let mut rng = Rng::new(seed);
    store.preload(&Vec::from_iter(model.catalog.ids()));
    for layer in 0..45 {
        let mut pick = |layer: usize| model.catalog.id(BankId(layer % 3), rng.below(EXPERTS));
        let picks = [(); TOP_K].map(|()| pick(layer));
        picks.iter().for_each(|&id| store.heat_mut().touch(id));
        let mut leases = picks.map(|id| store.fetch(id).expect("one row's picks fit")).to_vec();
        store.drop_guesses(BankId(layer % 3));
        (0..TOP_K).for_each(|_| store.guess(pick(layer + 1)));
        while !leases.is_empty() {
            let lease = leases.remove(store.wait_any(&leases).unwrap());
            model.check(store, lease, case);
            if rng.below(4) == 0 { store.release_and_drop(lease) } else { store.release(lease) }
        }
        if layer % 3 == 2 {
            store.heat_mut().tick();
        }
    }
}

#[test]
fn experts_match_the_file_in_every_mode_however_reads_are_cut_or_reordered() {
    let model = Model::new(600_004);
    let faults = ["", "short,interrupt,reorder", "reorder,no-uring", "short,no-direct"];
    for (io, faults) in Io::ALL.into_iter().flat_map(|io| faults.map(|faults| (io, faults))) {
        for (seed, cache_bytes) in [(1, 0), (2, model.catalog.total_slot_bytes() / 2)] {
            let case = format!("{io:?}, {cache_bytes} bytes, seed={seed},{faults}");
            let mut store = model.store(io, cache_bytes, &format!("seed={seed},{faults}"));
            decode(&model, &mut store, seed, &case);
            let done = store.usage().snapshot();
            assert!(done.disk_reads > 0 && done.host_evictions > 0, "{case}: {done:?}");
        }
    }
}

#[test]
fn a_failed_read_is_reported_and_the_next_fetch_succeeds() {
    let model = Model::new(8_000);
    for io in Io::ALL {
        let mut store = model.store(io, 0, "fail=2");
        let lease = store.fetch(ExpertId(0)).unwrap();
        let error = store.wait(lease).unwrap_err().to_string();
        assert!(error.contains("cannot read an expert") && error.contains("os error 5"), "{error}");
        assert!(store.is_ready(lease).is_err() && !store.holds(ExpertId(0)));
        store.release(lease);
        model.fetch_and_check(&mut store, 0);
    }
}

#[test]
fn a_failed_preload_is_read_again_on_demand() {
    let model = Model::new(8_000);
    let mut store = model.store(Io::Uring, 0, "fail=1");
    store.preload(&[ExpertId(3)]);
    store.await_idle();
    assert!(!store.holds(ExpertId(3)));
    model.fetch_and_check(&mut store, 3);
}

#[test]
fn a_file_truncated_while_running_is_named() {
    for io in Io::ALL {
        let model = Model::new(8_000);
        let mut store = model.store(io, 0, "");
        let file = fs::File::options().write(true).open(&model.paths[1]).unwrap();
        file.set_len(model.shards[1].len() as u64 - 1).unwrap();
        let lease = store.fetch(ExpertId(17)).unwrap();
        let error = store.wait(lease).unwrap_err().to_string();
        assert!(error.contains("/b: the file was truncated"), "{io:?}: {error}");
        store.release(lease);
        model.fetch_and_check(&mut store, 0);
    }
}

#[test]
fn a_fetch_is_refused_only_when_leases_hold_every_slot() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, 0, "slow=5");
    store.preload(&[ExpertId(0)]);
    store.guess(ExpertId(1));
    let leases = [2, 3].map(|id| store.fetch(ExpertId(id)).unwrap());
    assert_eq!(store.fetch(ExpertId(4)), None);
    leases.iter().for_each(|&lease| model.check(&store, lease, "in a slot that was given up"));
    store.release(leases[0]);
    model.fetch_and_check(&mut store, 4);
}

#[test]
fn a_guess_never_evicts_a_hotter_expert() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, 0, "");
    for id in [0, 0, 0, 1, 1, 1] {
        store.heat_mut().touch(ExpertId(id));
        model.fetch_and_check(&mut store, id);
    }
    store.guess(ExpertId(7));
    store.await_idle();
    assert_eq!([0, 1, 7].map(|id| store.holds(ExpertId(id))), [true, true, false]);
}

#[test]
fn a_right_guess_is_counted_and_not_read_twice() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, 0, "");
    store.guess(ExpertId(6));
    store.guess(ExpertId(7));
    store.await_idle();
    store.usage().record(ExpertId(7), Tier::Ram, 1);
    model.fetch_and_check(&mut store, 7);
    store.drop_guesses(BankId(1));
    store.usage().record(ExpertId(6), Tier::Ram, 1);
    let done = store.usage().snapshot();
    assert_eq!((done.guesses, done.right_guesses, done.disk_reads), (2, 1, 6));
    assert_eq!((done.disk_hits, done.ram_hits), (1, 1));
}

#[test]
fn a_warm_start_keeps_the_first_experts_named_and_evicts_nothing() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, 0, "");
    store.preload(&[9, 2, 5, 14].map(ExpertId));
    store.await_idle();
    let held: Vec<_> = model.catalog.ids().filter(|&id| store.holds(id)).collect();
    assert_eq!(held, [2, 9, 14].map(ExpertId));
    assert_eq!([9, 5].map(|id| store.usage().tier(ExpertId(id))), [Tier::Ram, Tier::Disk]);
}

#[test]
fn an_expert_written_back_is_served_without_a_read() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, 0, "");
    let lease = store.fetch(ExpertId(0)).unwrap();
    store.wait(lease).unwrap();
    store.release_as(lease, ExpertId(8));
    let again = store.fetch(ExpertId(8)).unwrap();
    assert!(store.is_ready(again).unwrap() && !store.holds(ExpertId(0)));
    assert_eq!((store.offset(again), store.usage().disk_reads.get()), (store.offset(lease), 3));
}

#[test]
fn a_prompt_leaves_its_favourites_in_a_cold_cache_and_a_warm_one_as_it_was() {
    let model = Model::new(16_000);
    let mut store = model.store(Io::Uring, model.catalog.bytes_of(&[4, TOP_K]), "");
    assert_eq!(store.slots(0), 4);
    for favourites in [[1, 4, 8], [2, 3, 9]] {
        for id in 0..12 {
            store
                .heat_mut()
                .count_prefill(ExpertId(id), if favourites.contains(&id) { 99 } else { 1 });
            model.fetch_and_check(&mut store, id);
        }
        store.heat_mut().credit_prefill();
        assert_eq!([1, 4, 8].map(|id| store.holds(ExpertId(id))), [true; 3]);
    }
}
