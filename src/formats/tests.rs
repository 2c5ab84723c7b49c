use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use super::activations::quantize;
use super::check::{Operand, random_weights, weight_formats};
use super::*;
use crate::util::Rng;

fn quantized_formats() -> impl Iterator<Item = Format> {
    weight_formats().filter(|format| format.is_quantized())
}

fn decoded(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_weights()];
    decode(format, bytes, &mut values);
    values
}

/// Each format's blocks with the values that the `gguf` Python package gives them.
fn reference_vectors() -> Vec<(Format, &'static [u8], Vec<f32>)> {
    let file = include_bytes!("../../tests/formats/vectors.bin");
    let mut rest = file.strip_prefix(&1_u32.to_le_bytes()).expect("version 1");
    let mut take = |count| rest.split_off(..count).unwrap();
    let record = |_| {
        let [id, weights] = [0; 2].map(|_| u32::from_le_bytes(take(4).try_into().unwrap()));
        let (format, weights) = (Format::from_id(id).unwrap(), weights as usize);
        (format, take(format.bytes(weights)), decoded(Format::F32, take(4 * weights)))
    };
    weight_formats().skip(1).map(record).collect()
}

fn pipe(command: &mut Command, input: &[u8]) -> Vec<u8> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input).unwrap());
        child.wait_with_output().unwrap()
    });
    assert!(output.status.success(), "{command:?} failed");
    output.stdout
}

#[test]
fn decoders_give_the_values_of_the_gguf_package() {
    for (format, bytes, want) in reference_vectors() {
        for (i, (got, want)) in decoded(format, bytes).into_iter().zip(want).enumerate() {
            assert_eq!(got, want, "{format}, weight {i}");
        }
    }
}

#[test]
fn a_patterned_block_has_its_known_weighted_sum() {
    let sums = "q4_0 -1.00802e7 q4_1 4.37271e7 q5_0 -1.49500e7 q5_1 1.01534e8 q8_0 -8.67981e6 \
        iq4_nl -1.52351e8 mxfp4 4.04543e-24 nvfp4 3.56566e4 q2_K 1.69693e7 q3_K 6.04323e4 \
        q4_K 9.75574e10 q5_K 1.92621e11 q6_K 5.26916e6 iq4_xs 1.11406e10 iq2_xxs 4.74538e8 \
        iq2_xs 3.68900e8 iq2_s -7.41915e7 iq3_xxs 5.31351e9 iq3_s -1.74580e8 iq1_s -1.48919e8 \
        iq1_m 5.18964e5";
    for [name, want] in sums.split(' ').collect::<Vec<_>>().as_chunks().0 {
        let format = Format::from_name(name).unwrap();
        let block: Vec<u8> = (0..format.block_bytes()).map(|k| (73 * k + 41) as u8).collect();
        let terms = decoded(format, &block).into_iter().zip(1..);
        let sum: f64 = terms.map(|(w, i)| f64::from(w) * f64::from(i)).sum();
        assert_eq!(&format!("{sum:.5e}"), want, "{name}");
    }
}

#[test]
fn codebooks_have_their_published_hashes() {
    let iq1: Vec<i8> = codebooks::IQ1.as_flattened().iter().map(|eighths| eighths / 8).collect();
    for (table, want) in [
        (codebooks::IQ2_XXS.as_flattened(), "05826b5d3e472a3a"),
        (codebooks::IQ2_XS.as_flattened(), "06e47aaca60b4dc1"),
        (codebooks::IQ2_S.as_flattened(), "e1aa1473412b0552"),
        (codebooks::IQ3_XXS.as_flattened(), "46e35f5a997efdee"),
        (codebooks::IQ3_S.as_flattened(), "bd1af4945a1717c6"),
        (&iq1, "07540ffc1aeaf6ad"),
    ] {
        let bytes: Vec<u8> = table.iter().map(|level| level.cast_unsigned()).collect();
        assert!(
            pipe(&mut Command::new("sha256sum"), &bytes).starts_with(want.as_bytes()),
            "{want}"
        );
    }
}

#[test]
fn a_product_differs_from_the_exact_one_only_by_the_rounding_of_activations() {
    let mut rng = Rng::new(1);
    for format in weight_formats() {
        let width = 768;
        let bytes = random_weights(format, width, &mut rng);
        let x = Operand::random(format, 1, width, &mut rng);
        let mut rounded = x.values.clone();
        for group in rounded.chunks_mut(32).filter(|_| format.is_quantized()) {
            let step = group.iter().fold(0.0, |largest, x| x.abs().max(largest)) / 127.0;
            group.iter_mut().for_each(|x| *x = (*x / step).round() * step);
        }
        let terms = decoded(format, &bytes).into_iter().zip(rounded).map(|(w, x)| f64::from(w * x));
        let (want, size) = terms.fold((0.0, 0.0), |(sum, size), t| (sum + t, size + t.abs()));
        let got = x.times(Simd::Scalar, WeightRows { format, bytes: &bytes, width }, 1)[0];
        assert!((f64::from(got) - want).abs() < 1e-6 * size, "{format}: {got}, not {want}");
    }
}

#[test]
fn every_instruction_set_gives_the_scalar_bits() {
    check_kernels().unwrap();
}

#[test]
fn rows_that_take_turns_get_the_scalar_bits() {
    let mut rng = Rng::new(2);
    for format in [Format::Q8_0, Format::Q4K] {
        for (rows, width) in [(35, 256), (9, 8192), (5, 16_384)] {
            let bytes = random_weights(format, 3 * width, &mut rng);
            let weights = WeightRows { format, bytes: &bytes, width };
            let x = Operand::random(format, rows, width, &mut rng);
            let [got, want] = [Simd::best(), Simd::Scalar].map(|simd| x.times(simd, weights, rows));
            assert_eq!(got, want, "{format}, {rows} rows of {width}");
        }
    }
}

#[test]
fn every_instruction_set_gives_the_scalar_bits_at_extreme_scales() {
    for (format, bytes, values) in reference_vectors() {
        let width = format.block_weights();
        let x = Operand::random(format, 5, width, &mut Rng::new(2));
        let weights = WeightRows { format, bytes: &bytes[..format.bytes(values.len())], width };
        for (simd, rows) in Simd::available().flat_map(|simd| [(simd, 1), (simd, 5)]) {
            let bits = |simd| x.times(simd, weights, rows).into_iter().map(f32::to_bits);
            assert!(bits(simd).eq(bits(Simd::Scalar)), "{format} with {simd:?}, {rows} rows");
        }
    }
}

#[test]
fn listed_rows_land_in_their_own_output_rows_and_nothing_else_is_written() {
    let (from, to) = ([5, 0, 5, 2, 1, 3], [0, 7, 2, 3, 6, 4]);
    for (format, count) in [(Format::Q4_0, 2), (Format::Q4_0, 6), (Format::F16, 6)] {
        let mut rng = Rng::new(3);
        let bytes = random_weights(format, 3 * 96, &mut rng);
        let weights = WeightRows { format, bytes: &bytes, width: 96 };
        let x = Operand::random(format, 6, 96, &mut rng);
        let all = x.times(Simd::Scalar, weights, 6);
        let (mut want, mut got) = ([9.0; 8 * 5], [9.0; 8 * 5]);
        for (&from, &to) in from.iter().zip(&to).take(count) {
            want[5 * to as usize..][..3].copy_from_slice(&all[3 * from as usize..][..3]);
        }
        let rows = Rows::Listed { from: &from[..count], to: &to[..count] };
        product(weights, x.input(format), rows, Output::new(&mut got, 5));
        assert_eq!(got, want, "{format}, {count} rows");
    }
}

#[test]
fn the_cuda_structs_give_the_scalar_bits() {
    let program = env::temp_dir().join(format!("pulsar-formats-{}", std::process::id()));
    let cases: String = quantized_formats().map(|format| format!("CASE({format})")).collect();
    let mut compile = Command::new(env::var_os("CXX").unwrap_or("g++".into()));
    compile.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"));
    compile.args(["-std=c++17", "-ffp-contract=off", "-DPULSAR_EMULATOR", "-Iemulator"]);
    compile.arg(format!("-DCASES={cases}")).args(["formats/on_host.cpp", "-o"]).arg(&program);
    pipe(&mut compile, &[]);

    let mut rng = Rng::new(4);
    for (format, extreme, _) in reference_vectors().into_iter().filter(|v| v.0.is_quantized()) {
        for bytes in [extreme, &random_weights(format, 1 << 16, &mut rng)] {
            let mut want = decoded(format, bytes);
            let width = want.len();
            let x = Operand::random(format, 1, width, &mut rng);
            want.extend(x.times(Simd::Scalar, WeightRows { format, bytes, width }, 1));

            let mut input = bytes.to_vec();
            for group in x.values.as_chunks().0.iter().map(|x| quantize(Simd::Scalar, x)) {
                input.extend(group.codes.as_flattened());
                input.extend(group.scale.to_le_bytes());
            }
            let arguments = [format.to_string(), (width / 32).to_string()];
            let got = decoded(Format::F32, &pipe(Command::new(&program).args(arguments), &input));
            let differs = |i: &usize| got[*i].to_bits() != want[*i].to_bits();
            assert_eq!((0..want.len()).find(differs), None, "{format}: the first wrong value");
        }
    }
    fs::remove_file(program).unwrap();
}
