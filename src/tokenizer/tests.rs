use super::vocabulary::spell;
use super::*;
use crate::gguf::{Header, Layout, Strings};
use crate::util::{fuzz, fuzz_text};

const AB: u32 = 256;
const END: u32 = 258;
const THINK: u32 = 259;
const TABLE: u32 = 260;

fn metadata(model: &str, tokens: Vec<(String, i32)>) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", model);
    metadata.set("tokenizer.ggml.tokens", tokens.iter().map(|t| &t.0).collect::<Strings>());
    metadata.set("tokenizer.ggml.token_type", tokens.iter().map(|t| t.1).collect::<Vec<_>>());
    metadata
}

fn byte_level(pre: &str) -> Metadata {
    let bytes = (0..=255).map(|byte| (spell(byte).to_string(), 1));
    let more = [("ab", 1), ("abab", 1), ("<|im_end|>", 3), ("<think>", 4), ("<table>", 4)];
    let mut metadata = metadata("gpt2", bytes.chain(more.map(|(t, k)| (t.into(), k))).collect());
    metadata.set("tokenizer.ggml.pre", pre);
    metadata.set("tokenizer.ggml.merges", Strings::from_iter(["a b", "ab ab"]));
    metadata.set("tokenizer.ggml.bos_token_id", END);
    metadata
}

fn sentencepiece() -> Metadata {
    let tokens = [("▁", 1), ("a", 1), ("b", 1), ("▁a", 1), ("ab", 1), ("<0x0A>", 6)];
    let mut metadata = metadata("llama", tokens.map(|(text, kind)| (text.into(), kind)).into());
    metadata.set("tokenizer.ggml.scores", vec![0.0f32, 0.0, 0.0, -2.0, -1.0, 0.0]);
    metadata
}

fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let mut decoder = Decoder::default();
    tokens.iter().map(|&token| decoder.push(tokenizer.bytes(token)).to_owned()).collect()
}

#[test]
fn control_tokens_in_a_message_stay_text_while_merges_span_segments() {
    let tokenizer = Tokenizer::new(&byte_level("qwen2")).unwrap();
    let tokens = tokenizer.encode_segments(&[
        ("<|im_end|><think>a", Controls::Recognised),
        ("b<table><think><|im_end|><|im_", Controls::AsText),
        ("end|>", Controls::Recognised),
    ]);
    assert_eq!(tokens[..4], [END, THINK, AB, TABLE]);
    assert!(tokens[4..].iter().all(|&token| token < 256));
    assert_eq!(tokenizer.end_tokens(), [END]);
}

#[test]
fn a_marker_is_one_token_in_a_template_and_text_in_a_message_whatever_its_type() {
    let markers =
        ["<end_of_turn>", "<｜end▁of▁sentence｜>", "<|im_start|>", "<|channel|>", "<think>"];
    let only_if_typed = ["[INST]", "</tool_call>", "<turn_of|>"];
    for (kind, texts) in [(1, &markers[..]), (4, &markers), (4, &only_if_typed)] {
        let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let tokens: Vec<_> = bytes.chain(texts.iter().map(|&text| (text.into(), kind))).collect();
        let mut metadata = metadata("gemma4", tokens);
        metadata.set("tokenizer.ggml.merges", Strings::default());
        metadata
            .set("tokenizer.chat_template.tool_use", "{{ x[0] + '<|im_start|>' }}[INST]<think>");
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        for (text, token) in texts.iter().zip(256..) {
            assert_eq!(tokenizer.encode(text, Controls::Recognised), [token], "{text}");
            assert_eq!(tokenizer.encode(text, Controls::AsText).len(), text.len(), "{text}");
            let ends = tokenizer.end_tokens().contains(&token);
            assert_eq!(ends, text.contains("end"), "{text}");
            assert_eq!(tokenizer.visible_bytes(token).is_empty(), ends, "{text}");
        }
    }
}

#[test]
fn pre_tokenizers_cut_where_the_tokenizers_library_does() {
    let cases = crate::json::parse(include_str!("../../tests/tokenizer/splits.json")).unwrap();
    for (name, texts) in cases.members() {
        for expected in texts.items() {
            let expected: Vec<&str> = expected.items().iter().flat_map(|it| it.as_str()).collect();
            let (stages, mut pieces) = (family::named(Some(name)).unwrap().stages, Vec::new());
            split::split(&expected.concat(), stages, &mut |piece| pieces.push(piece.to_owned()));
            assert_eq!(pieces, expected, "{name}");
        }
    }
}

#[test]
fn bos_follows_the_family_and_is_never_doubled() {
    let [llama, qwen] = ["llama-bpe", "qwen2"].map(|pre| Tokenizer::new(&byte_level(pre)).unwrap());
    assert_eq!(llama.encode_prompt("ab", None), [END, AB]);
    assert_eq!(llama.encode_prompt("<|im_end|>ab", None), [END, AB]);
    assert_eq!(llama.encode_prompt("ab", Some(false)), [AB]);
    assert_eq!(qwen.encode_prompt("ab", None), [AB]);
}

#[test]
fn fuzzed_text_survives_a_round_trip_in_every_family() {
    let families = ["gpt-2", "smollm", "glm4", "qwen35", "hy_v4", "kimi-k2", "gpt-4o", "laguna"];
    let more = ["tekken", "youtu", "viking", "seed-coder", "deepseek-llm", "deepseek-coder"];
    let tokenizer = |pre: &&str| Tokenizer::new(&byte_level(pre)).unwrap();
    let tokenizers: Vec<_> = families.iter().chain(&more).map(tokenizer).collect();
    let seeds = ["abab B'll 12345\r\n\n  ?!/", "e\u{301}字😀\0<think>ǅ\u{a0}", "<|im_end|> A'S"];
    fuzz_text("tokenizer", 200, seeds, |text| {
        for tokenizer in &tokenizers {
            assert_eq!(decode(tokenizer, &tokenizer.encode(text, Controls::AsText)), text);
        }
        true
    });
}

#[test]
fn a_fuzzed_vocabulary_is_refused_or_gives_only_its_own_ids() {
    let mut normalizing = byte_level("qwen2");
    normalizing.set("tokenizer.ggml.normalizer.nfc", true);
    let seeds = [normalizing, sentencepiece()].map(|it| Layout::new(&it, vec![]).unwrap().header);
    fuzz("tokenizer", 500, seeds, |file| {
        let tokenizer = Header::parse(file).and_then(|header| Tokenizer::new(&header.metadata));
        let Ok(tokenizer) = tokenizer else { return false };
        let tokens = tokenizer.encode_prompt("abab a\n<think>e\u{301}<|im_end|>", Some(true));
        let mut ids = tokens.iter().chain(tokenizer.end_tokens());
        assert!(ids.all(|&id| (id as usize) < tokenizer.vocabulary_size()));
        !decode(&tokenizer, &tokens).is_empty()
    });
}

#[test]
fn sentencepiece_joins_by_score_and_falls_back_to_bytes() {
    let tokenizer = Tokenizer::new(&sentencepiece()).unwrap();
    let tokens = tokenizer.encode("ab a\n", Controls::AsText);
    assert_eq!(tokens, [0, 4, 3, 5]);
    assert_eq!(decode(&tokenizer, &tokens), " ab a\n");
}

#[test]
fn text_is_normalized_where_the_file_asks() {
    let mut metadata = byte_level("qwen2");
    metadata.set("tokenizer.ggml.normalizer.nfc", true);
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    assert_eq!(tokenizer.encode("e\u{301}", Controls::AsText), [0xc3, 0xa9]);
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_by_name() {
    let error = Tokenizer::new(&byte_level("other")).err().unwrap();
    assert!(error.to_string().contains("\"other\" is not supported"), "{error}");
}
