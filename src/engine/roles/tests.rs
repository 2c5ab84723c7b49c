use super::*;
use crate::engine::ContextSize;
use crate::engine::budget::{Budget, Needs};
use crate::engine::vram::MARGIN_BYTES;
use crate::util::{GIB, Size};

const G: usize = GIB as usize;
const M: usize = 1 << 20;
const LAYERS: usize = 64;
/// In GB/s.
const X16: f64 = 25.0;
const X1: f64 = 0.8;

/// Sizes in MiB. Attention and the dense network are those of one layer.
#[derive(Clone, Copy)]
struct Model {
    attention: usize,
    network: usize,
    head: usize,
    experts: usize,
    latent: bool,
}

const GIANT_LATENT: Model =
    Model { attention: 176, network: 32, head: 1024, experts: 200 << 10, latent: true };
const GIANT: Model = Model { attention: 80, latent: false, ..GIANT_LATENT };
const SMALL: Model = Model { attention: 12, network: 0, head: 512, experts: 18 << 10, ..GIANT };
const DENSE: Model = Model { attention: 80, network: 240, head: 1024, experts: 0, latent: false };

/// Each card's free GiB and link.
fn cards(cards: &[(usize, f64)]) -> Vec<Offer> {
    let offer = |(index, &(gib, link)): (usize, &(usize, f64))| Offer {
        index,
        name: "card".into(),
        traits: Traits { multiprocessors: 36, tensor_cores: true, dependent_launch: false },
        free_bytes: gib * G,
        margin_bytes: MARGIN_BYTES,
        link_bytes_per_s: Some(link * 1e9),
        unified: false,
    };
    cards.iter().enumerate().map(offer).collect()
}

fn usual() -> Options {
    Options::new(ContextSize::Exactly(4096))
}

/// On a host with 115 GiB available.
fn try_plan(offers: &[Offer], model: Model, options: &Options) -> Result<(Roles, Budget)> {
    let state_bytes = |shape: StateShape| shape.context << 10;
    let load = Load {
        trained_context: 1 << 17,
        full_cache_bytes: model.experts * M,
        expert_bytes: 12 * M,
        latent: model.latent,
        footprint: &|_, shape| Footprint {
            dense_bytes: (LAYERS * (model.attention + model.network) + model.head) * M,
            state_bytes: LAYERS * state_bytes(shape),
            scratch_bytes: 16 * M + (shape.batch << 18),
            transit_bytes: 256 * M,
            spare_bytes: M,
            host_bytes: G / 2,
        },
        sections: &|cut, shape| {
            let mib = model.attention + if cut == Cut::Layer { model.network } else { 0 };
            vec![SectionBytes { dense_bytes: mib * M, state_bytes: state_bytes(shape) }; LAYERS]
        },
    };
    let needs = |_: &Roles, _: &StateShape| Needs {
        least_cache_bytes: load.full_cache_bytes.min(96 * M),
        full_cache_bytes: load.full_cache_bytes,
        ..Needs::default()
    };
    Host { available_bytes: 115 * G, needs: &needs }.plan(offers, &load, options)
}

/// Also checks that no device is given more than it has.
fn plan(offers: &[Offer], model: Model, options: &Options) -> Roles {
    let roles = try_plan(offers, model, options).unwrap().0;
    assert!(roles.vram.total_bytes() <= roles.main_offer().free_bytes);
    for (duty, offer) in roles.duties.iter().zip(offers) {
        assert!(duty.bytes() + MARGIN_BYTES <= offer.free_bytes, "{roles}");
    }
    roles
}

fn names(roles: &Roles) -> Vec<String> {
    let names = |device| Vec::from_iter(roles.of(device).iter().map(|role| role.0)).join(" ");
    (0..roles.offers.len()).map(names).collect()
}

#[test]
fn of_two_16_gb_cards_the_one_on_an_x1_link_never_streams() {
    let machine = cards(&[(16, X1), (15, X16)]);
    let roles = plan(&machine, GIANT_LATENT, &usual());
    assert_eq!(names(&roles), ["attention resident", "main"]);
    assert_eq!((roles.duties[0].sections, roles.vram.overflow_bytes()), (LAYERS, 0));
    assert!(roles.vram.cache_bytes > 9 * G);
    assert_eq!((roles.used(), roles.split().sections), (vec![1, 0], vec![1; LAYERS]));

    let roles = plan(&machine, GIANT, &usual());
    assert_eq!(names(&roles), ["resident", "main"]);
    assert!(roles.duties[0].spare_bytes > 15 * G);
    assert!(roles.to_string().contains("link 25.0 GB/s\n  streams experts: no link is clearly"));
}

#[test]
fn of_24_and_32_gb_the_larger_leads_and_is_left_alone_if_it_is_enough() {
    let machine = cards(&[(24, X16), (32, 0.9 * X16)]);
    assert_eq!(names(&plan(&machine, GIANT, &usual())), ["resident", "main"]);
    for model in [SMALL, DENSE] {
        let roles = plan(&machine, model, &usual());
        assert_eq!(names(&roles), ["idle", "main"]);
        assert!(roles.vram.resident && roles.used() == [1]);
    }
    // Beside 32 GiB, this attention leaves the cache enough.
    assert_eq!(names(&plan(&machine, GIANT_LATENT, &usual())), ["resident", "main"]);
}

#[test]
fn one_8_gb_card_keeps_the_weights_that_do_not_fit_in_ram() {
    let (roles, budget) = try_plan(&cards(&[(8, X16)]), GIANT_LATENT, &usual()).unwrap();
    assert_eq!((names(&roles), roles.are_news()), (vec!["main".to_owned()], false));
    assert!(roles.vram.overflow_bytes() > 6 * G && roles.vram.total_bytes() <= 8 * G);
    assert!(budget.needs.weight_bytes > roles.vram.overflow_bytes());
}

#[test]
fn three_cards_take_three_roles_and_no_expert_has_two_places() {
    let machine = cards(&[(8, X16 / 4.0), (16, X16), (12, X1)]);
    let roles = plan(&machine, GIANT_LATENT, &usual());
    assert_eq!(names(&roles), ["resident", "main", "attention resident"]);
    assert!(roles.duties[2].sections < LAYERS && roles.vram.overflow_bytes() == 0);

    let roles = plan(&machine, SMALL, &usual());
    assert_eq!(names(&roles), ["idle", "main", "resident"]);
    assert_eq!(roles.expert_bytes(), SMALL.experts * M);
}

#[test]
fn a_dense_model_is_split_by_layer_over_as_few_cards_as_it_needs() {
    let roles = plan(&cards(&[(16, X16), (16, X1), (8, X16)]), DENSE, &usual());
    assert_eq!(names(&roles), ["main", "layers", "idle"]);
    assert!(roles.vram.overflow_bytes() == 0 && roles.sites.is_sorted());

    let roles = plan(&cards(&[(10, X16); 3]), DENSE, &usual());
    assert_eq!(names(&roles), ["main", "layers", "layers"]);
    assert_eq!(roles.vram.overflow_bytes(), 0);
    assert!(plan(&cards(&[(8, X16); 2]), DENSE, &usual()).vram.overflow_bytes() > 0);
}

#[test]
fn settings_override_each_choice() {
    let machine = cards(&[(16, X16), (16, X1)]);
    let with = |model, options: Options| names(&plan(&machine, model, &options));
    assert_eq!(with(GIANT, Options { gpu: Gpu::Index(1), ..usual() }), ["resident", "main"]);
    assert_eq!(with(GIANT, Options { tiers: false, ..usual() }), ["main", "idle"]);
    let options = Options { attention_gpu: Gpu::Off, ..usual() };
    assert_eq!(with(GIANT_LATENT, options), ["main", "resident"]);

    let options = Options { attention_gpu: Gpu::Index(0), tiers: false, ..usual() };
    assert_eq!(with(GIANT, options.clone()), ["attention", "main"]);
    let options = Options { attention_vram: Some(Size(GIB)), ..options };
    assert_eq!(plan(&machine, GIANT, &options).duties[0].sections, 1024 / 84);
    assert!(
        try_plan(&machine, GIANT, &Options { attention_gpu: Gpu::Index(2), ..usual() }).is_err()
    );
}

#[test]
fn unified_memory_has_one_budget_and_one_cache_with_room_to_spare() {
    let spark = [Offer { free_bytes: usize::MAX, unified: true, ..cards(&[(0, X16)]).remove(0) }];
    let (roles, budget) = try_plan(&spark, GIANT_LATENT, &usual()).unwrap();
    assert_eq!((names(&roles), roles.expert_bytes()), (vec!["main unified".to_owned()], 0));
    assert!(budget.needs.weight_bytes > 14 * G && budget.cache_bytes > 70 * G, "{budget}");
    assert!(budget.total_bytes() < 95 * G, "{budget}");

    let greedy = Options { host_cache: Some(Size(100_000_000_000)), ..usual() };
    let error = try_plan(&spark, GIANT_LATENT, &greedy).unwrap_err().to_string();
    assert!(error.contains("try --cache-gb"), "{error}");

    let (roles, budget) = try_plan(&spark, SMALL, &usual()).unwrap();
    assert!(roles.vram.resident && budget.cache_bytes < G, "{budget}");
    assert!((19 * G..23 * G).contains(&budget.total_bytes()), "{budget}");
}
