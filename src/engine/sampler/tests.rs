use super::*;
use crate::engine::toy::Toy;

/// Each token's share of many draws, and how often all logits were read for them.
fn shares(logits: &[f32], sampling: Sampling, allowed: fn(u32) -> bool) -> (Vec<f32>, usize) {
    const DRAWS: usize = 4000;
    let mut backend = Toy::with_logits(logits);
    let sampling = Sampling { seed: Some(1), ..sampling };
    let mut sampler = Sampler::new(&sampling, logits.len(), &[]);
    let (mut shares, scratch) = (vec![0.0; logits.len()], &mut Scratch::default());
    for _ in 0..DRAWS {
        let token = sampler.sample(&mut backend, 0, None, &mut |id| allowed(id), scratch).unwrap();
        sampler.accept(token);
        shares[token as usize] += 1.0 / DRAWS as f32;
    }
    (shares, backend.full_reads)
}

fn assert_near(shares: &[f32], weights: &[f32]) {
    let total: f32 = weights.iter().sum();
    for (token, share) in shares.iter().enumerate() {
        let want = weights.get(token).map_or(0.0, |weight| weight / total);
        let tolerance = if want > 0.0 { 0.03 } else { 0.0 };
        assert!((share - want).abs() <= tolerance, "token {token}: {share}, not {want}");
    }
}

/// Four likely tokens, then a long tail with next to no weight.
fn logits() -> Vec<f32> {
    [0.4f32, 0.3, 0.2, 0.1].map(f32::ln).into_iter().chain([-40.0; 96]).collect()
}

fn warm() -> Sampling {
    Sampling { temperature: 1.0, ..Sampling::default() }
}

#[test]
fn each_setting_gives_its_distribution() {
    let cases: [(Sampling, &[f32]); 8] = [
        (Sampling::default(), &[1.0]),
        (warm(), &[0.4, 0.3, 0.2, 0.1]),
        (Sampling { temperature: 0.5, ..warm() }, &[0.16, 0.09, 0.04, 0.01]),
        (Sampling { top_k: 2, ..warm() }, &[0.4, 0.3]),
        (Sampling { top_p: 0.75, ..warm() }, &[0.4, 0.3, 0.2]),
        (Sampling { top_p: 0.0, ..warm() }, &[1.0]),
        (Sampling { min_p: 0.6, ..warm() }, &[0.4, 0.3]),
        (
            Sampling { min_p: 0.6, temperature: 0.5, temperature_last: true, ..warm() },
            &[0.16, 0.09],
        ),
    ];
    for (sampling, weights) in cases {
        assert_near(&shares(&logits(), sampling, |_| true).0, weights);
    }
}

#[test]
fn allowed_tokens_keep_their_odds_even_far_down_the_list() {
    assert_near(&shares(&logits(), warm(), |id| id != 1).0, &[0.4, 0.0, 0.2, 0.1]);
    assert!(shares(&logits(), Sampling::default(), |id| id == 99).0[99] > 0.99);
}

#[test]
fn the_vocabulary_is_read_only_when_a_short_list_cannot_do() {
    let reads = |sampling| shares(&logits(), sampling, |_| true).1;
    assert_eq!(reads(Sampling::default()), 0);
    assert_eq!(reads(Sampling { top_k: 40, top_p: 0.9, ..warm() }), 0);
    assert_eq!(reads(Sampling { min_p: 0.05, presence_penalty: 1.0, ..warm() }), 0);
    let lifted = Sampling { logit_bias: vec![(99, 50.0)], ..Sampling::default() };
    assert!(shares(&logits(), lifted, |_| true).0[99] > 0.99);
}

#[test]
fn a_draw_depends_on_its_index_alone_and_a_suppressed_token_is_drawn_again() {
    let mut sampler = Sampler::new(&Sampling { seed: Some(3), ..warm() }, 100, &[]);
    let random = |sampler: &Sampler, ahead| sampler.draw(0, ahead).unwrap().random;
    let (next, later) = (random(&sampler, 0), random(&sampler, 1));
    sampler.accept(7);
    sampler.suppress(&[0, 1, 2]);
    assert!(next != later && random(&sampler, 0) == later);

    let (backend, scratch) = (&mut Toy::with_logits(&logits()), &mut Scratch::default());
    let mut sample = |drawn| sampler.sample(backend, 0, drawn, &mut |_| true, scratch).unwrap();
    assert_eq!([sample(Some(9)), sample(Some(1)), sample(None)], [9, 3, 3]);
}

#[test]
fn penalties_push_greedy_decoding_off_its_tokens() {
    let generate = |sampling: Sampling| {
        let (mut backend, mut tokens) = (Toy::with_logits(&[4.0, 3.5, 2.2]), Vec::new());
        let mut sampler = Sampler::new(&sampling, 3, &[]);
        for _ in 0..5 {
            let token = sampler
                .sample(&mut backend, 0, None, &mut |_| true, &mut Scratch::default())
                .unwrap();
            sampler.accept(token);
            tokens.push(token);
        }
        tokens
    };
    let greedy = Sampling::default;
    assert_eq!(generate(Sampling { presence_penalty: 1.0, ..greedy() }), [0, 1, 0, 0, 0]);
    assert_eq!(generate(Sampling { frequency_penalty: 1.0, ..greedy() }), [0, 1, 0, 1, 2]);
    assert_eq!(generate(Sampling { repeat_penalty: 2.0, ..greedy() }), [0, 1, 2, 0, 0]);
    let window = |repeat_last_n| Sampling { repeat_penalty: 2.0, repeat_last_n, ..greedy() };
    assert_eq!(generate(window(1)), [0, 1, 0, 1, 0]);
    assert_eq!(generate(window(0)), [0; 5]);
}
