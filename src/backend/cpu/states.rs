//! The pool of pages and slots, and the ports. Its memory is touched only where it is used.

use std::ops::Range;

use crate::backend::{Block, PageId, SlotId};
use crate::error::Result;
use crate::plan::{BlockLayout, Home, KvFormat, PAGE_POSITIONS, Plan, State, StateId, StateShape};
use crate::sys::buffer::Buffer;
use crate::sys::workers::Disjoint;

pub struct States {
    /// The ports, then the slots, then the pages.
    buffer: Buffer,
    map: StateMap,
    /// The slots, then the pages.
    in_use: Vec<bool>,
    borrowed_bytes: usize,
}

/// Where in the pool each state of each block lies.
pub struct StateMap {
    shape: StateShape,
    layout: BlockLayout,
    kinds: Vec<State>,
    /// By state: its bytes within a block of its home.
    parts: Vec<Range<usize>>,
    /// By slot.
    page_tables: Vec<Vec<PageId>>,
}

/// Where one sequence's rows of one cache lie.
#[derive(Clone, Copy)]
pub struct RowMap<'a> {
    /// The offset of the first row of the ring, or of page 0.
    start: usize,
    row_bytes: usize,
    order: RowOrder<'a>,
}

#[derive(Clone, Copy)]
enum RowOrder<'a> {
    Ring { rows: usize },
    Paged { state: State, table: &'a [PageId], page_bytes: usize },
}

/// One sequence's rows of `width` channels.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    pub format: KvFormat,
    pub width: usize,
    pub rows: RowMap<'a>,
    pub pool: &'a [u8],
}

impl States {
    pub fn new(plan: &Plan, shape: &StateShape) -> Result<Self> {
        let (layout, capacity) = (BlockLayout::packed(plan, shape), shape.capacity);
        let part = |(index, state): (usize, &State)| {
            let start = layout.offset(StateId(index)).expect("the layout has every state");
            start..start + state.block_bytes(shape)
        };
        let parts = plan.states.iter().enumerate().map(part).collect();
        let table = |_| Vec::with_capacity(shape.context_pages());
        let (kinds, page_tables) = (plan.states.clone(), (0..capacity.slots).map(table).collect());
        Ok(Self {
            buffer: Buffer::new(layout.bytes(capacity))?,
            map: StateMap { shape: *shape, layout, kinds, parts, page_tables },
            in_use: vec![false; capacity.slots + capacity.pages],
            borrowed_bytes: 0,
        })
    }

    /// That of the reserved blocks. The others borrow theirs.
    pub fn footprint(plan: &Plan, shape: &StateShape) -> usize {
        BlockLayout::packed(plan, shape).bytes(shape.reserved)
    }

    pub fn set_pages(&mut self, slot: SlotId, pages: &[PageId]) {
        let table = &mut self.map.page_tables[slot.0 as usize];
        table.clear();
        table.extend_from_slice(pages);
    }

    /// A block that goes out of use gives its memory back to the system.
    pub fn set_in_use(&mut self, block: Block, in_use: bool) {
        let StateShape { capacity, reserved, .. } = self.map.shape;
        let (id, first, reserved) = match block {
            Block::Slot(SlotId(id)) => (id as usize, 0, reserved.slots),
            Block::Page(PageId(id)) => (id as usize, capacity.slots, reserved.pages),
            Block::Step => return,
        };
        let bytes = self.map.block(block);
        if std::mem::replace(&mut self.in_use[first + id], in_use) == in_use {
            return;
        }
        let borrowed = if id < reserved { 0 } else { bytes.len() };
        if in_use {
            self.borrowed_bytes += borrowed;
        } else {
            self.borrowed_bytes -= borrowed;
            self.buffer.release(bytes);
        }
    }

    /// What the blocks in use take beyond the reserved ones.
    pub fn borrowed_bytes(&self) -> usize {
        self.borrowed_bytes
    }

    pub fn copy(&mut self, from: Block, to: Block) {
        assert_eq!(home(from), home(to), "{from:?} was copied to {to:?}");
        self.buffer.copy_within(self.map.block(from), self.map.block(to).start);
    }

    pub fn bytes_mut(&mut self, block: Block, state: StateId) -> &mut [u8] {
        &mut self.buffer[self.map.bytes(block, state)]
    }

    pub fn floats(&self, block: Block, state: StateId) -> &[f32] {
        &self.buffer.floats()[self.map.floats(block, state)]
    }

    pub fn floats_mut(&mut self, block: Block, state: StateId) -> &mut [f32] {
        &mut self.buffer.floats_mut()[self.map.floats(block, state)]
    }

    pub fn cache(&self, slot: SlotId, state: StateId) -> Cache<'_> {
        let (format, width) = (self.map.format(state), self.map.kinds[state.0].width());
        Cache { format, width, rows: self.map.rows(slot, state), pool: &self.buffer }
    }

    /// The whole pool, for tasks that write to several sequences.
    pub fn share_bytes(&mut self) -> (&StateMap, Disjoint<'_, u8>) {
        (&self.map, Disjoint::new(&mut self.buffer))
    }

    pub fn share_floats(&mut self) -> (&StateMap, Disjoint<'_, f32>) {
        (&self.map, Disjoint::new(self.buffer.floats_mut()))
    }

    /// Makes ready for position 0. Cache rows and journals are written before they are read, so
    /// they can stay.
    pub fn restart(&mut self, slot: SlotId) {
        for index in 0..self.map.kinds.len() {
            if let State::Recurrent { floats, .. } = self.map.kinds[index] {
                self.floats_mut(Block::Slot(slot), StateId(index))[..floats].fill(0.0);
            }
        }
    }
}

fn home(block: Block) -> Home {
    match block {
        Block::Page(_) => Home::Page,
        Block::Slot(_) => Home::Slot,
        Block::Step => Home::Step,
    }
}

impl StateMap {
    fn block(&self, block: Block) -> Range<usize> {
        let (capacity, bytes) = (self.shape.capacity, |home| self.layout.block_bytes(home));
        let (first, id, count) = match block {
            Block::Step => (0, 0, 1),
            Block::Slot(SlotId(id)) => (bytes(Home::Step), id, capacity.slots),
            Block::Page(PageId(id)) => {
                (bytes(Home::Step) + capacity.slots * bytes(Home::Slot), id, capacity.pages)
            }
        };
        assert!((id as usize) < count, "{block:?} is beyond {capacity:?}");
        let start = first + id as usize * bytes(home(block));
        start..start + bytes(home(block))
    }

    fn bytes(&self, block: Block, state: StateId) -> Range<usize> {
        assert_eq!(self.kinds[state.0].home(&self.shape), home(block), "{state:?} in {block:?}");
        let (start, part) = (self.block(block).start, &self.parts[state.0]);
        start + part.start..start + part.end
    }

    /// Counted in floats.
    pub fn floats(&self, block: Block, state: StateId) -> Range<usize> {
        let Range { start, end } = self.bytes(block, state);
        start / size_of::<f32>()..end / size_of::<f32>()
    }

    pub fn format(&self, state: StateId) -> KvFormat {
        self.kinds[state.0].format(self.shape.kv)
    }

    pub fn rows(&self, slot: SlotId, id: StateId) -> RowMap<'_> {
        let state = self.kinds[id.0];
        let row_bytes = state.row_bytes(&self.shape);
        if state.home(&self.shape) == Home::Slot {
            return RowMap::ring(self.bytes(Block::Slot(slot), id), row_bytes);
        }
        let (table, page_bytes) =
            (&self.page_tables[slot.0 as usize], self.layout.block_bytes(Home::Page));
        let start = self.bytes(Block::Page(PageId(0)), id).start;
        RowMap { start, row_bytes, order: RowOrder::Paged { state, table, page_bytes } }
    }
}

impl RowMap<'_> {
    pub fn ring(bytes: Range<usize>, row_bytes: usize) -> Self {
        let order = RowOrder::Ring { rows: bytes.len() / row_bytes };
        Self { start: bytes.start, row_bytes, order }
    }

    /// How many rows in a row have places of their own.
    pub fn capacity(&self) -> usize {
        match self.order {
            RowOrder::Ring { rows } => rows,
            RowOrder::Paged { state, table, .. } => table.len() * PAGE_POSITIONS / state.stride(),
        }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> Range<usize> {
        let start = self.run_from(row).start;
        start..start + self.row_bytes
    }

    /// The bytes from a row to the end of its ring or page. Prefetching looks past a sequence's
    /// last page, and is then shown that page again.
    #[inline(always)]
    fn run_from(&self, row: usize) -> Range<usize> {
        let (block, rows) = match self.order {
            RowOrder::Ring { rows } => (0, row % rows..rows),
            RowOrder::Paged { state, table, page_bytes } => {
                // Most caches have a row for each position, and so need no division.
                let (page, rows) = if state.stride() == 1 {
                    (row / PAGE_POSITIONS, row % PAGE_POSITIONS..PAGE_POSITIONS)
                } else {
                    let (page, index) = state.locate(row);
                    (page, index..state.rows_in_page(page).len())
                };
                (table[page.min(table.len() - 1)].0 as usize * page_bytes, rows)
            }
        };
        let start = self.start + block;
        start + rows.start * self.row_bytes..start + rows.end * self.row_bytes
    }
}

impl<'a> Cache<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [u8] {
        &self.pool[self.rows.row(row)]
    }

    #[inline(always)]
    pub fn rows_from(&self, row: usize) -> Cursor<'_> {
        Cursor { cache: self, next: row, run: &[] }
    }
}

/// Walks a cache's rows, from page to page or round and round.
pub struct Cursor<'a> {
    cache: &'a Cache<'a>,
    next: usize,
    /// The next row and those that lie right behind it.
    run: &'a [u8],
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn next_row(&mut self) -> &'a [u8] {
        if self.run.is_empty() {
            self.run = &self.cache.pool[self.cache.rows.run_from(self.next)];
        }
        let (row, rest) = self.run.split_at(self.cache.rows.row_bytes);
        (self.run, self.next) = (rest, self.next + 1);
        row
    }
}
