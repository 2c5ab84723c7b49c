//! A valid byte-level BPE tokenizer of any size: the bytes, runs of letters and ChatML's markers.

use crate::gguf::{Metadata, Strings};
use crate::tokenizer::spell;

const CONTROL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub fn describe(size: usize, metadata: &mut Metadata) {
    let bytes: Vec<String> = (0..=255).map(spell).map(String::from).collect();
    let normal_count = size - CONTROL_TOKENS.len();

    // Each new word is an earlier one and a letter.
    let mut words = [&bytes[32..33], &bytes[97..123]].concat();
    let (seeds, mut merges) = (words.len(), Strings::default());
    for index in 0..normal_count - bytes.len() {
        let (stem, letter) = (&words[index / 26], char::from(b'a' + (index % 26) as u8));
        merges.push(format!("{stem} {letter}"));
        words.push(format!("{stem}{letter}"));
    }
    let normal = bytes.iter().chain(&words[seeds..]).map(String::as_str);
    let mut kinds = vec![NORMAL; normal_count];
    kinds.resize(size, CONTROL);

    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "qwen2");
    metadata.set("tokenizer.ggml.tokens", normal.chain(CONTROL_TOKENS).collect::<Strings>());
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", merges);
    metadata.set("tokenizer.ggml.bos_token_id", normal_count as u32);
    metadata.set("tokenizer.ggml.eos_token_id", size as u32 - 1);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.chat_template", CHAT_TEMPLATE);
}
