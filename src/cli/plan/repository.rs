//! The plan of a repository: a row for each quantization.

use std::io::Write;

use super::{upgrade_json, upgrade_text};
use crate::cli::report;
use crate::console::stdout;
use crate::engine::{Forecaster, Hardware, Options, Placement, Upgrade};
use crate::error::{Context, Result};
use crate::hub::{self, Name, Row, Survey};
use crate::json::{Value, object};
use crate::util::Size;

pub fn run(name: &Name, hardware: &Hardware, options: &Options, is_json: bool) -> Result<()> {
    let survey = Survey::new(name, hardware, options)?;
    let choice = hub::choose(&survey.rows).context(|| format!("nothing in {name} would run"))?;
    let (chosen, model) = (&survey.rows[choice.row], survey.open(choice.row)?);
    let upgrade =
        Upgrade::best(&Forecaster::new(&model, model.plan(options)?, options)?, hardware)?;
    let out = &mut stdout().lock();
    if is_json {
        let result = object! {
            "repository": &name.repository,
            "machine": hardware.assumptions(),
            "quantizations": Value::from_iter(survey.rows.iter().map(row_json)),
            "choice": &chosen.quant.tag,
            "reason": choice.reason,
            "decode_tokens_per_s": &row_json(chosen)["decode_tokens_per_s"],
            "prefill_tokens_per_s": &row_json(chosen)["prefill_tokens_per_s"],
            "upgrade": upgrade_json(upgrade.as_ref()),
        };
        return Ok(writeln!(out, "{result}")?);
    }
    writeln!(
        out,
        "{} on {}\n",
        name.repository,
        hardware.assumptions().unwrap_or("this machine".into())
    )?;
    let width = survey.rows.iter().map(|row| row.quant.tag.chars().count()).fold(5, usize::max);
    writeln!(out, "{:width$}  {:>10}  Decode tok/s  Prefill tok/s  Lies in", "Quant", "Size")?;
    for row in &survey.rows {
        write!(out, "{:width$}  {:>10}  ", row.quant.tag, Size(row.quant.bytes()))?;
        match &row.outlook {
            Ok((placement, forecast)) => {
                let (decode, prefill) = (forecast.tokens_per_s, forecast.prompts[0].tokens_per_s);
                let room = if row.fits_disk { "" } else { " (over this disk's free space)" };
                writeln!(out, "{decode:12.1}  {prefill:13.0}  {}{room}", places(placement))?;
            }
            Err(error) => writeln!(out, "would not run: {}", error.cause())?,
        }
    }
    writeln!(out)?;
    if let Some((rate, origin)) =
        survey.rows.iter().find_map(|row| row.outlook.as_ref().ok()?.1.disk)
    {
        writeln!(out, "The disk gives {:.2} GB/s ({origin}).", rate / 1e9)?;
    }
    if survey.rows.len() > 1 {
        writeln!(out, "Take {}:{}: {}.", name.repository, chosen.quant.tag, choice.reason)?;
    }
    Ok(writeln!(out, "{}", upgrade_text(upgrade.as_ref()))?)
}

fn places(placement: &Placement) -> String {
    let tiers = ["VRAM", "RAM", "disk"].into_iter().zip(placement.weight_bytes_by_tier());
    let used = tiers
        .filter(|tier| tier.1 > 0)
        .map(|(name, bytes)| format!("{name} {}", Size::from(bytes)));
    Vec::from_iter(used).join(", ")
}

fn row_json(row: &Row) -> Value {
    let outlook = match &row.outlook {
        Ok((placement, forecast)) => {
            let [vram, ram, disk] = placement.weight_bytes_by_tier();
            object! {
                "weight_bytes": object! {"vram": vram, "ram": ram, "disk": disk},
                "streams": placement.streams(),
                "bytes_per_token": report::traffic_json(&forecast.traffic),
                "decode_tokens_per_s": forecast.tokens_per_s,
                "prefill_tokens_per_s": forecast.prompts[0].tokens_per_s,
            }
        }
        Err(error) => object! {"error": error.to_string(), "decode_tokens_per_s": Value::Null},
    };
    object! {"name": &row.quant.tag, "bytes": row.quant.bytes(), "fits_disk": row.fits_disk}
        .merged(outlook)
}
