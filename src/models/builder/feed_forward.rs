//! Dense feed-forward networks, routers and banks of experts.

use super::{Builder, Residual};
use crate::error::{Result, ensure, fail};
use crate::formats::Format;
use crate::plan::{
    Activation, Bank, BankId, BankMatrix, Groups, Linear, Route, Routing, Scoring, Value, Weight,
};

const MAX_EXPERTS: usize = 4096;
const MAX_PICKS: usize = 32;

/// A softmax over the picked experts.
pub const SOFTMAX: Routing =
    Routing { scoring: Scoring::Softmax, bias: None, normalize: true, scale: 1.0, groups: None };

impl Builder<'_> {
    /// The network of `ffn_gate`, `ffn_up` and `ffn_down`, each followed by `suffix`.
    pub fn ffn(
        &mut self,
        h: Value,
        suffix: &str,
        activation: Activation,
        onto: impl Into<Residual>,
    ) -> Result<Value> {
        let [gate, up, down] = ["gate", "up", "down"].map(|role| format!("ffn_{role}{suffix}"));
        let inner_width = self.rows(&gate)?;
        let gate = self.project(h, &gate, inner_width)?;
        let up = self.project(h, &up, inner_width)?;
        let inner = self.glu(gate, up, activation);
        self.project_onto(inner, &down, h.width, onto)
    }

    pub fn is_moe(&self) -> bool {
        self.has("ffn_gate_inp")
    }

    /// Routed experts, and the shared one if there is one, which runs while they are fetched.
    pub fn moe(
        &mut self,
        h: Value,
        routing: Routing,
        activation: Activation,
        onto: impl Into<Residual>,
    ) -> Result<Value> {
        let mut onto = onto.into();
        let logits = self.router_logits(h)?;
        let bank = self.expert_bank(h.width, activation)?;
        let route = self.route(logits, routing, bank, h);
        if self.has("ffn_gate_shexp") {
            onto.add = Some(self.ffn(h, "_shexp", activation, onto)?);
        }
        Ok(self.experts(route, onto.factor, onto.add))
    }

    pub fn expert_count(&self) -> Result<usize> {
        self.count_up_to("expert_count", MAX_EXPERTS)
    }

    /// Computed in f32 whatever the file holds: one flipped pick outweighs all other rounding.
    pub fn router_logits(&mut self, h: Value) -> Result<Value> {
        let experts = self.expert_count()?;
        let linear = Linear {
            weight: self.floats("ffn_gate_inp", &[h.width, experts])?,
            scale: self.scalar_or("ffn_gate_inp.scale", 1.0)?,
            bias: self.optional_vector("ffn_gate_inp.bias", experts)?,
        };
        Ok(self.matmul(h, linear))
    }

    /// For a sigmoid router whose last rows score the shared experts. Also returns their weights,
    /// which together with the picks' sum to `scale`.
    pub fn route_beside_shared(
        &mut self,
        h: Value,
        scale: f32,
        activation: Activation,
    ) -> Result<(Route, Value)> {
        let bank = self.expert_bank(h.width, activation)?;
        let Bank { experts, top_k, .. } = *self.bank(bank);
        let shared = self.count_up_to("expert_shared_count", MAX_PICKS - top_k)?;
        let router = self.take("ffn_gate_inp", &[h.width, experts + shared])?;
        let logits = [(0, experts), (experts, shared)].map(|(first, rows)| {
            let part = self.bind_rows(router, Format::F32, first, rows);
            self.matmul(h, part)
        });
        let bias = Some(self.selection_bias()?);
        let routing = Routing { scoring: Scoring::Sigmoid, bias, scale, ..SOFTMAX };
        Ok(self.route_sharing(logits, routing, bank, h))
    }

    fn selection_bias(&mut self) -> Result<Weight> {
        let name = if self.has("exp_probs_b.bias") { "exp_probs_b.bias" } else { "exp_probs_b" };
        self.vector(name, self.expert_count()?)
    }

    /// Routing whose choice is biased by `exp_probs_b`. `usual` holds if the file names no scoring.
    pub fn biased_routing(&mut self, usual: Scoring) -> Result<Routing> {
        Ok(Routing { bias: Some(self.selection_bias()?), ..self.unbiased_routing(usual)? })
    }

    pub fn unbiased_routing(&self, usual: Scoring) -> Result<Routing> {
        let scoring = match self.get("expert_gating_func")?.unwrap_or(0u32) {
            0 => usual,
            1 => Scoring::Softmax,
            2 => Scoring::Sigmoid,
            4 => Scoring::SqrtSoftplus,
            other => fail!("expert_gating_func {other} is not supported"),
        };
        Ok(Routing {
            scoring,
            bias: None,
            normalize: self.get("expert_weights_norm")?.unwrap_or(true),
            scale: self.factor_or("expert_weights_scale", 1.0)?,
            groups: self.expert_groups()?,
        })
    }

    fn expert_groups(&self) -> Result<Option<Groups>> {
        let count = self.get("expert_group_count")?.unwrap_or(1usize);
        if count <= 1 {
            return Ok(None);
        }
        let (experts, top_k) = (self.expert_count()?, self.count("expert_used_count")?);
        let (used, size) = (self.count_up_to("expert_group_used_count", count)?, experts / count);
        let valid = experts.is_multiple_of(count) && size >= 2 && used * size >= top_k;
        ensure!(valid, "cannot pick {top_k} of {experts} experts from {used} of {count} groups");
        Ok((used < count).then_some(Groups { count, used }))
    }

    /// This layer's routed experts, each of which maps `width` channels to as many.
    pub fn expert_bank(&mut self, width: usize, activation: Activation) -> Result<BankId> {
        let experts = self.expert_count()?;
        let top_k = self.count_up_to("expert_used_count", experts.min(MAX_PICKS))?;
        let [gate, up] = if self.has("ffn_gate_up_exps") {
            self.fused_halves("ffn_gate_up_exps", width, experts)?
        } else {
            let shape = [width, self.rows("ffn_gate_exps")?, experts];
            [self.bank_matrix("ffn_gate_exps", shape)?, self.bank_matrix("ffn_up_exps", shape)?]
        };
        let down = self.bank_matrix("ffn_down_exps", [gate.rows, width, experts])?;
        let (layer, matrices) = (self.layer(), [gate, up, down]);
        Ok(self.add_bank(Bank { layer, experts, top_k, matrices, activation }))
    }

    fn bank_matrix(&mut self, name: &str, shape: [usize; 3]) -> Result<BankMatrix> {
        let matrix = self.unbiased_bank_matrix(name, shape)?;
        let bias = format!("{name}.bias");
        let biases = self.has(&bias).then(|| self.floats(&bias, &shape[1..])).transpose()?;
        Ok(BankMatrix { biases, ..matrix })
    }

    fn unbiased_bank_matrix(&mut self, name: &str, shape: [usize; 3]) -> Result<BankMatrix> {
        let [cols, rows, experts] = shape;
        let info = self.take(name, &shape)?;
        Ok(BankMatrix {
            format: info.format,
            cols,
            rows,
            shard: info.shard,
            offset: info.offset,
            stride: (rows * info.row_bytes()) as u64,
            scales: self.optional_vector(&format!("{name}.scale"), experts)?,
            biases: None,
        })
    }

    /// Within each expert, the gate's rows come first and the up matrix's after them.
    fn fused_halves(&mut self, name: &str, cols: usize, experts: usize) -> Result<[BankMatrix; 2]> {
        let rows = self.rows(name)?.div_ceil(2);
        let gate =
            BankMatrix { rows, ..self.unbiased_bank_matrix(name, [cols, 2 * rows, experts])? };
        let mut halves = [gate, BankMatrix { offset: gate.offset + gate.stride / 2, ..gate }];
        let bias = format!("{name}.bias");
        if self.has(&bias) {
            let both = self.read(&bias, &[2 * rows, experts])?;
            for (index, half) in halves.iter_mut().enumerate() {
                let own: Vec<&[f32]> = both.chunks(rows).skip(index).step_by(2).collect();
                half.biases = Some(self.constant(&bias, &own.concat()));
            }
        }
        Ok(halves)
    }
}
