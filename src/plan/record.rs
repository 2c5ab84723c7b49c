//! The calls with which a model records its ops. Shapes are checked when tensors are bound, so a
//! mismatch here is our bug.

use std::f64::consts::TAU;

use super::*;
use crate::formats::Format;

/// The most products, and the most head transforms, that share one op.
const MAX_PRODUCTS: usize = 4;
const MAX_TRANSFORMS: usize = 5;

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

    /// A rotation of a head's first channels, given each pair's radians per position.
    pub fn rope(&mut self, frequencies: &[f64], pairing: Pairing, magnitude: f32) -> Rope {
        let split = |turns: f64| [turns as f32, (turns - f64::from(turns as f32)) as f32];
        let table: Vec<f32> = frequencies.iter().flat_map(|radians| split(radians / TAU)).collect();
        let turns = self.constant("rope turns", &table);
        Rope { turns, pairs: frequencies.len(), first: 0, pairing, magnitude }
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

    /// Normalizes and rotates each head of `x`, which may be a value or parts of values.
    pub fn heads(&mut self, x: impl Into<HeadInput>, spec: HeadSpec) -> Value {
        let x = x.into();
        let out = self.value(x.width());
        self.transform(x, spec, Destination::Value(out));
        out
    }

    /// Like [`Self::heads`], but the result goes to a new cache.
    pub fn cache(
        &mut self,
        x: impl Into<HeadInput>,
        spec: HeadSpec,
        window: Option<usize>,
    ) -> StateId {
        let x = x.into();
        self.store(x, spec, State::Cache { width: x.width(), window })
    }

    /// Like [`Self::cache`], for the keys of an indexer.
    pub fn index_cache(&mut self, x: Value, spec: HeadSpec) -> StateId {
        self.store(x, spec, State::Index { width: x.width, stride: 1 })
    }

    /// Like [`Self::cache`], for any kind of cache.
    pub fn store(&mut self, x: impl Into<HeadInput>, spec: HeadSpec, kind: State) -> StateId {
        let cache = self.add_state(kind);
        self.transform(x.into(), spec, Destination::Cache(cache));
        cache
    }

    fn transform(&mut self, mut x: HeadInput, spec: HeadSpec, to: Destination) {
        if x.tail.is_none() {
            x.body = x.body.in_heads(spec.width);
        }
        assert_eq!(x.width(), x.body.heads * spec.width);
        let item = HeadTransform { x, spec, to };
        let independent =
            |other: &HeadTransform| other.to.value().is_none_or(|out| !x.values().contains(&out));
        match self.open_op() {
            Some(Op::Heads(items))
                if items.len() < MAX_TRANSFORMS && items.iter().all(independent) =>
            {
                items.push(item);
            }
            _ => self.ops.push(Op::Heads(vec![item])),
        }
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

    /// Picks the experts of `bank` that will read `x`.
    pub fn route(&mut self, logits: Value, routing: Routing, bank: BankId, x: Value) -> Route {
        self.route_given(None, logits, routing, bank, x)
    }

    /// Like [`Self::route`], but if picks are `given`, the router only weighs them.
    pub fn route_given(
        &mut self,
        given: Option<Value>,
        logits: Value,
        routing: Routing,
        bank: BankId,
        x: Value,
    ) -> Route {
        let route = Route { given, ..self.plain_route(logits, routing, bank, x) };
        self.ops.push(Op::Route(route));
        route
    }

    /// Like [`Self::route`], and also returns the [`SharedWeights`] for the second `logits`.
    pub fn route_sharing(
        &mut self,
        [routed, logits]: [Value; 2],
        routing: Routing,
        bank: BankId,
        x: Value,
    ) -> (Route, Value) {
        assert_eq!(routing.scoring, Scoring::Sigmoid);
        let weights = self.value(logits.width);
        let shared = Some(SharedWeights { logits, weights });
        let route = Route { shared, ..self.plain_route(routed, routing, bank, x) };
        self.ops.push(Op::Route(route));
        (route, weights)
    }

    fn plain_route(&mut self, logits: Value, routing: Routing, bank: BankId, x: Value) -> Route {
        let picks = self.value(2 * self.bank(bank).top_k);
        Route { logits: Some(logits), given: None, routing, bank, x: Some(x), picks, shared: None }
    }

    /// `add + factor *` the weighted sum of the picked experts.
    pub fn experts(&mut self, route: Route, factor: f32, add: impl Into<Option<Value>>) -> Value {
        self.experts_beside(route, None, factor, add.into())
    }

    /// [`Self::experts`] with a shared expert in the sum.
    pub fn experts_beside(
        &mut self,
        route: Route,
        shared: Option<GatedExpert>,
        factor: f32,
        add: Option<Value>,
    ) -> Value {
        let Route { picks, bank, x, .. } = route;
        let x = x.expect("models record no guesses");
        let width = self.bank(bank).matrices[2].rows;
        self.push(width, |out| Op::Experts(Experts { x, picks, bank, shared, factor, add, out }))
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
