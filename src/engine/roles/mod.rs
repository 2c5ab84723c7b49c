//! Gives each GPU its role. This is a pure function of the machine's description and the model's.

mod host;
mod report;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

pub use host::Host;

use super::vram::{VramBudget, VramDemand};
use super::{Gpu, Options};
use crate::backend::cuda::{Footprint, SectionBytes, Split, Traits};
use crate::error::{Error, Result};
use crate::plan::{Cut, StateShape};

/// Measured links within this factor of the best count as equally fast.
const ALIKE: f64 = 0.8;

/// A device, as measured.
#[derive(Clone, Debug)]
pub struct Offer {
    pub index: usize,
    pub name: String,
    pub traits: Traits,
    pub free_bytes: usize,
    /// The part of that which is left to the driver.
    pub margin_bytes: usize,
    /// From the host to the device. A lone device's is not measured.
    pub link_bytes_per_s: Option<f64>,
    /// Whether its memory is the host's.
    pub unified: bool,
}

/// A model, as far as roles depend on it. Devices are counted as in the list of offers.
pub struct Load<'a> {
    pub trained_context: usize,
    /// The size of a cache that holds every expert, and of the largest expert.
    pub full_cache_bytes: usize,
    pub expert_bytes: usize,
    pub latent: bool,
    /// Of the whole model on a device.
    pub footprint: &'a dyn Fn(usize, StateShape) -> Footprint,
    pub sections: &'a dyn Fn(Cut, StateShape) -> Vec<SectionBytes>,
}

/// Why the main device is the main one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Merit {
    Alone,
    Asked,
    Roomiest,
    Fastest,
}

#[derive(Clone, Debug)]
pub struct Roles {
    offers: Vec<Offer>,
    /// The device that has the routers, the expert cache and the head.
    pub main: usize,
    pub vram: VramBudget,
    merit: Merit,
    cut: Cut,
    attention_was_asked: bool,
    /// Each section's device.
    sites: Vec<usize>,
    /// By device. The main one's is empty.
    duties: Vec<Duty>,
}

/// What a device takes off the main one.
#[derive(Clone, Copy, Debug, Default)]
struct Duty {
    sections: usize,
    dense_bytes: usize,
    state_bytes: usize,
    scratch_bytes: usize,
    spare_bytes: usize,
}

impl Duty {
    fn bytes(&self) -> usize {
        self.dense_bytes + self.state_bytes + self.scratch_bytes + self.spare_bytes
    }
}

struct Planner<'a> {
    offers: &'a [Offer],
    load: &'a Load<'a>,
    options: &'a Options,
    /// The device that attention was asked to run on.
    attention: Option<usize>,
}

impl Roles {
    /// There must be an offer.
    fn new(offers: &[Offer], load: &Load, options: &Options) -> Result<Self> {
        let attention = match options.attention_gpu {
            Gpu::Index(index) => Some(attention_device(offers, index)?),
            Gpu::Any | Gpu::Off => None,
        };
        let planner = Planner { offers, load, options, attention };
        let (main, merit) = planner.choose_main()?;
        // Scratch stays that of the whole plan, so that the prefill chunk is as on one card.
        let vram = planner.budget(main, &|shape| {
            let mut rest = (load.footprint)(main, shape);
            for duty in planner.move_sections(main, shape).1 {
                rest.dense_bytes -= duty.dense_bytes;
                rest.state_bytes -= duty.state_bytes;
            }
            rest
        })?;
        let (sites, mut duties) = planner.move_sections(main, vram.shape);
        planner.add_resident_sets(main, &vram, &mut duties);
        let (offers, cut, attention_was_asked) =
            (offers.to_vec(), planner.cut(), attention.is_some());
        Ok(Self { offers, main, vram, merit, cut, attention_was_asked, sites, duties })
    }

    pub fn main_offer(&self) -> &Offer {
        &self.offers[self.main]
    }

    /// The devices that have work, the main one first.
    pub fn used(&self) -> Vec<usize> {
        let others = (0..self.offers.len()).filter(|&device| self.duties[device].bytes() > 0);
        [self.main].into_iter().chain(others).collect()
    }

    /// Its cards are the devices that are [`Self::used`].
    pub fn split(&self) -> Split {
        let used = self.used();
        let card = |device: &usize| used.iter().position(|used| used == device).expect("has work");
        Split {
            cut: self.cut,
            sections: self.sites.iter().map(card).collect(),
            spare_bytes: used.iter().map(|&device| self.duties[device].spare_bytes).collect(),
        }
    }

    /// Experts in VRAM, on all devices.
    pub fn expert_bytes(&self) -> usize {
        self.vram.cache_bytes + self.duties.iter().map(|duty| duty.spare_bytes).sum::<usize>()
    }
}

/// The last device on that card or, where a card is named twice, the device at that place.
fn attention_device(offers: &[Offer], index: usize) -> Result<usize> {
    let repeats = offers.iter().skip(1).any(|offer| offer.index == offers[0].index);
    let on_card = offers.iter().rposition(|offer| offer.index == index);
    on_card.or(Some(index).filter(|_| repeats && index < offers.len())).ok_or_else(|| {
        Error::new(format!("--attn-gpu names GPU {index}, which is not among those in use"))
            .cure("check the index, and that --devices lists it")
    })
}

impl Planner<'_> {
    fn room(&self, device: usize) -> usize {
        self.offers[device].free_bytes.saturating_sub(self.offers[device].margin_bytes)
    }

    fn is_dense(&self) -> bool {
        self.load.full_cache_bytes == 0
    }

    fn cut(&self) -> Cut {
        if self.is_dense() && self.attention.is_none() { Cut::Layer } else { Cut::Attention }
    }

    fn budget(
        &self,
        device: usize,
        footprint: &dyn Fn(StateShape) -> Footprint,
    ) -> Result<VramBudget> {
        let Offer { free_bytes, margin_bytes, .. } = self.offers[device];
        let Load { trained_context, full_cache_bytes, .. } = *self.load;
        let demand =
            VramDemand { free_bytes, margin_bytes, trained_context, full_cache_bytes, footprint };
        VramBudget::new(self.options, &demand)
    }

    fn choose_main(&self) -> Result<(usize, Merit)> {
        let devices = 0..self.offers.len();
        if let Gpu::Index(index) = self.options.gpu {
            let asked = self.offers.iter().position(|offer| offer.index == index);
            let missing = Error::usage(format!("--gpu names GPU {index}, which --devices lacks"));
            return Ok((asked.ok_or(missing)?, Merit::Asked));
        }
        if devices.len() == 1 {
            return Ok((0, Merit::Alone));
        }
        let mut candidates: Vec<_> = devices.filter(|&at| Some(at) != self.attention).collect();
        candidates.sort_by_key(|&device| Reverse(self.room(device)));
        let roomiest = candidates[0];
        let alone = self.budget(roomiest, &|shape| (self.load.footprint)(roomiest, shape));
        if self.is_dense() || alone.is_ok_and(|vram| vram.resident && vram.overflow_bytes() == 0) {
            return Ok((roomiest, Merit::Roomiest));
        }
        let link = |&device: &usize| self.offers[device].link_bytes_per_s.unwrap_or(0.0);
        let best = candidates.iter().map(link).fold(0.0, f64::max);
        let fastest = candidates.into_iter().find(|device| link(device) >= ALIKE * best);
        Ok((fastest.expect("the best is as fast as itself"), Merit::Fastest))
    }

    /// The devices that can take work off the main one, roomiest first.
    fn others(&self, main: usize) -> Vec<usize> {
        let helps =
            |&at: &usize| at != main && !self.offers[at].unified && !self.offers[main].unified;
        let mut others: Vec<_> = (0..self.offers.len()).filter(helps).collect();
        others.sort_by_key(|&device| Reverse(self.room(device)));
        others
    }

    /// Each section's device, and each device's duty. Sections leave from the last one back.
    fn move_sections(&self, main: usize, shape: StateShape) -> (Vec<usize>, Vec<Duty>) {
        let (mut duties, mut takers) =
            (vec![Duty::default(); self.offers.len()], self.others(main));
        if takers.is_empty() {
            return (Vec::new(), duties);
        }
        let (whole, room) = ((self.load.footprint)(main, shape), self.room(main));
        let fixed_bytes = whole.dense_bytes + whole.state_bytes + whole.scratch_bytes;
        // Attention is worth two crossings a layer once it crowds out the cache.
        let crowds = fixed_bytes > room / 2 && fixed_bytes + self.load.full_cache_bytes > room;
        let (mut excess_bytes, mut limit) = (usize::MAX, usize::MAX);
        if self.cut() == Cut::Layer {
            excess_bytes = fixed_bytes.saturating_sub(room);
        } else {
            limit = self.options.attention_vram.map_or(limit, |size| size.0 as usize);
            match self.options.attention_gpu {
                Gpu::Index(_) => takers.retain(|&device| Some(device) == self.attention),
                Gpu::Any if self.load.latent && crowds => takers.truncate(1),
                Gpu::Any | Gpu::Off => takers.clear(),
            }
        }

        let sections = (self.load.sections)(self.cut(), shape);
        let mut sites = vec![main; sections.len()];
        let mut waiting = sections.iter().zip(&mut sites).rev().peekable();
        for device in takers {
            let scratch_bytes = (self.load.footprint)(device, shape).scratch_bytes;
            let mut left = self.room(device).saturating_sub(scratch_bytes).min(limit);
            while let Some((section, site)) =
                waiting.next_if(|(section, _)| excess_bytes > 0 && section.total() <= left)
            {
                left -= section.total();
                excess_bytes = excess_bytes.saturating_sub(section.total());
                *site = device;
                let duty = &mut duties[device];
                duty.sections += 1;
                duty.dense_bytes += section.dense_bytes;
                duty.state_bytes += section.state_bytes;
                duty.scratch_bytes = scratch_bytes;
            }
        }
        (sites, duties)
    }

    /// Fills what the other devices have left with experts for which the main one has no room.
    fn add_resident_sets(&self, main: usize, vram: &VramBudget, duties: &mut [Duty]) {
        if !(self.options.tiers && self.options.mailbox) {
            return;
        }
        let mut homeless_bytes = self.load.full_cache_bytes.saturating_sub(vram.cache_bytes);
        for device in self.others(main) {
            let (duty, decode) =
                (&mut duties[device], StateShape { batch: 1, slack: 1, ..vram.shape });
            let needs = (self.load.footprint)(device, decode);
            let scratch_bytes = duty.scratch_bytes.max(needs.scratch_bytes) + needs.spare_bytes;
            let taken_bytes = Duty { scratch_bytes, ..*duty }.bytes();
            let spare_bytes = self.room(device).saturating_sub(taken_bytes).min(homeless_bytes);
            if spare_bytes >= self.load.expert_bytes.max(1) {
                *duty = Duty { scratch_bytes, spare_bytes, ..*duty };
                homeless_bytes -= spare_bytes;
            }
        }
    }
}
