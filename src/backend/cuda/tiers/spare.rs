//! A spare card's resident set: the hottest experts, chosen once and computed where they lie.

use std::collections::VecDeque;

use super::Tiers;
use crate::backend::cuda::Gpu;
use crate::backend::cuda::args::{ExpertJob, MAX_PAIRS};
use crate::error::Result;
use crate::experts::{Catalog, ExpertId, Pool};
use crate::plan::BankId;
use crate::sys::cuda::{Address, DeviceBuf};
use crate::util::Progress;

const READS_IN_FLIGHT: usize = 32;

pub struct Spare {
    /// By bank: whether any of its experts is here.
    banks: Vec<bool>,
    _slots: DeviceBuf,
    directory: DeviceBuf,
    jobs: DeviceBuf,
    pairs: DeviceBuf,
}

#[derive(Clone, Copy)]
pub struct SpareAddresses {
    pub directory: Address,
    pub jobs: Address,
    pub pairs: Address,
}

impl Spare {
    /// What it takes beside its slots.
    pub fn list_bytes(catalog: &Catalog) -> usize {
        catalog.len() * size_of::<Address>() + MAX_PAIRS as usize * (size_of::<ExpertJob>() + 4)
    }

    /// Takes the hottest experts that no other spare card has.
    pub fn load(gpu: &Gpu, tiers: &mut Tiers, bytes: usize) -> Result<Self> {
        let catalog = tiers.catalog().clone();
        let mut pool = Pool::new(&catalog, &catalog.slots_for(bytes, false));
        let mut ids = tiers.store.hottest(true);
        // Without a census, every layer gets its part, so that the cards work side by side.
        let cold = ids.partition_point(|&id| tiers.store.heat().score(id) > 0.0);
        ids[cold..].sort_by_key(|&id| catalog.locate(id).1);
        ids.retain(|&id| !tiers.is_on_spare(id) && pool.take_free(id).is_some());
        ids.sort_unstable();

        let (context, slots) = (&gpu.context, DeviceBuf::new(&gpu.context, pool.bytes())?);
        let mut addresses = vec![0; catalog.len()];
        let mut banks = vec![false; catalog.banks().count()];
        let (mut progress, mut done) = (Progress::bytes("loading experts", pool.bytes() as u64), 0);
        tiers.hand_out(&ids, |id, slot| {
            let offset = pool.offset(pool.find(id).expect("it took a slot"));
            addresses[id.index()] = slots.at(offset, slot.len());
            banks[catalog.locate(id).0.0] = true;
            done += slot.len() as u64;
            progress.update(done);
            gpu.stream.upload(&slots, offset, slot)
        })?;
        let directory = DeviceBuf::new(context, size_of_val(&*addresses))?;
        gpu.stream.upload(&directory, 0, &addresses)?;
        Ok(Self {
            banks,
            _slots: slots,
            directory,
            jobs: DeviceBuf::new(context, MAX_PAIRS as usize * size_of::<ExpertJob>())?,
            pairs: DeviceBuf::new(context, MAX_PAIRS as usize * 4)?,
        })
    }

    pub fn holds_any(&self, bank: BankId) -> bool {
        self.banks[bank.0]
    }

    pub fn addresses(&self) -> SpareAddresses {
        let [directory, jobs, pairs] =
            [&self.directory, &self.jobs, &self.pairs].map(DeviceBuf::address);
        SpareAddresses { directory, jobs, pairs }
    }
}

impl Tiers {
    pub fn is_on_spare(&self, id: ExpertId) -> bool {
        self.on_spare[id.index()]
    }

    /// Reads experts for a spare card, and shows `take` each one's whole slot.
    fn hand_out(
        &mut self,
        ids: &[ExpertId],
        mut take: impl FnMut(ExpertId, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut leases = VecDeque::new();
        for (index, &id) in ids.iter().enumerate() {
            let ahead = ids[index + leases.len()..].iter().take(READS_IN_FLIGHT - leases.len());
            leases.extend(ahead.map_while(|&id| self.store.fetch(id)));
            let lease = leases.pop_front().expect("an idle cache has a slot of every class");
            self.store.wait(lease)?;
            let start = self.store.arena().0.wrapping_add(self.store.offset(lease));
            // SAFETY: the slot is in the arena, its read has ended, and our lease keeps it as it is.
            take(id, unsafe { std::slice::from_raw_parts(start, self.catalog().slot_bytes(id)) })?;
            self.release(lease, self.fate_when_cached());
            self.on_spare[id.index()] = true;
            self.store.usage().set_in_vram(id, true);
        }
        Ok(())
    }
}
