//! The calls with which a model records its ops. Shapes are checked when tensors are bound, so a
//! mismatch here is our bug.

use super::*;
use crate::formats::Format;

/// The most products that share one op.
pub const MAX_PRODUCTS: usize = 4;

impl Plan {
    pub fn add_tensor(&mut self, tensor: Tensor) -> Weight {
        self.tensors.push(tensor);
        Weight(self.tensors.len() - 1)
    }

    /// A vector that is computed rather than read from the file.
    pub fn constant(&mut self, name: &str, values: &[f32]) -> Weight {
        self.table(name, values.len(), values)
    }

    /// Like [`Self::constant`], in rows of `cols` values.
    pub fn table(&mut self, name: &str, cols: usize, values: &[f32]) -> Weight {
        let source = Source::Bytes(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let (name, rows) = (name.to_owned(), values.len() / cols);
        self.add_tensor(Tensor { name, format: Format::F32, cols, rows, source })
    }

    pub fn add_bank(&mut self, bank: Bank) -> BankId {
        self.banks.push(bank);
        BankId(self.banks.len() - 1)
    }

    pub fn add_state(&mut self, state: State) -> StateId {
        self.states.push(state);
        StateId(self.states.len() - 1)
    }

    pub(super) fn value(&mut self, width: usize) -> Value {
        let value = Value { id: self.values.len(), width };
        self.values.push(value);
        value
    }

    /// Records the op that `make` builds around a new value, and returns that value.
    pub(super) fn push(&mut self, width: usize, make: impl FnOnce(Value) -> Op) -> Value {
        let out = self.value(width);
        self.ops.push(make(out));
        out
    }

    pub fn embed(&mut self, table: Weight, scale: f32) -> Value {
        self.push(self.tensor(table).cols, |out| Op::Embed(Embed { table, scale, out }))
    }

    pub fn rms_norm(&mut self, x: Value, weight: impl Into<Option<Weight>>, eps: f32) -> Value {
        let rms = Rms { weight: weight.into(), eps };
        self.push(x.width, |out| Op::Norm(Norm { x, rms, out }))
    }

    pub fn matmul(&mut self, x: Value, linear: impl Into<Linear>) -> Value {
        self.matmul_add(x, linear, 1.0, None)
    }

    /// `add + factor * linear(x)`. Consecutive products of one input become one op.
    pub fn matmul_add(
        &mut self,
        x: Value,
        linear: impl Into<Linear>,
        factor: f32,
        add: impl Into<Option<Value>>,
    ) -> Value {
        let (linear, add) = (linear.into(), add.into());
        let Tensor { cols, rows, .. } = *self.tensor(linear.weight);
        assert!(x.width.is_multiple_of(cols) && rows.is_multiple_of(x.width / cols));
        assert!(add.is_none_or(|add| add.width == rows));
        let product = Product { linear, factor, add, out: self.value(rows) };
        match self.open_op() {
            Some(Op::Matmul(op))
                if op.x == x && add.is_none() && op.products.len() < MAX_PRODUCTS =>
            {
                op.products.push(product);
            }
            _ => self.ops.push(Op::Matmul(Matmul { x, products: vec![product] })),
        }
        product.out
    }

    /// The last op, unless it is on the other side of the head's start.
    pub(super) fn open_op(&mut self) -> Option<&mut Op> {
        self.ops[self.head_start..].last_mut()
    }

    pub fn attention(&mut self, q: Value, spec: AttentionSpec) -> Value {
        self.sparse_attention(q, spec, Sparsity::default())
    }

    /// Attention in which each row of a step sees all the others.
    pub fn block_attention(&mut self, q: Value, spec: AttentionSpec) -> Value {
        let (sparsity, by_distance, whole_step) = (Sparsity::default(), None, true);
        let op = |out| Op::Attention(Attention { q, spec, sparsity, by_distance, whole_step, out });
        self.push(spec.heads * spec.value_width, op)
    }

    pub fn glu(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        assert_eq!(gate.width, up.width);
        self.push(gate.width, |out| Op::Glu(Glu { gate, up, activation, out }))
    }

    /// Ends the trunk. The head may read no other value than `hidden`, and no state.
    pub fn start_head(&mut self, hidden: Value) {
        self.head_start = self.ops.len();
        self.hidden = Some(hidden);
    }

    pub fn finish(&mut self, logits: Value) {
        self.logits = Some(logits);
    }
}
