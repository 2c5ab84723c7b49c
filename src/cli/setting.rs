//! How commands and their settings are declared, and the help that follows from it.

use std::io::{self, Write};

use super::Args;
use crate::error::Result;

pub struct Command {
    /// Empty for generation, which needs no word.
    pub name: &'static str,
    /// What follows the name, such as `-m FILE [options]`.
    pub usage: &'static str,
    pub summary: &'static str,
    pub groups: &'static [Group],
    /// A setting whose value may also be given without its flag.
    pub operand: Option<Setting>,
    pub run: fn(&Args) -> Result<()>,
}

/// Settings that share a heading in the help.
pub struct Group {
    pub title: &'static str,
    pub settings: &'static [Setting],
}

/// The one declaration of a flag, its environment variable and its help.
#[derive(Clone, Copy)]
pub struct Setting {
    pub flag: &'static str,
    pub short: Option<&'static str>,
    /// The value's name in the help. A switch has none.
    pub placeholder: Option<&'static str>,
    pub variable: Option<&'static str>,
    pub help: &'static str,
    /// llama.cpp's flags for the same, separated by spaces.
    pub synonyms: &'static str,
    /// Its flags whose value has to be put in our terms.
    pub translation: Option<(&'static str, Translate)>,
    /// The value that asks for the default, as -1 does in llama.cpp.
    pub automatic: Option<&'static str>,
}

/// Gives nothing for a value that says nothing of this setting.
pub type Translate = fn(&str) -> Option<String>;

pub const HELP: Setting = Setting::switch("--help", "Print this help").short("-h");
pub const VERSION: Setting = Setting::switch("--version", "Print the version").short("-V");
const GENERAL: Group = Group { title: "General", settings: &[HELP, VERSION] };

const HELP_COLUMN: usize = 30;
const LINE_COLUMNS: usize = 100;

impl Setting {
    pub const fn switch(flag: &'static str, help: &'static str) -> Self {
        let (synonyms, translation, automatic) = ("", None, None);
        Self {
            flag,
            short: None,
            placeholder: None,
            variable: None,
            help,
            synonyms,
            translation,
            automatic,
        }
    }

    pub const fn value(flag: &'static str, placeholder: &'static str, help: &'static str) -> Self {
        Self { placeholder: Some(placeholder), ..Self::switch(flag, help) }
    }

    pub const fn short(self, short: &'static str) -> Self {
        Self { short: Some(short), ..self }
    }

    /// The variable is read when the flag is not given.
    pub const fn variable(self, variable: &'static str) -> Self {
        Self { variable: Some(variable), ..self }
    }

    pub const fn also(self, synonyms: &'static str) -> Self {
        Self { synonyms, ..self }
    }

    pub const fn translating(self, flags: &'static str, translate: Translate) -> Self {
        Self { translation: Some((flags, translate)), ..self }
    }

    pub const fn automatic(self, value: &'static str) -> Self {
        Self { automatic: Some(value), ..self }
    }

    /// All the flags that take the setting's own values.
    pub fn spellings(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.short.into_iter().chain([self.flag]).chain(self.synonyms.split_whitespace())
    }

    /// The flag as it is typed, such as `--ctx N`.
    pub fn synopsis(&self) -> String {
        self.placeholder.map_or(self.flag.to_owned(), |value| format!("{} {value}", self.flag))
    }

    fn write_help(&self, out: &mut impl Write) -> io::Result<()> {
        let short = self.short.map_or(String::new(), |short| format!("{short},"));
        let mut line = format!("  {short:3} {:1$}", self.synopsis(), HELP_COLUMN - 7);
        let variable = self.variable.map(|variable| format!("[{variable}]"));
        let synonyms = (!self.synonyms.is_empty()).then(|| format!("(also {})", self.synonyms));
        for word in
            self.help.split_whitespace().chain(synonyms.as_deref()).chain(variable.as_deref())
        {
            if line.len() + 1 + word.len() > LINE_COLUMNS {
                writeln!(out, "{line}")?;
                line = " ".repeat(HELP_COLUMN - 1);
            }
            line = format!("{line} {word}");
        }
        writeln!(out, "{line}")
    }
}

impl Command {
    fn all_groups(&self) -> impl Iterator<Item = &'static Group> {
        self.groups.iter().chain([&GENERAL])
    }

    pub fn settings(&self) -> impl Iterator<Item = &'static Setting> {
        self.all_groups().flat_map(|group| group.settings)
    }

    pub fn has(&self, setting: Setting) -> bool {
        self.settings().any(|own| own.flag == setting.flag)
    }

    /// The words that start it, such as `pulsar serve`.
    pub fn invocation(&self) -> String {
        format!("pulsar {}", self.name).trim_end().to_owned()
    }

    /// `others` are the commands to list after the summary.
    pub fn write_help(&self, others: &[&Command], out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "Usage: {} {}\n\n{}", self.invocation(), self.usage, self.summary)?;
        if !others.is_empty() {
            writeln!(out, "\nOther commands, each with its own --help:")?;
        }
        for command in others {
            writeln!(out, "  {:10} {}", command.name, command.summary)?;
        }
        for group in self.all_groups() {
            writeln!(out, "\n{}:", group.title)?;
            group.settings.iter().try_for_each(|setting| setting.write_help(out))?;
        }
        Ok(())
    }
}
