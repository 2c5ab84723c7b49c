//! Says what each device does, and why.

use std::fmt;

use super::{Assignment, DeviceInfo, Reason, Roles};
use crate::json::{Value, object};
use crate::plan::Cut;
use crate::util::Size;

/// A word for scripts, and a sentence for people.
type Role = (&'static str, String);

impl Roles {
    /// Whether there is more to say than that the one card does everything.
    pub fn are_news(&self) -> bool {
        self.devices.len() > 1 || self.main_device().unified
    }

    pub fn json(&self) -> Value {
        let describe = |(device, info): (usize, &DeviceInfo)| {
            let (roles, reasons): (Vec<_>, Vec<_>) = self.of(device).into_iter().unzip();
            let assignment = &self.assignments[device];
            let used_bytes =
                if device == self.main { self.vram.total_bytes() } else { assignment.bytes() };
            object! {
                "gpu": info.index,
                "name": info.name.as_str(),
                "free_bytes": info.free_bytes,
                "link_bytes_per_s": info.link_bytes_per_s,
                "roles": Value::from_iter(roles),
                "reasons": Value::from_iter(reasons),
                "used_bytes": used_bytes,
                "section_bytes": assignment.dense_bytes + assignment.state_bytes,
                "resident_bytes": assignment.spare_bytes,
            }
        };
        Value::from_iter(self.devices.iter().enumerate().map(describe))
    }

    pub(in crate::engine::memory) fn of(&self, device: usize) -> Vec<Role> {
        if device == self.main {
            return self.of_main();
        }
        let Assignment { sections, dense_bytes, state_bytes, spare_bytes, .. } =
            self.assignments[device];
        let (size, all) = (Size::from(dense_bytes + state_bytes), self.sites.len());
        let mut roles = Vec::new();
        if sections > 0 && self.cut == Cut::Layer {
            let why = "the model does not fit on one GPU";
            roles.push(("layers", format!("runs {sections} of {all} layers, {size}: {why}")));
        } else if sections > 0 {
            let why = match self.attention_was_asked {
                true => "it was asked for",
                false => "they would crowd out the main GPU's expert cache",
            };
            let what = format!("holds the attention weights and KV of {sections} of {all} layers");
            roles.push(("attention", format!("{what}, {size}: {why}")));
        }
        if spare_bytes > 0 {
            let what = format!("computes the hottest {} of experts", Size::from(spare_bytes));
            roles.push(("resident", format!("{what}: the main GPU cannot hold them all")));
        }
        if roles.is_empty() {
            let why = if self.main_device().unified || self.devices[device].unified {
                "a GPU with unified memory works alone"
            } else if self.vram.resident && self.vram.overflow_bytes() == 0 {
                "the model fits without it"
            } else {
                "it has no room, or resident sets are off"
            };
            roles.push(("idle", format!("is idle: {why}")));
        }
        roles
    }

    fn of_main(&self) -> Vec<Role> {
        let what = match (self.vram.resident, self.used().len()) {
            (false, _) => "streams experts",
            (true, 1) => "runs the whole model",
            (true, _) => "runs the rest of the model",
        };
        let why = match self.reason {
            Reason::Alone => "it is the only GPU",
            Reason::Asked => "it was asked for",
            Reason::Roomiest => "it has the most free memory",
            Reason::Fastest => "no link is clearly faster",
        };
        let unified = "shares one budget and one expert cache with the CPU: memory is unified";
        let unified = self.main_device().unified.then(|| ("unified", unified.into()));
        [("main", format!("{what}: {why}"))].into_iter().chain(unified).collect()
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}

/// A paragraph for each device, with no line break at the end.
impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (device, info) in self.devices.iter().enumerate() {
            let start = if device == 0 { "" } else { "\n" };
            write!(f, "{start}{info}, {} free", Size::from(info.free_bytes))?;
            if let Some(rate) = info.link_bytes_per_s {
                write!(f, ", link {:.1} GB/s", rate / 1e9)?;
            }
            self.of(device).iter().try_for_each(|(_, reason)| write!(f, "\n  {reason}"))?;
        }
        Ok(())
    }
}
