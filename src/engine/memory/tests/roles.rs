use super::*;

/// On a host with 115 GiB available.
fn try_plan(devices: &[DeviceInfo], model: Model, options: &Options) -> Result<(Roles, Budget)> {
    place(115, devices, model, options).map(|placed| (placed.roles.unwrap(), placed.budget))
}

fn roles_of(devices: &[DeviceInfo], model: Model, options: &Options) -> Roles {
    try_plan(devices, model, options).unwrap().0
}

fn names(roles: &Roles) -> Vec<String> {
    let names = |device| Vec::from_iter(roles.of(device).iter().map(|role| role.0)).join(" ");
    (0..roles.assignments.len()).map(names).collect()
}

#[test]
fn of_two_16_gb_cards_the_one_on_an_x1_link_never_streams() {
    let machine = cards(&[(16, X1), (15, X16)]);
    let roles = roles_of(&machine, GIANT_LATENT, &usual());
    assert_eq!(names(&roles), ["attention resident", "main"]);
    assert_eq!((roles.assignments[0].sections, roles.vram.overflow_bytes()), (LAYERS, 0));
    assert!(roles.vram.cache_bytes > 9 * G);
    assert_eq!((roles.used(), roles.split().sections), (vec![1, 0], vec![1; LAYERS]));

    let roles = roles_of(&machine, GIANT, &usual());
    assert_eq!(names(&roles), ["resident", "main"]);
    assert!(roles.assignments[0].spare_bytes > 15 * G);
    assert!(roles.to_string().contains("link 25.0 GB/s\n  streams experts: no link is clearly"));
}

#[test]
fn of_24_and_32_gb_the_larger_leads_and_is_left_alone_if_it_is_enough() {
    let machine = cards(&[(24, X16), (32, 0.9 * X16)]);
    assert_eq!(names(&roles_of(&machine, GIANT, &usual())), ["resident", "main"]);
    for model in [SMALL, DENSE] {
        let roles = roles_of(&machine, model, &usual());
        assert_eq!(names(&roles), ["idle", "main"]);
        assert!(roles.vram.resident && roles.used() == [1]);
    }
    // Beside 32 GiB, this attention leaves the cache enough.
    assert_eq!(names(&roles_of(&machine, GIANT_LATENT, &usual())), ["resident", "main"]);
}

#[test]
fn one_8_gb_card_keeps_the_weights_that_do_not_fit_in_ram() {
    let (roles, budget) = try_plan(&cards(&[(8, X16)]), GIANT_LATENT, &usual()).unwrap();
    assert_eq!((names(&roles), roles.are_news()), (vec!["main".to_owned()], false));
    assert!(roles.vram.overflow_bytes() > 6 * G && roles.vram.total_bytes() <= 8 * G);
    assert!(budget.weight_bytes > roles.vram.overflow_bytes());
}

#[test]
fn three_cards_take_three_roles_and_no_expert_has_two_places() {
    let machine = cards(&[(8, X16 / 4.0), (16, X16), (12, X1)]);
    let roles = roles_of(&machine, GIANT_LATENT, &usual());
    assert_eq!(names(&roles), ["resident", "main", "attention resident"]);
    assert!(roles.assignments[2].sections < LAYERS && roles.vram.overflow_bytes() == 0);

    let roles = roles_of(&machine, SMALL, &usual());
    assert_eq!(names(&roles), ["idle", "main", "resident"]);
    assert_eq!(roles.expert_bytes(), SMALL.experts * M);
}

#[test]
fn a_dense_model_is_split_by_layer_over_as_few_cards_as_it_needs() {
    let roles = roles_of(&cards(&[(16, X16), (16, X1), (8, X16)]), DENSE, &usual());
    assert_eq!(names(&roles), ["main", "layers", "idle"]);
    assert!(roles.vram.overflow_bytes() == 0 && roles.sites.is_sorted());

    let roles = roles_of(&cards(&[(10, X16); 3]), DENSE, &usual());
    assert_eq!(names(&roles), ["main", "layers", "layers"]);
    assert_eq!(roles.vram.overflow_bytes(), 0);
    assert!(roles_of(&cards(&[(8, X16); 2]), DENSE, &usual()).vram.overflow_bytes() > 0);
}

#[test]
fn settings_override_each_choice() {
    let machine = cards(&[(16, X16), (16, X1)]);
    let with = |model, options: Options| names(&roles_of(&machine, model, &options));
    assert_eq!(with(GIANT, Options { gpu: Gpu::Index(1), ..usual() }), ["resident", "main"]);
    assert_eq!(with(GIANT, Options { tiers: false, ..usual() }), ["main", "idle"]);
    let options = Options { attention_gpu: Gpu::Off, ..usual() };
    assert_eq!(with(GIANT_LATENT, options), ["main", "resident"]);

    let options = Options { attention_gpu: Gpu::Index(0), tiers: false, ..usual() };
    assert_eq!(with(GIANT, options.clone()), ["attention", "main"]);
    let options = Options { attention_vram: Some(Size(GIB)), ..options };
    assert_eq!(roles_of(&machine, GIANT, &options).assignments[0].sections, 1024 / 84);
    assert!(
        try_plan(&machine, GIANT, &Options { attention_gpu: Gpu::Index(2), ..usual() }).is_err()
    );
}

#[test]
fn unified_memory_has_one_budget_and_one_cache_with_room_to_spare() {
    let spark =
        [DeviceInfo { free_bytes: usize::MAX, unified: true, ..cards(&[(0, X16)]).remove(0) }];
    let (roles, budget) = try_plan(&spark, GIANT_LATENT, &usual()).unwrap();
    assert_eq!((names(&roles), roles.expert_bytes()), (vec!["main unified".to_owned()], 0));
    assert!(budget.weight_bytes > 14 * G && budget.cache_bytes > 70 * G, "{budget}");
    assert!(budget.total_bytes() < 95 * G, "{budget}");

    let greedy = Options { host_cache: Some(Size(100_000_000_000)), ..usual() };
    let error = try_plan(&spark, GIANT_LATENT, &greedy).unwrap_err().to_string();
    assert!(error.contains("try --cache-gb"), "{error}");

    let (roles, budget) = try_plan(&spark, SMALL, &usual()).unwrap();
    assert!(roles.vram.resident && budget.cache_bytes < G, "{budget}");
    assert!((19 * G..23 * G).contains(&budget.total_bytes()), "{budget}");
}
