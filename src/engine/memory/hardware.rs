//! A machine's sizes and rates, for forecasts: this one as measured, or another as described.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use super::limits::{self, PROBE_ROWS, Probe};
use super::vram::MARGIN_BYTES;
use super::{Arrangement, Cards, DeviceInfo, Machine, Placement};
use crate::backend::cuda::{Rates, Traits};
use crate::backend::ngrams;
use crate::engine::{Model, Options};
use crate::error::Result;
use crate::experts::Io;
use crate::formats::Format;
use crate::plan::NgramTable;
use crate::util::{GIB, Size};

// What is not measured is taken to be that of a common desktop.
const USUAL_DISK_BYTES_PER_S: f64 = 3e9;
const USUAL_SMALL_READS_PER_S: f64 = 200e3;
const USUAL_RAM_BYTES_PER_S: f64 = 50e9;
const USUAL_GPU: Rates = Rates { vram_bytes_per_s: 450e9, bus_bytes_per_s: 25e9 };
const USUAL_TRAITS: Traits =
    Traits { multiprocessors: 36, tensor_cores: true, dependent_launch: false };
const USUAL_THREADS: usize = 8;
/// The card that a machine without one is offered.
const USUAL_VRAM_BYTES: usize = 16 * GIB as usize;
/// An AVX2 core's multiplications a second, and how many rows' worth it takes to unpack a weight.
const CORE_PRODUCTS_PER_S: f64 = 40e9;
const UNPACKING_ROWS: f64 = 1.5;

/// In bytes a second, and `measured`, `assumed` or `given`.
pub type DiskRate = (f64, &'static str);
/// It is measured only if something streams.
type Drive = Rc<LazyCell<DiskRate, Box<dyn FnOnce() -> DiskRate>>>;

/// How another machine differs from this one.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Description {
    pub vram: Option<Size>,
    pub ram: Option<Size>,
    pub disk_bytes_per_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Ram,
    Drive,
    Vram,
}

/// Clones share what has been measured, so that their forecasts differ by no noise.
#[derive(Clone)]
pub struct Hardware {
    pub machine: Machine,
    pub is_described: bool,
    drive: Drive,
    measured: Rc<RefCell<Measured>>,
}

#[derive(Default)]
struct Measured {
    cards: Cards,
    gpus: HashMap<usize, Rates>,
    /// By format and rows.
    products: HashMap<(u32, usize), f64>,
    small_reads_per_s: Option<f64>,
}

impl Hardware {
    pub fn here(options: &Options) -> Result<Self> {
        Self::new(Description::default(), options)
    }

    pub fn new(described: Description, options: &Options) -> Result<Self> {
        let is_described = described != Description::default();
        let cards = if described.vram.is_some() { Cards::default() } else { Cards::open(options)? };
        let mut machine = Machine::here(&cards.devices, options)?;
        let vram = described.vram.filter(|vram| vram.0 > 0);
        machine.devices.extend(vram.map(|vram| usual_card(vram.0 as usize, options.unified)));
        machine.ram_bytes = described.ram.map_or(machine.ram_bytes, |ram| ram.0 as usize);
        if is_described {
            machine.threads = options.threads.unwrap_or(USUAL_THREADS);
        }
        let given = described.disk_bytes_per_s.map(|rate| (rate, "given"));
        let drive = drive(move || given);
        let measured = Rc::new(RefCell::new(Measured { cards, ..Measured::default() }));
        Ok(Self { machine, is_described, drive, measured })
    }

    /// See [`Cards::pinnable_batch`].
    pub fn pinnable_batch(&self, planned: &Arrangement, options: &Options) -> Option<usize> {
        self.measured.borrow().cards.pinnable_batch(planned, options)
    }

    /// These sizes, with usual rates.
    pub(super) fn assumed(machine: &Machine) -> Self {
        let (machine, drive) = (machine.clone(), drive(|| None));
        Self { machine, is_described: true, drive, measured: Rc::default() }
    }

    /// For models that will be kept in this folder.
    pub fn with_drive_of(self, folder: &Path) -> Self {
        let folder = folder.to_owned();
        self.measuring(move || limits::folder_rate(&folder))
    }

    pub fn with_drive_of_model(self, model: &Model) -> Self {
        let copies = limits::solid_copies(model);
        self.measuring(move || limits::copies_rate(&copies))
    }

    fn measuring(self, rate: impl FnOnce() -> Option<f64> + 'static) -> Self {
        match self.is_described {
            true => self,
            false => Self { drive: drive(|| Some((rate()?, "measured"))), ..self },
        }
    }

    /// What was taken for granted about another machine.
    pub fn assumptions(&self) -> Option<String> {
        let Machine { ram_bytes, threads, devices } = &self.machine;
        let gpu = match &devices[..] {
            _ if !self.is_described => return None,
            [] => "no GPU".into(),
            [card] if self.measured.borrow().cards.gpus.is_empty() => format!(
                "{} of VRAM at {} GB/s, PCIe at {} GB/s",
                Size::from(card.free_bytes),
                USUAL_GPU.vram_bytes_per_s / 1e9,
                USUAL_GPU.bus_bytes_per_s / 1e9
            ),
            _ => "the GPUs that are here".into(),
        };
        let (ram, ram_rate) = (Size::from(*ram_bytes), USUAL_RAM_BYTES_PER_S / 1e9);
        let disk_rate = self.disk().0 / 1e9;
        Some(format!(
            "{gpu}, {ram} of RAM at {ram_rate} GB/s, {threads} cores and a drive of {disk_rate} GB/s"
        ))
    }

    /// This machine with one part doubled, and what that makes of the part.
    pub(super) fn upgraded(&self, part: Part, placement: &Placement) -> (Self, String) {
        let mut better = self.clone();
        let Machine { ram_bytes, devices, .. } = &mut better.machine;
        let amount = match (part, &placement.roles) {
            (Part::Ram, _) => {
                *ram_bytes *= 2;
                Size::from(*ram_bytes).to_string()
            }
            (Part::Drive, _) => {
                let rate = 2.0 * self.disk().0;
                better.drive = drive(move || Some((rate, "given")));
                format!("{:.1} GB/s", rate / 1e9)
            }
            (Part::Vram, Some(roles)) => {
                let bytes = &mut devices[roles.main].free_bytes;
                *bytes = bytes.saturating_mul(2);
                Size::from(*bytes).to_string()
            }
            (Part::Vram, None) => {
                *devices = vec![usual_card(USUAL_VRAM_BYTES, None)];
                format!("a card with {}", Size::from(USUAL_VRAM_BYTES))
            }
        };
        (better, amount)
    }

    pub(super) fn disk(&self) -> DiskRate {
        **self.drive
    }

    /// The rows of the model's table that its drives give in a second.
    pub(super) fn row_rate(&self, model: &Model, table: NgramTable, io: Io) -> f64 {
        let measure = || {
            let is_here = !self.is_described && model.gguf.check_complete().is_ok();
            let is_stored = is_here && !limits::solid_copies(model).is_empty();
            let rate = is_stored.then(|| ngrams::read_rate(&model.gguf, table, io).ok());
            rate.flatten().unwrap_or(USUAL_SMALL_READS_PER_S)
        };
        *self.measured.borrow_mut().small_reads_per_s.get_or_insert_with(measure)
    }

    /// Those of the main GPU, if one is used.
    pub(super) fn gpu_rates(&self, placement: &Placement) -> Result<Option<Rates>> {
        let Some(roles) = &placement.roles else { return Ok(None) };
        let Measured { cards, gpus, .. } = &mut *self.measured.borrow_mut();
        if let Some(gpu) =
            cards.gpus.get_mut(roles.main).filter(|_| !gpus.contains_key(&roles.main))
        {
            gpus.insert(roles.main, gpu.rates()?);
        }
        Ok(Some(*gpus.get(&roles.main).unwrap_or(&USUAL_GPU)))
    }

    /// The CPU's bytes of weights a second, in a product with so many rows.
    pub(super) fn product_rate(
        &self,
        placement: &Placement,
        format: Format,
        rows: usize,
    ) -> Result<f64> {
        if self.is_described {
            let products_per_s = CORE_PRODUCTS_PER_S * self.machine.threads as f64;
            let weight_bytes = format.block_bytes() as f64 / format.block_weights() as f64;
            let rate = weight_bytes * products_per_s / (rows as f64 + UNPACKING_ROWS);
            return Ok(rate.min(USUAL_RAM_BYTES_PER_S));
        }
        let products = &mut self.measured.borrow_mut().products;
        let key = (format.id(), rows.min(PROBE_ROWS));
        let rate = match products.get(&key) {
            Some(&rate) => rate,
            None => Probe::small(placement)?.product_rate(format, key.1),
        };
        products.insert(key, rate);
        Ok(rate / (rows as f64 / PROBE_ROWS as f64).max(1.0))
    }
}

fn drive(rate: impl FnOnce() -> Option<DiskRate> + 'static) -> Drive {
    Rc::new(LazyCell::new(Box::new(|| rate().unwrap_or((USUAL_DISK_BYTES_PER_S, "assumed")))))
}

fn usual_card(free_bytes: usize, unified: Option<bool>) -> DeviceInfo {
    DeviceInfo {
        index: 0,
        name: "as described".into(),
        traits: USUAL_TRAITS,
        free_bytes,
        margin_bytes: MARGIN_BYTES.min(free_bytes / 32),
        link_bytes_per_s: None,
        unified: unified.unwrap_or(false),
    }
}
