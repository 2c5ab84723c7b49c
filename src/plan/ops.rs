//! The ops. Each is the size of one of a model's ideas, so back ends have little left to fuse.

use super::{
    Activation, BankId, Blend, Concat, Convolve, DeltaRule, Distances, Linear, Mix, Plan, Pooling,
    Port, Rounding, Select, Slice, Sparsity, Stage, StateId, Value, Weight,
};

#[derive(Clone, Debug)]
pub enum Op {
    Embed(Embed),
    Import(Port),
    Export(Port),
    Norm(Norm),
    Pointwise(Vec<Stage>),
    Blend(Blend),
    Matmul(Matmul),
    Concat(Concat),
    /// Independent transforms that can run side by side.
    Heads(Vec<HeadTransform>),
    Select(Select),
    Distances(Distances),
    Attention(Attention),
    Convolve(Convolve),
    DeltaRule(Box<DeltaRule>),
    /// Independent poolings.
    Pool(Vec<Pooling>),
    Mix(Mix),
    Glu(Glu),
    Route(Route),
    Experts(Experts),
}

/// Each token's row of `table`, times `scale`. Tables stay on the host.
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub table: Weight,
    pub scale: f32,
    pub out: Value,
}

/// RMS normalization, then an optional gain for each channel.
#[derive(Clone, Copy, Debug)]
pub struct Rms {
    pub weight: Option<Weight>,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub x: Value,
    pub rms: Rms,
    pub out: Value,
}

/// Independent products of one input.
#[derive(Clone, Debug)]
pub struct Matmul {
    pub x: Value,
    pub products: Vec<Product>,
}

/// `out = add + factor * linear(x)`.
///
/// Where `x` is `n` times as wide as the matrix, the product is block diagonal: the i-th slice of
/// `x` meets the i-th of `n` equal runs of rows. An f32 matrix never sees a rounded `x`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub linear: Linear,
    pub factor: f32,
    pub add: Option<Value>,
    pub out: Value,
}

/// What happens to each head of a query, key or value: the norm, the rotation, the rounding.
#[derive(Clone, Copy, Debug)]
pub struct HeadSpec {
    pub width: usize,
    pub rms: Option<Rms>,
    /// Makes the norm a layer norm: the mean is taken away before it, and this is added after it.
    pub shift: Option<Weight>,
    pub rope: Option<Rope>,
    /// Passes the rotated head through a Hadamard matrix. Done to both queries and keys it changes
    /// no score, and a key's few large channels no longer set the scale of an integer cache.
    pub spread: bool,
    pub rounding: Option<Rounding>,
}

/// Each head is that head of `body`, then that of `tail`, which the norm leaves alone.
#[derive(Clone, Copy, Debug)]
pub struct HeadInput {
    pub body: Slice,
    pub tail: Option<Slice>,
}

#[derive(Clone, Copy, Debug)]
pub struct HeadTransform {
    pub x: HeadInput,
    pub spec: HeadSpec,
    pub to: Destination,
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Value(Value),
    /// The cache's row for the token's position. Where a row stands for several positions, only
    /// the last of them writes it, with the rotation of the first.
    Cache(StateId),
}

/// Rotates `pairs` pairs among the `2 * pairs` channels from `first` on.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// Turns per position for each pair, as two f32 whose sum keeps far positions exact.
    pub turns: Weight,
    pub pairs: usize,
    pub first: usize,
    pub pairing: Pairing,
    pub magnitude: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Channels `2i` and `2i + 1`.
    Adjacent,
    /// Channels `i` and `i + pairs`.
    Neox,
}

/// Causal grouped-query attention over caches that already hold this step's rows.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub keys: StateId,
    /// May be `keys` itself: a value is then the start of its key, as in latent attention.
    pub values: StateId,
    pub value_width: usize,
    pub scale: f32,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    /// For each head, one more logit that has no value.
    pub sinks: Option<Weight>,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub q: Value,
    pub spec: AttentionSpec,
    pub sparsity: Sparsity,
    /// A [`Distances`] table, which is added to the scaled scores.
    pub by_distance: Option<Value>,
    /// Whether a query sees the step's later rows too.
    pub whole_step: bool,
    pub out: Value,
}

#[derive(Clone, Copy, Debug)]
pub struct Glu {
    pub gate: Value,
    pub up: Value,
    pub activation: Activation,
    pub out: Value,
}

/// Turns a router's logit into a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Picks the experts with the highest `score + bias`, the lower index on a tie. A pick's weight is
/// its score, over the picks' sum (at least 2^-14) if `normalize`, times `scale`.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub scoring: Scoring,
    pub bias: Option<Weight>,
    pub normalize: bool,
    pub scale: f32,
    pub groups: Option<Groups>,
}

/// Experts form `count` equal runs, each ranked by the sum of its two best. Picks come only from
/// the best `used` runs.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub count: usize,
    pub used: usize,
}

/// Picks experts and starts to fetch them. Ops before the matching [`Experts`] hide the wait.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// Only a guess at `given` picks does without.
    pub logits: Option<Value>,
    /// Picks that are already made, laid out as `picks` are. Each weight multiplies a score.
    pub given: Option<Value>,
    pub routing: Routing,
    pub bank: BankId,
    /// What the experts will read. `None` marks a guess, made only to read ahead.
    pub x: Option<Value>,
    /// `top_k` expert indices as floats, best first, then their `top_k` weights.
    pub picks: Value,
    pub shared: Option<SharedWeights>,
}

/// Experts that every token uses, but that compete with the picks for weight. The weights of both
/// are then their sigmoid scores over the sum of all those, however small, times the scale.
#[derive(Clone, Copy, Debug)]
pub struct SharedWeights {
    pub logits: Value,
    pub weights: Value,
}

/// A shared expert's output, whose weight is the sigmoid of a row's one `logit`.
#[derive(Clone, Copy, Debug)]
pub struct GatedExpert {
    pub out: Value,
    pub logit: Value,
}

/// `out = add + factor * sum of weight * expert(x)`, summed in pick order, then `shared`.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub x: Value,
    pub picks: Value,
    pub bank: BankId,
    pub shared: Option<GatedExpert>,
    pub factor: f32,
    pub add: Option<Value>,
    pub out: Value,
}

/// Collects a list of plain, optional or iterable operands.
macro_rules! operands {
    ($($operand:expr),*) => { std::iter::empty()$(.chain($operand))*.collect() };
}

impl Op {
    /// What a profile calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Import(_) | Self::Export(_) => "port",
            Self::Norm(_) => "norm",
            Self::Pointwise(_) => "pointwise",
            Self::Blend(_) => "blend",
            Self::Matmul(_) => "matmul",
            Self::Concat(_) => "concat",
            Self::Heads(_) => "heads",
            Self::Select(_) => "select",
            Self::Distances(_) => "distances",
            Self::Attention(_) => "attention",
            Self::Convolve(_) => "convolution",
            Self::DeltaRule(_) => "delta rule",
            Self::Pool(_) => "pool",
            Self::Mix(_) => "streams",
            Self::Glu(_) => "glu",
            Self::Route(_) => "route",
            Self::Experts(_) => "experts",
        }
    }

    pub fn reads(&self) -> Vec<Value> {
        match self {
            Self::Embed(_) | Self::Import(_) => Vec::new(),
            Self::Export(port) => vec![port.value],
            Self::Norm(op) => vec![op.x],
            Self::Pointwise(stages) => super::pointwise::inputs(stages),
            Self::Blend(op) => op.inputs.clone(),
            Self::Matmul(op) => operands!([op.x], op.products.iter().filter_map(|p| p.add)),
            Self::Concat(op) => op.parts.iter().map(|part| part.x).collect(),
            Self::Heads(items) => items.iter().flat_map(|item| item.x.values()).collect(),
            Self::Select(op) => operands!([op.q], op.ranking.weights()),
            Self::Distances(op) => vec![op.q, op.bias.mix],
            Self::Attention(op) => {
                operands!([op.q], op.sparsity.selection.map(|s| s.picks), op.by_distance)
            }
            Self::Convolve(op) => operands!([op.convolution.x.x], op.add),
            Self::DeltaRule(op) => op.spec.values(),
            Self::Pool(items) => items.iter().flat_map(|item| [item.values, item.scores]).collect(),
            Self::Mix(op) => op.reads(),
            Self::Glu(op) => vec![op.gate, op.up],
            Self::Route(op) => operands!(op.logits, op.given, op.x, op.shared.map(|s| s.logits)),
            Self::Experts(op) => {
                let shared = op.shared.iter().flat_map(|shared| [shared.out, shared.logit]);
                operands!([op.x, op.picks], shared, op.add)
            }
        }
    }

    pub fn writes(&self) -> Vec<Value> {
        match self {
            Self::Embed(op) => vec![op.out],
            Self::Import(port) => vec![port.value],
            Self::Export(_) => Vec::new(),
            Self::Norm(op) => vec![op.out],
            Self::Pointwise(stages) => stages.iter().map(|stage| stage.out).collect(),
            Self::Blend(op) => vec![op.out],
            Self::Matmul(op) => op.products.iter().map(|product| product.out).collect(),
            Self::Concat(op) => vec![op.out],
            Self::Heads(items) => items.iter().filter_map(|item| item.to.value()).collect(),
            Self::Select(op) => vec![op.out.picks],
            Self::Distances(op) => vec![op.sharpened_q, op.table],
            Self::Attention(op) => vec![op.out],
            Self::Convolve(op) => vec![op.out],
            Self::DeltaRule(op) => operands!(op.work, [op.out]),
            Self::Pool(items) => items.iter().map(|item| item.out).collect(),
            Self::Mix(op) => op.writes(),
            Self::Glu(op) => vec![op.out],
            Self::Route(op) => operands!([op.picks], op.shared.map(|shared| shared.weights)),
            Self::Experts(op) => vec![op.out],
        }
    }

    /// The weights that must be where the op runs.
    pub fn weights(&self, plan: &Plan) -> Vec<Weight> {
        match self {
            Self::Embed(_) | Self::Concat(_) | Self::Select(_) | Self::Glu(_) => Vec::new(),
            Self::Import(_) | Self::Export(_) => Vec::new(),
            Self::Norm(op) => operands!(op.rms.weight),
            Self::Pointwise(stages) => stages.iter().filter_map(|s| s.formula.gains()).collect(),
            Self::Blend(op) => vec![op.query],
            Self::Matmul(op) => {
                let linears = op.products.iter().map(|product| product.linear);
                linears.flat_map(|linear| [Some(linear.weight), linear.bias]).flatten().collect()
            }
            Self::Heads(items) => items.iter().flat_map(|item| item.spec.weights()).collect(),
            Self::Distances(op) => vec![op.bias.profiles],
            Self::Attention(op) => operands!(op.spec.sinks),
            Self::Convolve(op) => vec![op.convolution.taps],
            Self::DeltaRule(op) => op.spec.weights(),
            Self::Pool(items) => items.iter().map(|item| item.biases).collect(),
            Self::Mix(op) => op.weights(),
            Self::Route(op) => operands!(op.routing.bias),
            Self::Experts(op) => {
                let matrices = plan.bank(op.bank).matrices.iter();
                matrices.flat_map(|matrix| [matrix.scales, matrix.biases]).flatten().collect()
            }
        }
    }
}

impl AttentionSpec {
    /// All heads share the one of `keys`, whose start is also the value.
    pub fn latent(heads: usize, keys: StateId, value_width: usize, scale: f32) -> Self {
        let (window, sinks) = (None, None);
        Self { heads, kv_heads: 1, keys, values: keys, value_width, scale, window, sinks }
    }
}

impl HeadSpec {
    pub fn plain(width: usize) -> Self {
        Self { width, rms: None, shift: None, rope: None, spread: false, rounding: None }
    }

    fn weights(&self) -> Vec<Weight> {
        operands!(self.rms.and_then(|rms| rms.weight), self.shift, self.rope.map(|rope| rope.turns))
    }
}

impl<T: Into<Slice>> From<T> for HeadInput {
    fn from(body: T) -> Self {
        Self { body: body.into(), tail: None }
    }
}

impl HeadInput {
    pub fn joined(body: Slice, tail: Slice) -> Self {
        assert_eq!(body.heads, tail.heads);
        Self { body, tail: Some(tail) }
    }

    /// Of all heads together.
    pub fn width(&self) -> usize {
        self.body.heads * (self.body.width + self.tail.map_or(0, |tail| tail.width))
    }

    pub fn values(&self) -> Vec<Value> {
        operands!([self.body.x], self.tail.map(|tail| tail.x))
    }
}

impl Destination {
    /// The positions that one of its rows stands for.
    pub fn stride(self, plan: &Plan) -> usize {
        match self {
            Self::Value(_) => 1,
            Self::Cache(cache) => plan.state(cache).stride(),
        }
    }

    pub fn value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            Self::Cache(_) => None,
        }
    }
}
