//! Gives each GPU its role.

mod report;

use std::cmp::Reverse;

use super::DeviceInfo;
use super::solver::Solver;
use super::vram::VramBudget;
use crate::backend::cuda::{Footprint, SectionBytes, Split};
use crate::engine::{ContextSize, Gpu};
use crate::error::{Error, Result};
use crate::plan::{Cut, StateShape};

/// Measured links within this factor of the best count as equally fast.
const ALIKE: f64 = 0.8;

/// Why the main device is the main one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Alone,
    Asked,
    Roomiest,
    Fastest,
}

#[derive(Clone, Debug)]
pub struct Roles {
    devices: Vec<DeviceInfo>,
    /// The device that has the routers, the expert cache and the head.
    pub main: usize,
    pub vram: VramBudget,
    reason: Reason,
    cut: Cut,
    attention_was_asked: bool,
    /// Each section's device.
    pub(super) sites: Vec<usize>,
    /// By device. The main one's is empty.
    pub(super) assignments: Vec<Assignment>,
}

/// What a device takes off the main one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Assignment {
    pub sections: usize,
    dense_bytes: usize,
    state_bytes: usize,
    scratch_bytes: usize,
    pub spare_bytes: usize,
}

impl Assignment {
    fn bytes(&self) -> usize {
        self.dense_bytes + self.state_bytes + self.scratch_bytes + self.spare_bytes
    }
}

impl Roles {
    pub fn main_device(&self) -> &DeviceInfo {
        &self.devices[self.main]
    }

    /// The devices that have work, the main one first.
    pub fn used(&self) -> Vec<usize> {
        let others = (0..self.devices.len()).filter(|&device| self.assignments[device].bytes() > 0);
        [self.main].into_iter().chain(others).collect()
    }

    pub(super) fn used_devices(&self) -> impl Iterator<Item = &DeviceInfo> {
        self.used().into_iter().map(|device| &self.devices[device])
    }

    pub(super) fn fits(&self) -> bool {
        let mut others = self.assignments.iter().zip(&self.devices);
        self.vram.fits()
            && others.all(|(assignment, device)| assignment.bytes() <= device.room_bytes())
    }

    /// Its cards are the devices that are [`Self::used`].
    pub fn split(&self) -> Split {
        let used = self.used();
        let card = |device: &usize| used.iter().position(|used| used == device).expect("has work");
        Split {
            cut: self.cut,
            sections: self.sites.iter().map(card).collect(),
            spare_bytes: used.iter().map(|&device| self.assignments[device].spare_bytes).collect(),
        }
    }

    /// The other weights in VRAM, on all devices.
    pub(super) fn dense_bytes(&self) -> usize {
        self.vram.dense_bytes + self.assignments.iter().map(|it| it.dense_bytes).sum::<usize>()
    }

    /// Experts in VRAM, on all devices.
    pub fn expert_bytes(&self) -> usize {
        self.vram.cache_bytes
            + self.assignments.iter().map(|assignment| assignment.spare_bytes).sum::<usize>()
    }
}

/// The last device on that card or, where a card is named twice, the device at that place.
fn attention_device(devices: &[DeviceInfo], index: usize) -> Result<usize> {
    let repeats = devices.iter().skip(1).any(|info| info.index == devices[0].index);
    let on_card = devices.iter().rposition(|info| info.index == index);
    on_card.or(Some(index).filter(|_| repeats && index < devices.len())).ok_or_else(|| {
        Error::new(format!("--attn-gpu names GPU {index}, which is not among those in use"))
            .cure("check the index, and that --devices lists it")
    })
}

impl Solver<'_> {
    /// For one sequence, on a machine that has a device.
    pub fn fit_gpus(&self, context: ContextSize, batch: Option<usize>) -> Result<Roles> {
        let attention = match self.settings.attention_gpu {
            Gpu::Index(index) => Some(attention_device(&self.machine.devices, index)?),
            Gpu::Any | Gpu::Off => None,
        };
        let (main, reason) = self.choose_main(attention, context, batch)?;
        let footprint =
            |shape| self.main_footprint(main, &self.sites(main, attention, shape), shape);
        let vram = self.fit_vram(&self.machine.devices[main], &footprint, context, batch)?;
        let sites = self.sites(main, attention, vram.shape);
        Ok(Roles {
            devices: self.machine.devices.clone(),
            main,
            vram,
            reason,
            cut: self.cut(),
            attention_was_asked: attention.is_some(),
            assignments: self.assign(main, &sites, &vram),
            sites,
        })
    }

    /// The same roles for another shape. They may not fit.
    pub fn reshape_roles(&self, roles: &Roles, shape: StateShape) -> Roles {
        let (main, sites, devices) =
            (roles.main, roles.sites.clone(), self.machine.devices.clone());
        let vram =
            self.divide_vram(&devices[main], self.main_footprint(main, &sites, shape), shape);
        Roles { devices, vram, assignments: self.assign(main, &sites, &vram), sites, ..*roles }
    }

    fn room(&self, device: usize) -> usize {
        self.machine.devices[device].room_bytes()
    }

    fn footprint(&self, device: usize, shape: StateShape) -> Footprint {
        self.model.on_gpu(self.machine.devices[device].traits, shape)
    }

    /// Scratch stays that of the whole plan, so that the prefill chunk is as on one card.
    fn main_footprint(&self, main: usize, sites: &[usize], shape: StateShape) -> Footprint {
        let mut rest = self.footprint(main, shape);
        let reserve = StateShape { capacity: shape.reserved, ..shape };
        for (_, section) in self.moved_sections(main, sites, reserve) {
            rest.dense_bytes -= section.dense_bytes;
            rest.state_bytes -= section.state_bytes;
        }
        rest
    }

    /// Those that leave the main device, each with the device that takes it.
    fn moved_sections(
        &self,
        main: usize,
        sites: &[usize],
        shape: StateShape,
    ) -> Vec<(usize, SectionBytes)> {
        if sites.iter().all(|&site| site == main) {
            return Vec::new();
        }
        let sections = sites.iter().copied().zip(self.model.sections(self.cut(), shape));
        sections.filter(|&(site, _)| site != main).collect()
    }

    fn is_dense(&self) -> bool {
        self.size.full_cache_bytes == 0
    }

    fn cut(&self) -> Cut {
        let attention_was_asked = matches!(self.settings.attention_gpu, Gpu::Index(_));
        if self.is_dense() && !attention_was_asked { Cut::Layer } else { Cut::Attention }
    }

    /// `attention` is the device that attention was asked to run on.
    fn choose_main(
        &self,
        attention: Option<usize>,
        context: ContextSize,
        batch: Option<usize>,
    ) -> Result<(usize, Reason)> {
        let devices = 0..self.machine.devices.len();
        if let Gpu::Index(index) = self.options.gpu {
            let asked = self.machine.devices.iter().position(|info| info.index == index);
            let missing = Error::usage(format!("--gpu names GPU {index}, which --devices lacks"));
            return Ok((asked.ok_or(missing)?, Reason::Asked));
        }
        if devices.len() == 1 {
            return Ok((0, Reason::Alone));
        }
        let mut candidates: Vec<_> = devices.filter(|&at| Some(at) != attention).collect();
        candidates.sort_by_key(|&device| Reverse(self.room(device)));
        let roomiest = candidates[0];
        let alone = self.fit_vram(
            &self.machine.devices[roomiest],
            &|shape| self.footprint(roomiest, shape),
            context,
            batch,
        );
        if self.is_dense() || alone.is_ok_and(|vram| vram.resident && vram.overflow_bytes() == 0) {
            return Ok((roomiest, Reason::Roomiest));
        }
        let link = |&device: &usize| self.machine.devices[device].link_bytes_per_s.unwrap_or(0.0);
        let best = candidates.iter().map(link).fold(0.0, f64::max);
        let fastest = candidates.into_iter().find(|device| link(device) >= ALIKE * best);
        Ok((fastest.expect("the best is as fast as itself"), Reason::Fastest))
    }

    /// The devices that can take work off the main one, roomiest first.
    fn others(&self, main: usize) -> Vec<usize> {
        let helps = |&at: &usize| {
            at != main && !self.machine.devices[at].unified && !self.machine.devices[main].unified
        };
        let mut others: Vec<_> = (0..self.machine.devices.len()).filter(helps).collect();
        others.sort_by_key(|&device| Reverse(self.room(device)));
        others
    }

    /// Each section's device. Sections leave from the last one back.
    fn sites(&self, main: usize, attention: Option<usize>, shape: StateShape) -> Vec<usize> {
        let mut takers = self.others(main);
        if takers.is_empty() {
            return Vec::new();
        }
        let (whole, room) = (self.footprint(main, shape), self.room(main));
        let fixed_bytes = whole.dense_bytes + whole.state_bytes + whole.scratch_bytes;
        // Attention is worth two crossings a layer once it crowds out the cache.
        let crowds = fixed_bytes > room / 2 && fixed_bytes + self.size.full_cache_bytes > room;
        let (mut excess_bytes, mut limit) = (usize::MAX, usize::MAX);
        if self.cut() == Cut::Layer {
            excess_bytes = fixed_bytes.saturating_sub(room);
        } else {
            limit = self.options.attention_vram.map_or(limit, |size| size.0 as usize);
            match self.settings.attention_gpu {
                Gpu::Index(_) => takers.retain(|&device| Some(device) == attention),
                Gpu::Any if self.size.latent_attention && crowds => takers.truncate(1),
                Gpu::Any | Gpu::Off => takers.clear(),
            }
        }

        let sections = self.model.sections(self.cut(), shape);
        let mut sites = vec![main; sections.len()];
        let mut waiting = sections.iter().zip(&mut sites).rev().peekable();
        for device in takers {
            let scratch_bytes = self.footprint(device, shape).scratch_bytes;
            let mut left = self.room(device).saturating_sub(scratch_bytes).min(limit);
            while let Some((section, site)) =
                waiting.next_if(|(section, _)| excess_bytes > 0 && section.total() <= left)
            {
                left -= section.total();
                excess_bytes = excess_bytes.saturating_sub(section.total());
                *site = device;
            }
        }
        sites
    }

    /// What each device but the main one holds. It has no cache to borrow blocks from.
    fn assign(&self, main: usize, sites: &[usize], vram: &VramBudget) -> Vec<Assignment> {
        let shape = vram.shape;
        let mut assignments = vec![Assignment::default(); self.machine.devices.len()];
        for (device, section) in self.moved_sections(main, sites, shape) {
            let assignment = &mut assignments[device];
            if assignment.sections == 0 {
                assignment.scratch_bytes = self.footprint(device, shape).scratch_bytes;
            }
            assignment.sections += 1;
            assignment.dense_bytes += section.dense_bytes;
            assignment.state_bytes += section.state_bytes;
        }
        self.add_resident_sets(main, vram, &mut assignments);
        assignments
    }

    /// Fills what the other devices have left with experts for which the main one has no room.
    fn add_resident_sets(&self, main: usize, vram: &VramBudget, assignments: &mut [Assignment]) {
        if !(self.options.tiers && self.options.mailbox) {
            return;
        }
        let mut uncached_bytes = self.size.full_cache_bytes.saturating_sub(vram.cache_bytes);
        for device in self.others(main) {
            let (assignment, decode) =
                (&mut assignments[device], StateShape { batch: 1, slack: 1, ..vram.shape });
            let needs = self.footprint(device, decode);
            let scratch_bytes =
                assignment.scratch_bytes.max(needs.scratch_bytes) + needs.spare_bytes;
            let taken_bytes = Assignment { scratch_bytes, ..*assignment }.bytes();
            let spare_bytes = self.room(device).saturating_sub(taken_bytes).min(uncached_bytes);
            if spare_bytes >= self.size.largest_expert_bytes.max(1) {
                *assignment = Assignment { scratch_bytes, spare_bytes, ..*assignment };
                uncached_bytes -= spare_bytes;
            }
        }
    }
}
