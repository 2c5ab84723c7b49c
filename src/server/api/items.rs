//! The latest items of responses, which a client may send back as an `item_reference`.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use crate::json::{self, Value};
use crate::server::lock;

const MAX_BYTES: usize = 64 << 20;
const MAX_ITEMS: usize = 65_536;

#[derive(Default)]
pub struct Items(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// By id: the item's JSON, and whether it was used since it last joined the queue.
    items: HashMap<String, (String, bool)>,
    /// The first is the next to go, unless it was used: a live conversation keeps its oldest turns.
    queue: VecDeque<String>,
    bytes: usize,
}

impl Items {
    pub fn keep(&self, id: &str, item: &Value) {
        let (kept, text) = (&mut *lock(&self.0), item.to_string());
        if kept.items.contains_key(id) {
            return;
        }
        while (kept.bytes + text.len() > MAX_BYTES || kept.queue.len() >= MAX_ITEMS)
            && let Some(oldest) = kept.queue.pop_front()
        {
            match kept.items.get_mut(&oldest) {
                Some((_, is_used @ true)) => {
                    *is_used = false;
                    kept.queue.push_back(oldest);
                }
                _ => kept.bytes -= kept.items.remove(&oldest).map_or(0, |(text, _)| text.len()),
            }
        }
        kept.bytes += text.len();
        kept.items.insert(id.into(), (text, false));
        kept.queue.push_back(id.into());
    }

    /// The item, and its size in bytes.
    pub fn find(&self, id: &str) -> Option<(Value, usize)> {
        let mut kept = lock(&self.0);
        let (text, is_used) = kept.items.get_mut(id)?;
        *is_used = true;
        Some((json::parse(text).ok()?, text.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_item_that_is_not_in_use_makes_room() {
        let items = Items::default();
        for number in 0..MAX_ITEMS + 2 {
            items.keep(&number.to_string(), &number.into());
            assert_eq!(items.find("0"), Some((0.into(), 1)));
        }
        assert_eq!(["1", "2", "3"].map(|id| items.find(id).is_some()), [false, false, true]);
    }
}
