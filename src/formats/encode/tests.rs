use super::*;
use crate::formats::decode;
use crate::util::Rng;

fn normal_values(count: usize) -> Vec<f32> {
    let mut rng = Rng::new(7);
    (0..count).map(|_| 0.02 * rng.normal()).collect()
}

fn quantized() -> impl Iterator<Item = Format> {
    ENCODABLE.iter().copied().filter(|format| format.is_quantized())
}

fn round_trip(format: Format, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let (mut bytes, mut decoded) = (vec![0xa5; format.bytes(values.len())], values.to_vec());
    encode(format, values, importance, &mut bytes);
    decode(format, &bytes, &mut decoded);
    decoded
}

/// The weighted root mean square error, as a share of the values'.
fn relative_error(values: &[f32], decoded: &[f32], importance: &[f32]) -> f32 {
    let terms = || values.iter().zip(decoded).zip(importance.iter().cycle());
    let error: f32 = terms().map(|((x, y), weight)| weight * (x - y).powi(2)).sum();
    (error / terms().map(|((x, _), weight)| weight * x * x).sum::<f32>()).sqrt()
}

#[test]
fn normal_weights_come_back_within_the_error_of_their_format() {
    let values = normal_values(8192);
    for (format, limit) in [
        (Format::F32, 0.0),
        (Format::F16, 0.0003),
        (Format::Bf16, 0.002),
        (Format::Q8_0, 0.0056),
        (Format::Q6K, 0.0175),
        (Format::Q5K, 0.036),
        (Format::Q5_0, 0.042),
        (Format::Q4K, 0.071),
        (Format::Q4_0, 0.088),
        (Format::Q3K, 0.15),
        (Format::Q2K, 0.28),
        (Format::Iq2Xxs, 0.36),
    ] {
        let error = relative_error(&values, &round_trip(format, &values, None), &[1.0]);
        assert!(error <= limit, "{format}: {error}");
    }
}

#[test]
fn importance_moves_the_error_away_from_the_columns_that_matter() {
    let values = normal_values(2048);
    let importance: Vec<f32> = (0..512).map(|i| if i % 11 == 0 { 10.0 } else { 0.1 }).collect();
    for format in quantized().filter(|&format| format != Format::Q8_0) {
        let error =
            |given| relative_error(&values, &round_trip(format, &values, given), &importance);
        assert!(error(Some(&importance)) < 0.9 * error(None), "{format}");
    }
}

#[test]
fn degenerate_blocks_stay_finite_and_close() {
    let spike = |height| (0..256).map(|i| if i == 77 { height } else { 0.0 }).collect();
    let positive = normal_values(256).iter().map(|x| x.abs() + 1.0).collect();
    let blocks: [Vec<f32>; 7] = [
        spike(0.0),
        spike(-6e4),
        spike(1e-30),
        vec![0.5; 256],
        vec![-0.5; 256],
        vec![1e-42; 256],
        positive,
    ];
    for (format, values) in quantized().flat_map(|format| blocks.iter().map(move |x| (format, x))) {
        let peak = values.iter().fold(1e-20f32, |peak, x| peak.max(x.abs()));
        let limit = peak * if format == Format::Iq2Xxs { 0.8 } else { 0.15 };
        for importance in [None, Some(&[0.0; 256][..])] {
            for (x, y) in values.iter().zip(round_trip(format, values, importance)) {
                assert!((x - y).abs() <= limit, "{format}: {x} became {y}");
            }
        }
    }
}

#[test]
fn rows_that_are_only_a_multiple_of_32_keep_their_own_importance() {
    let values = normal_values(96 * 5);
    let importance: Vec<f32> = (0..96).map(|i| if i % 7 == 0 { 6.0 } else { 0.1 }).collect();
    let decoded = round_trip(Format::Q4_0, &values, Some(&importance));
    let shifted = [&importance[1..], &importance[..1]].concat();
    let errors = [&importance, &shifted].map(|weights| relative_error(&values, &decoded, weights));
    assert!(errors[0] < 0.9 * errors[1] && errors[1] < 0.12, "{errors:?}");
}

#[test]
fn q8_0_rounds_ties_away_from_zero_as_other_writers_do() {
    let mut values = [0.0; 32];
    values[..6].copy_from_slice(&[127.0, 0.5, -0.5, 2.5, 2.5f32.next_down(), -126.5]);
    assert_eq!(round_trip(Format::Q8_0, &values, None)[..6], [127.0, 1.0, -1.0, 3.0, 2.0, -127.0]);
}

#[test]
fn f16_has_the_portable_bits_at_and_around_every_tie() {
    // 13 bits are dropped, and steps of half that range reach the ties of subnormals too.
    let ties = (0..f32::INFINITY.to_bits()).step_by(1 << 12);
    let magnitudes = ties.flat_map(|bits| [bits, bits + 1, bits + 0xfff]).map(f32::from_bits);
    let values: Vec<f32> = magnitudes.flat_map(|x| [x, -x]).chain([1.0, -2.0, 3.0]).collect();
    let mut bytes = vec![0; 2 * values.len()];
    encode(Format::F16, &values, None, &mut bytes);
    for (&value, &found) in values.iter().zip(bytes.as_chunks().0) {
        assert_eq!(found, half::f16::from_f32(value).to_le_bytes(), "{value:e}");
    }
}
