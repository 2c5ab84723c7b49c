//! Where each value lies in device memory, and in which forms.
//!
//! Decode and bulk prefill have a layout each. The head always runs in decode's.

use std::ops::Range;

use super::args::{GroupScale, HALVES_STEP, Rows};
use super::split::Share;
use super::{Traits, encode};
use crate::formats::Format;
use crate::plan::{DECODE_ROWS, Lifetime, Op, Plan, StateShape, Value, pack};
use crate::sys::cuda::Address;

/// What a product reads its input as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Floats,
    Codes,
    Halves,
}

/// Which kernels a step uses.
#[derive(Clone, Copy)]
pub struct Path {
    pub traits: Traits,
    pub shape: StateShape,
    pub bulk: bool,
}

impl Path {
    pub fn max_rows(&self) -> usize {
        if self.bulk { self.shape.batch } else { DECODE_ROWS }
    }

    pub fn form(&self, format: Format, cols: usize) -> Form {
        let rounds = format != Format::F32 && cols.is_multiple_of(32);
        match () {
            () if self.bulk && self.traits.tensor_cores && rounds => Form::Halves,
            () if format.is_quantized() => Form::Codes,
            () => Form::Floats,
        }
    }
}

/// The sizes of a form's numbers and of its scales.
pub fn form_bytes(form: Form, rows: usize, width: usize) -> [usize; 2] {
    match form {
        Form::Floats => [rows * width * 4, 0],
        Form::Codes => [rows * width, rows * width / 32 * size_of::<GroupScale>()],
        Form::Halves => [rows * width.next_multiple_of(HALVES_STEP as usize) * 2, rows * 4],
    }
}

impl Rows {
    pub fn new(width: usize) -> Self {
        Self { width: width as i32, ..Self::default() }
    }

    pub fn with(mut self, form: Form, [numbers, scales]: [Address; 2]) -> Self {
        match form {
            Form::Floats => self.floats = numbers,
            Form::Codes => (self.codes, self.scales) = (numbers, scales),
            Form::Halves => (self.halves, self.half_scales) = (numbers, scales),
        }
        self
    }
}

/// One form of one value.
#[derive(Clone, Copy)]
struct Version {
    form: Form,
    /// Of its numbers. Its scales are the next buffer.
    buffer: usize,
    /// The op before which it is made from the floats, unless the value's writer makes it.
    made_before: Option<usize>,
}

pub struct Scratch {
    pub path: Path,
    pub base: Address,
    pub bytes: usize,
    offsets: Vec<usize>,
    /// By value.
    versions: Vec<Vec<Version>>,
    /// By op: the buffers that only it uses.
    temporaries: Vec<Range<usize>>,
}

impl Scratch {
    pub fn new(plan: &Plan, path: Path, share: &Share) -> Self {
        let lifetimes = plan.lifetimes();
        let mut buffers: Vec<(Lifetime, usize)> = Vec::new();
        let mut versions = vec![Vec::<Version>::new(); plan.values.len()];
        let mut writers = vec![0; plan.values.len()];
        let mut temporaries = Vec::new();
        let end = if path.bulk { plan.head_start } else { plan.ops.len() };
        for (index, op) in plan.ops[..end].iter().enumerate() {
            op.writes().iter().for_each(|value| writers[value.id] = index);
            let written = op.writes().into_iter().map(|value| (value, Form::Floats));
            // Of another card's op, only the floats that it writes may come here.
            let own = share.works_on(plan, index, path.bulk);
            let read = product_inputs(plan, op, &path).into_iter().filter(|_| own);
            for (value, form) in written.chain(read) {
                if versions[value.id].iter().any(|version| version.form == form) {
                    continue;
                }
                let writer = writers[value.id];
                let same_side = (writer < plan.head_start) == (index < plan.head_start);
                let by_writer = form == Form::Floats
                    || (form == Form::Codes
                        && same_side
                        && share.runs(writer)
                        && encode::writes_codes(&plan.ops[writer], &path));
                let made_before = (!by_writer).then_some(index);
                versions[value.id].push(Version { form, buffer: buffers.len(), made_before });
                let sizes = form_bytes(form, path.max_rows(), value.width);
                buffers.extend(sizes.map(|bytes| (lifetimes[value.id].clone(), bytes)));
            }
            let (first, lifetime) = (buffers.len(), index..=index + usize::from(!path.bulk));
            let sizes = if own { encode::temporaries(plan, op, &path) } else { Vec::new() };
            buffers.extend(sizes.into_iter().map(|bytes| (lifetime.clone(), bytes)));
            temporaries.push(first..buffers.len());
        }
        let (offsets, bytes) = pack(&buffers);
        Self { path, base: 0, bytes, offsets, versions, temporaries }
    }

    fn address(&self, buffer: usize) -> Address {
        self.base + self.offsets[buffer] as u64
    }

    fn rows(&self, value: Value, keep: impl Fn(&Version) -> bool) -> Rows {
        let kept = self.versions[value.id].iter().filter(|version| keep(version));
        kept.fold(Rows::new(value.width), |rows, version| {
            rows.with(version.form, [version.buffer, version.buffer + 1].map(|at| self.address(at)))
        })
    }

    /// Every form of a value, for its readers.
    pub fn input(&self, value: Value) -> Rows {
        self.rows(value, |_| true)
    }

    /// The forms that a value's writer makes.
    pub fn output(&self, value: Value) -> Rows {
        self.rows(value, |version| version.made_before.is_none())
    }

    /// The forms of a value that are to be made before this op.
    pub fn due(&self, value: Value, op: usize) -> Rows {
        self.rows(value, |version| version.made_before == Some(op))
    }

    /// In the order of [`encode::temporaries`].
    pub fn temporaries<const N: usize>(&self, op: usize) -> [Address; N] {
        assert_eq!(self.temporaries[op].len(), N);
        std::array::from_fn(|index| self.address(self.temporaries[op].start + index))
    }
}

fn product_inputs(plan: &Plan, op: &Op, path: &Path) -> Vec<(Value, Form)> {
    match op {
        Op::Matmul(op) => {
            let tensors = op.products.iter().map(|product| plan.tensor(product.linear.weight));
            tensors.map(|tensor| (op.x, path.form(tensor.format, tensor.cols))).collect()
        }
        Op::Experts(op) => {
            let matrices = plan.bank(op.bank).matrices[..2].iter();
            matrices.map(|matrix| (op.x, path.form(matrix.format, matrix.cols))).collect()
        }
        _ => Vec::new(),
    }
}
