//! `pulsar perplexity`: scores a text as llama-perplexity does, and compares two files on it.

mod saved;
mod tally;

use std::cell::RefCell;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::common::{self, JSON, MODEL, PROMPT_FILE};
use super::loading::{self, CONTEXT, ENGINE, EXPERTS};
use super::{Args, Command, Group, Setting, outputs, report};
use crate::engine::{
    Arrangement, Cards, ContextSize, Engine, Event, Events, MAX_CONTEXT, Model, Options, Parallel,
    PromptScorer, PromptToken, Request,
};
use crate::error::{Context, Error, Result, ensure, note};
use crate::sys::files::{refuse_overwriting, write_atomically};
use crate::sys::signals;
use crate::tokenizer::Controls;
use crate::util::{Progress, Size};
use saved::{Chunks, SavedRun};
use tally::Tally;

const TEXT: Setting = Setting { help: "The text to score; - is stdin", ..PROMPT_FILE };
const CHUNKS: Setting = Setting::value(
    "--chunks",
    "N",
    "Stop after this many chunks of --ctx tokens, which is 512 here",
)
.automatic("-1");
const SAVE: Setting =
    Setting::value("--save", "FILE", "Save the run, to compare other files with it")
        .also("--kl-divergence-base --save-all-logits");
const AGAINST: Setting =
    Setting::value("--against", "FILE", "Compare with a saved run, on its text and chunks");
const COMPARES: Setting = Setting::switch(
    "--kl-divergence",
    "Compare with --kl-divergence-base and do not write it, as llama-perplexity does",
);

pub const COMMAND: Command = Command {
    name: "perplexity",
    usage: "-m FILE (-f TEXT | --against RUN) [options]",
    summary: "Score a text, or compare a quantization with a better one",
    groups: &[
        Group { title: "Scoring", settings: &[TEXT, CHUNKS, SAVE, AGAINST, COMPARES, JSON] },
        ENGINE,
        EXPERTS,
    ],
    operand: Some(MODEL),
    run: |args| report::then_honour_signal(run(args)),
};

const USUAL_CHUNK_TOKENS: usize = 512;
const LEAST_CHUNK_TOKENS: usize = 4;
/// A step reads each expert once, so where they stream it takes this many tokens, of many chunks.
const SWEEP_TOKENS: usize = 4096;

fn run(args: &Args) -> Result<()> {
    args.at_most_one(&[AGAINST, COMPARES])?;
    let (save, against): (Option<PathBuf>, Option<PathBuf>) = match args.has(COMPARES) {
        true => (None, Some(args.required(SAVE)?)),
        false => (args.get(SAVE)?, args.get(AGAINST)?),
    };
    let text =
        if against.is_some() { args.get(TEXT)? } else { Some(args.required::<PathBuf>(TEXT)?) };
    let length = args.within(CONTEXT, LEAST_CHUNK_TOKENS..=MAX_CONTEXT)?;
    let most = args.within(CHUNKS, 1..=u32::MAX as usize)?.unwrap_or(usize::MAX);
    let options = loading::single_run_options(args)?;
    let model = loading::open_model(args)?;
    if let Some(save) = &save {
        outputs::refuse_overwriting_inputs(save, args, &model.gguf)?;
        refuse_overwriting(save, &against)?;
    }

    let (base, mut chunks) = match (&against, &text) {
        (Some(path), _) => {
            let (base, chunks) = SavedRun::open(path, model.tokenizer()?, model.token_limit())
                .context(|| format!("cannot compare with {}", path.display()))?;
            let own = text.map(|text| cut(&model, &text, chunks.length)).transpose()?;
            let is_same = |own: Chunks| own.tokens.starts_with(&chunks.tokens);
            if length.is_some_and(|length| length != chunks.length) || !own.is_none_or(is_same) {
                let error =
                    Error::new(format!("{} is a run of another text or --ctx", path.display()));
                return Err(error.cure("leave out -f and --ctx, and its own are used"));
            }
            (Some(base), chunks)
        }
        (None, _) => {
            let length = length.unwrap_or(USUAL_CHUNK_TOKENS.min(model.sound_context()));
            (None, cut(&model, &args.required::<PathBuf>(TEXT)?, length.max(LEAST_CHUNK_TOKENS))?)
        }
    };
    chunks.tokens.truncate(most.saturating_mul(chunks.length));

    let mut engine = load(model, options, &chunks)?;
    signals::catch_stop();
    let (before, mut tally) = (engine.usage.snapshot(), Tally::new(base));
    match &save {
        None => tally = score(&mut engine, &chunks, tally)?,
        Some(path) => {
            let (model, mut scoring) = (Arc::clone(&engine.model), Ok(()));
            let written = write_atomically(path, |out| {
                let file = out.get_ref().try_clone()?;
                let run = SavedRun::create(file, &chunks, model.tokenizer()?, model.token_limit())?;
                note!("the saved run takes {}", Size(run.len_bytes()));
                tally.saved = Some(run);
                scoring =
                    score(&mut engine, &chunks, std::mem::take(&mut tally)).map(|all| tally = all);
                scoring.clone()
            });
            scoring.and(written.context(|| format!("cannot write {}", path.display())))?;
        }
    }
    let used = engine.usage.snapshot() - before;
    note!("{} chunks of {} tokens{}", chunks.count(), chunks.length, report::experts_text(&used));
    report::profile(&mut engine);
    match args.has(JSON) {
        true => {
            let result = tally.json().with("chunks", chunks.count());
            Ok(writeln!(stdout(), "{}", report::with_statistics(result, &engine))?)
        }
        false => Ok(writeln!(stdout(), "{tally}")?),
    }
}

/// Whole chunks, each with BOS in place of its first token if the model expects one.
fn cut(model: &Model, path: &Path, length: usize) -> Result<Chunks> {
    let (tokenizer, text) = (model.tokenizer()?, common::read_lines(path)?);
    let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
    let mut tokens = tokenizer.encode(text.strip_suffix('\n').unwrap_or(&text), Controls::AsText);
    tokens.splice(..0, bos);
    if tokens.len() < length {
        let problem =
            format!("{} has {} tokens, and a chunk is {length}", path.display(), tokens.len());
        return Err(Error::new(problem).cure("give a longer text, or a smaller --ctx"));
    }
    tokens.truncate(tokens.len() / length * length);
    tokens.iter_mut().step_by(length).for_each(|first| *first = bos.unwrap_or(*first));
    Ok(Chunks { tokens, length })
}

/// A step holds no more tokens than the context, so the context spans the chunks of a step.
fn load(model: Arc<Model>, options: Options, chunks: &Chunks) -> Result<Engine> {
    let cards = Cards::open(&options)?;
    let one = Options { context: ContextSize::Exactly(chunks.length), ..options };
    let placement = Arrangement::new(&model, &cards.devices, &one)?.placement;
    let is_wide = placement.streams() || placement.roles.is_some();
    let step = one.batch.unwrap_or(if is_wide { SWEEP_TOKENS } else { USUAL_CHUNK_TOKENS });
    let most = (step.min(model.sound_context()) / chunks.length).min(chunks.count());
    let with_chunks = |count: usize| Options {
        context: ContextSize::Exactly(count * chunks.length),
        parallel: Parallel::Batch(Some(count)),
        // A card chooses its own.
        batch: one.batch.or(placement.roles.is_none().then_some(count * chunks.length)),
        ..one.clone()
    };
    let counts = std::iter::successors(Some(most), |count| Some(count / 2));
    let fits = |options: &Options| {
        Arrangement::new(&model, &cards.devices, options)
            .is_ok_and(|wide| placement.streams() || !wide.placement.streams())
    };
    let wide = counts.take_while(|&count| count > 1).map(with_chunks).find(fits);
    Engine::load_on(cards, model, wide.as_ref().unwrap_or(&one))
}

struct ChunkScorer {
    /// The position of the first token that is scored, and how many the chunks before it have.
    first: usize,
    earlier: usize,
    tally: Rc<RefCell<Tally>>,
}

impl PromptScorer for ChunkScorer {
    fn first(&self) -> usize {
        self.first
    }

    fn score(&mut self, token: PromptToken) -> Result<()> {
        self.tally.borrow_mut().add(self.earlier + token.position - self.first, &token)
    }
}

fn score(engine: &mut Engine, chunks: &Chunks, tally: Tally) -> Result<Tally> {
    let (tally, mut events) = (Rc::new(RefCell::new(tally)), Events::default());
    let mut progress = Progress::count("scoring", chunks.count() as u64, "chunks");
    let (slots, mut added, mut done) = (engine.load_report().slots, 0, 0);
    while done < chunks.count() {
        ensure!(!signals::stop_requested(), "interrupted");
        while added < chunks.count().min(done + slots) {
            let (first, earlier) = (chunks.first_scored(), added * chunks.scored_each());
            engine.add(Request {
                prompt: chunks.tokens[added * chunks.length..][..chunks.length].into(),
                logprobs: Some(1),
                scorer: Some(Box::new(ChunkScorer { first, earlier, tally: Rc::clone(&tally) })),
                ..Request::default()
            })?;
            added += 1;
        }
        engine.step(&mut events)?;
        for (_, event) in events.iter() {
            if let Event::Finished(outcome) = event {
                outcome.clone()?;
                done += 1;
            }
        }
        progress.update(done as u64);
    }
    Ok(tally.take())
}
