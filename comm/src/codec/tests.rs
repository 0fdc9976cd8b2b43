use hetr_graph::random::{threefry, uniform_f32};

use super::{Codec, Encoder, decode, decode_add};

fn all() -> impl Iterator<Item = Codec> {
    "none fp16 bf16 one-bit two-bit:1 topk:0.3 topk:1 randomk:0.3 qsgd:2 qsgd:5 qsgd:16 dither:3 \
     dither:8"
        .split_whitespace()
        .map(|text| {
            text.parse().inspect(|codec: &Codec| assert_eq!(codec.to_string(), text)).unwrap()
        })
}

fn sent(encoder: &mut Encoder, values: &[f32]) -> Vec<f32> {
    let mut out = vec![7.0; values.len()];
    decode(encoder.codec(), &encoder.encode(values), &mut out).unwrap();
    out
}

fn once(codec: &str, values: &[f32]) -> Vec<f32> {
    sent(&mut Encoder::new(codec.parse().unwrap(), 0), values)
}

#[test]
fn codecs_give_the_values_worked_out_by_hand() {
    let mut encoder = Encoder::new(Codec::TwoBit { threshold: 0.5 }, 0);
    assert_eq!(encoder.encode(&[0.7, -0.6, 0.2, 2.0]), [0xE3]);
    assert_eq!(encoder.residual(), [0.7 - 0.5, 0.5 - 0.6, 0.2, 1.5]);
    assert_eq!(
        [0.4, 0.1, 0.2, 0.3].map(|value| sent(&mut encoder, &[value])[0]),
        [0.0, 0.5, 0.0, 0.5]
    );

    assert_eq!(once("one-bit", &[0.0, -1.0, 5.0]), [2.0, -2.0, 2.0]);
    assert_eq!(once("topk:0.5", &[2.0, -3.0, 1.0, -2.0, 2.0]), [2.0, -3.0, 0.0, -2.0, 0.0]);
    assert_eq!(once("fp16", &[1e6, 2049.0]), [65504.0, 2048.0]);
    assert_eq!(once("bf16", &[257.0]), [256.0]);
    assert_eq!(once("qsgd:3", &[6.0, -2.0, 0.0, 4.0]), [6.0, -2.0, 0.0, 4.0]);
    assert_eq!(once("dither:3", &[-8.0, 2.0, 0.0, 4.0]), [-8.0, 2.0, 0.0, 4.0]);
    for codec in ["topk:0.07", "randomk:0.07", "topk:0.061"] {
        assert_eq!(once(codec, &[1.0; 100]).iter().sum::<f32>(), 7.0, "{codec}");
    }
    let lengths = all().map(|codec| codec.encoded_len(1000)).collect::<Vec<_>>();
    assert_eq!(lengths, [4000, 2000, 2000, 129, 250, 1575, 5250, 1208, 254, 629, 2004, 379, 1004]);
}

#[test]
fn what_is_left_out_arrives_later() {
    for (codec, len) in all().flat_map(|codec| [0, 1, 2, 37].map(|len| (codec, len))) {
        let values = Vec::from_iter((0..len).map(|at| uniform_f32(1, at) * 2.0 - 1.0));
        let (mut encoder, mut total) = (Encoder::new(codec, 3), vec![0.0; values.len()]);
        (0..4000).for_each(|_| decode_add(codec, &encoder.encode(&values), &mut total).unwrap());
        for (total, value) in total.iter().zip(&values) {
            assert!((total / 4000.0 - value).abs() < 0.03, "{codec}: {total} for {value}");
        }
    }
}

#[test]
fn random_rounding_has_no_bias() {
    for codec in ["qsgd:3", "dither:3"] {
        let values = [[1.0].as_slice(), &[0.1, -0.6].repeat(5000)].concat();
        let mean = once(codec, &values)[1..].iter().sum::<f32>() / 5000.0;
        assert!((mean + 0.5).abs() < 0.015, "{codec}: {mean}");
    }
}

#[test]
fn zeros_stay_zeros_and_a_nan_shows_once() {
    for (codec, bad) in
        all().flat_map(|codec| [f32::NAN, f32::NEG_INFINITY].map(|bad| (codec, bad)))
    {
        let mut encoder = Encoder::new(codec, 0);
        assert_eq!(sent(&mut encoder, &[0.0; 5]), [0.0; 5], "{codec}");
        assert!(sent(&mut encoder, &[1., 2., bad, 3., 4.]).iter().any(|value| !value.is_finite()));
        assert!(sent(&mut encoder, &[1.0; 5]).iter().all(|value| value.is_finite()), "{codec}");
    }
}

#[test]
fn bad_bytes_and_settings_are_refused() {
    for (codec, seed) in all().flat_map(|codec| (0..200).map(move |seed| (codec, seed))) {
        let mut out = vec![7.0; seed % 23];
        let noise = (0..=codec.encoded_len(out.len())).map(|at| threefry(seed as u64, at as u64));
        let bytes = Vec::from_iter(noise.map(|word| word as u8));
        assert!(decode(codec, &bytes, &mut out).is_err());
        if decode(codec, &bytes[1..], &mut out).is_err() {
            assert!(matches!(codec, Codec::TopK { .. }) && out.iter().all(|&value| value == 7.0));
        }
    }
    for text in ["", "zip", "topk", "topk:0", "topk:2", "two-bit:nan", "qsgd:1", "fp16:1"] {
        assert!(text.parse::<Codec>().is_err(), "{text}");
    }
    let codec = Codec::Qsgd { bits: 200 };
    let error = decode(codec, &Encoder::new(codec, 0).encode(&[1.0]), &mut [0.0]).unwrap_err();
    assert_eq!(error.to_string(), "the codec qsgd:200 needs 2 to 16 bits");
}

#[test]
fn a_sum_of_two_bit_tensors_comes_back_exactly() {
    for (workers, bytes) in [(1, 1), (2, 3), (7, 8), (8, 17), (127, 255)] {
        let codec = Codec::TwoBit { threshold: 0.3 }.for_sum_of(workers as usize, 1);
        let sums = Vec::from_iter((-workers..=workers).map(|count| count as f32 * 0.3));
        assert_eq!(sent(&mut Encoder::new(codec, 0), &sums), sums);
        assert_eq!(codec.encoded_len(sums.len()), bytes);
        assert!(sent(&mut Encoder::new(codec, 0), &[f32::NAN])[0].is_nan());
    }
}
