//! `pulsar plan`: where everything would go and the speed to expect, from the header alone.

use std::io::{self, Write};
use std::path::PathBuf;

use super::common::{JSON, MODEL};
use super::loading::{self, ENGINE, EXPERTS, PARALLEL};
use super::speculation::{SPECULATION, with_speculation};
use super::{Args, Command, Group, report};
use crate::console::stdout;
use crate::engine::{Arrangement, Cards, Forecast, Model, Parallel, Placement};
use crate::error::{Result, note};
use crate::json::object;
use crate::plan::{Capacity, PAGE_POSITIONS};
use crate::util::Size;

pub const COMMAND: Command = Command {
    name: "plan",
    usage: "-m FILE [options]",
    summary: "Show where a model would go and the speed to expect, even while it downloads",
    groups: &[Group { title: "Plan", settings: &[PARALLEL, JSON] }, ENGINE, EXPERTS, SPECULATION],
    operand: Some(MODEL),
    run,
};

fn run(args: &Args) -> Result<()> {
    let mut options = with_speculation(args, loading::single_run_options(args)?)?;
    options.parallel = Parallel::AtMost(loading::parallel(args)?.unwrap_or(1));
    let model = Model::open_header(&args.required::<PathBuf>(MODEL)?)?;
    match model.gguf.missing_shards().len() {
        0 if model.gguf.check_complete().is_ok() => {}
        0 => note!("note: the file is not complete yet; this plan needs only its header"),
        count => note!("note: {count} shards are missing, and taken to be like the layers here"),
    }
    let mut cards = Cards::open(&options)?;
    let Arrangement { plan, placement, drafter } =
        Arrangement::new(&model, &cards.devices, &options)?;
    let drafter = drafter.map(|drafter| drafter.placement);
    placement.note_overflow(&options);
    let forecast =
        Forecast::new(&model, &plan, &placement, placement.main_gpu(&mut cards), &options)?;
    let expert_bytes: usize =
        plan.banks.iter().map(|bank| bank.experts * bank.expert_bytes()).sum();
    let out = &mut stdout().lock();
    if !args.has(JSON) {
        return Ok(write_text(out, &placement, drafter.as_ref(), &forecast, expert_bytes)?);
    }
    let shape = placement.budget.shape;
    let result = object! {
        "backend": placement.backend_name(),
        "devices": report::devices(&placement),
        "threads": placement.threads,
        "context": shape.context,
        "batch": shape.batch,
        "parallel": shape.capacity.slots,
        "pages": shape.capacity.pages,
        "reserved_slots": shape.reserved.slots,
        "reserved_pages": shape.reserved.pages,
        "borrowed_bytes": placement.borrowed_bytes(),
        "memory": report::memory_plan(&placement.budget),
        "drafter": drafter.map(|drafter| object! {
            "devices": report::devices(&drafter),
            "memory": report::memory_plan(&drafter.budget),
        }),
        "expert_bytes": expert_bytes,
        "streams": placement.streams(),
        "bytes_per_token": report::traffic_json(&forecast.traffic),
        "disk_bytes_per_s": forecast.disk.map(|(rate, _)| rate),
        "decode_tokens_per_s": forecast.tokens_per_s,
        "total_decode_tokens_per_s": forecast.total_tokens_per_s.unwrap_or(forecast.tokens_per_s),
    };
    Ok(writeln!(out, "{result}")?)
}

fn write_text(
    out: &mut impl Write,
    placement: &Placement,
    drafter: Option<&Placement>,
    forecast: &Forecast,
    expert_bytes: usize,
) -> io::Result<()> {
    let budget = &placement.budget;
    writeln!(out, "{placement}")?;
    if let Some(roles) = placement.roles.as_ref().filter(|roles| roles.are_news()) {
        writeln!(out, "\n{roles}")?;
    }
    if let Some(vram) = placement.vram().filter(|_| !placement.is_unified()) {
        write_memory(out, "VRAM", vram.free_bytes, &vram.parts())?;
    }
    let kind = if placement.is_unified() { "Unified memory" } else { "RAM" };
    write_memory(out, kind, budget.available_bytes, &budget.parts())?;
    if let Some(drafter) = drafter {
        writeln!(out, "\nThe drafter takes this besides, and the speed below is without drafts.")?;
        if let Some(vram) = drafter.vram().filter(|_| !drafter.is_unified()) {
            writeln!(out, "  VRAM: {vram}")?;
        }
        writeln!(out, "  {kind}: {}", drafter.budget)?;
    }
    let Capacity { slots, pages } = budget.shape.capacity;
    if slots > 1 {
        writeln!(
            out,
            "\nThe KV cache has {slots} slots, and {pages} pages of {PAGE_POSITIONS} tokens."
        )?;
    }
    if placement.borrowed_bytes() > 0 {
        let Capacity { slots, pages } = budget.shape.reserved;
        writeln!(
            out,
            "Beyond {slots} and {pages}, they borrow up to {} from the expert cache while in use.",
            Size::from(placement.borrowed_bytes())
        )?;
    }
    if expert_bytes > 0 {
        let place = if placement.streams() { "stream from disk" } else { "all fit in memory" };
        writeln!(out, "\nRouted experts take {} and {place}.", Size::from(expert_bytes))?;
    }
    writeln!(out, "Each token reads {}.", report::traffic_text(&forecast.traffic))?;
    if let Some((rate, measured)) = forecast.disk {
        let routing = if forecast.from_census { "this model's census" } else { "typical routing" };
        let known = if measured { "measured" } else { "assumed" };
        writeln!(out, "That is by {routing}. The disk gives {:.2} GB/s ({known}).", rate / 1e9)?;
    }
    writeln!(out, "\nExpect about {:.1} tok/s when decoding.", forecast.tokens_per_s)?;
    if let Some(total) = forecast.total_tokens_per_s {
        writeln!(out, "With {slots} requests at once, expect about {total:.1} tok/s in all.")?;
    }
    Ok(())
}

fn write_memory(
    out: &mut impl Write,
    kind: &str,
    available_bytes: usize,
    parts: &[(&str, usize)],
) -> io::Result<()> {
    writeln!(out, "\n{kind}, of {} available", Size::from(available_bytes))?;
    let total = ("total", parts.iter().map(|part| part.1).sum());
    let mut used = parts.iter().chain([&total]).filter(|part| part.1 > 0);
    used.try_for_each(|&(name, bytes)| writeln!(out, "  {name:<14}{:>11}", Size::from(bytes)))
}
