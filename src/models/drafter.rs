//! Small networks that guess a model's next tokens from its hidden states.

use std::path::Path;

use super::builder::{Builder, Contents};
use super::{deepseek32, dflash, glm_dsa, glm4moe, hy_v3, qwen3next, qwen35};
use crate::error::{Context, Result};
use crate::gguf::Gguf;
use crate::plan::{Plan, StateId};

pub struct Drafter {
    pub plan: Plan,
    /// Where its weights are, unless that is the model's own file.
    pub gguf: Option<Gguf>,
    /// Each port of the model, with the port of the drafter that its rows go to.
    pub links: Vec<[StateId; 2]>,
    pub method: Method,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// A step takes a token and the hidden state before it, and gives the next of each.
    Chain { hidden: StateId },
    /// A step fills in a whole block of masked tokens. Other steps only cache the context.
    Block { length: usize, mask: u32, roles: StateId },
}

impl Method {
    /// What a row of a block drafter's `roles` holds.
    pub const CONTEXT_ROLE: [f32; 4] = [1.0, 0.0, 0.0, 0.0];
    pub const BLOCK_ROLE: [f32; 4] = [0.0, 1.0, 0.0, 0.0];
}

/// Each of these adds to `target`, the plan of the model in `gguf`, the exports that it needs.
impl Drafter {
    /// The model's own nextn block, if it has one that is supported.
    pub fn nextn(gguf: &Gguf, contents: Contents, target: &mut Plan) -> Result<Option<Self>> {
        let name = gguf.metadata.require("general.architecture")?;
        let (architecture, mut m) = (super::find(name)?, Builder::new(gguf, name, contents)?);
        let known = [
            deepseek32::ARCHITECTURE,
            glm4moe::ARCHITECTURE,
            glm_dsa::ARCHITECTURE,
            hy_v3::ARCHITECTURE,
            qwen35::ARCHITECTURE,
            qwen3next::ARCHITECTURE,
        ];
        if !(known.iter().any(|known| known.names == architecture.names) && m.start_nextn()) {
            return Ok(None);
        }
        (architecture.record)(&mut m)?;
        let mut plan = m.into_plan()?;
        let links = vec![[target.export_final_norm(), plan.imports()[0]]];
        let method = Method::Chain { hidden: plan.export_final_norm() };
        Ok(Some(Self { plan, gguf: None, links, method }))
    }

    pub fn dflash(path: &Path, gguf: &Gguf, target: &mut Plan) -> Result<Self> {
        dflash::record(Gguf::open(path)?, gguf, target).context(|| path.display())
    }
}
