//! `pulsar inspect`: what a GGUF holds.

use std::io::{self, BufWriter, Write};

use super::common::{JSON, MODEL};
use super::tensor_table::{write_tensors, write_totals};
use super::{Args, Command, Group};
use crate::console::stdout;
use crate::error::Result;
use crate::gguf::{self, Gguf, Number};
use crate::json::{self, object};
use crate::util::Size;

pub const COMMAND: Command = Command {
    name: "inspect",
    usage: "FILE [--json]",
    summary: "List a GGUF's keys and tensors, and check that it is complete",
    groups: &[Group { title: "Options", settings: &[MODEL, JSON] }],
    operand: Some(MODEL),
    run,
};

/// An unfinished download is listed as far as it goes, and then reported.
fn run(args: &Args) -> Result<()> {
    let model = Gguf::open_headers(&super::pull::model_path(args)?)?;
    let mut out = BufWriter::new(stdout().lock());
    if args.has(JSON) {
        writeln!(out, "{}", to_json(&model))?;
    } else {
        write_text(&model, &mut out)?;
    }
    out.flush()?;
    model.check_complete()
}

fn write_text(model: &Gguf, out: &mut impl Write) -> io::Result<()> {
    for shard in model.shards() {
        writeln!(out, "{}: {}", shard.path.display(), Size(shard.len_bytes))?;
    }
    for path in model.missing_shards() {
        writeln!(out, "{}: missing", path.display())?;
    }
    writeln!(out)?;
    for (key, value) in model.metadata.iter() {
        writeln!(out, "{key} = {value}")?;
    }
    writeln!(out)?;
    write_tensors(model.tensors(), out)?;
    writeln!(out)?;
    write_totals(model.tensors(), out)
}

fn to_json(model: &Gguf) -> json::Value {
    let shards = model.shards().iter().map(|shard| {
        object! {"path": shard.path.display().to_string(), "bytes": shard.len_bytes}
    });
    let keys = model.metadata.iter().map(|(key, value)| (key.into(), value_to_json(value)));
    let tensors = model.tensors().iter().map(|tensor| {
        object! {
            "name": &tensor.name,
            "type": tensor.format.name(),
            "shape": tensor.shape().to_vec(),
            "shard": tensor.shard,
            "offset": tensor.offset,
            "bytes": tensor.bytes(),
        }
    });
    object! {
        "shards": shards.collect::<json::Value>(),
        "metadata": json::Value::Object(keys.collect()),
        "tensors": tensors.collect::<json::Value>(),
    }
}

fn value_to_json(value: &gguf::Value) -> json::Value {
    let number_to_json = |number: Number| match (number, number.integer().map(i64::try_from)) {
        (Number::Bool(flag), _) => json::Value::from(flag),
        (Number::F32(float), _) => float.into(),
        (_, Some(Ok(integer))) => integer.into(),
        _ => number.float().into(),
    };
    match value {
        gguf::Value::Number(number) => number_to_json(*number),
        gguf::Value::Text(text) => text.into(),
        gguf::Value::Numbers(numbers) => numbers.iter().map(number_to_json).collect(),
        gguf::Value::Texts(texts) => {
            texts.iter().map(|text| String::from_utf8_lossy(text).into_owned()).collect()
        }
    }
}
