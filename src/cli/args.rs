//! Matches a command line with a command's settings, and turns their text into values.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::common::{MODEL, THREADS};
use super::foreign::{self, Takes};
use super::{COMMANDS, Command, Setting};
use crate::error::{Error, Result};
use crate::util::{Size, nearest};

/// The settings of one run. A flag wins over its variable, and a later flag over an earlier one.
pub struct Args {
    command: &'static Command,
    given: Vec<Given>,
    pub foreign: foreign::Seen,
}

type Words<'a> = std::slice::Iter<'a, OsString>;

struct Given {
    flag: &'static str,
    /// The flag or variable as the user wrote it.
    spelling: &'static str,
    value: OsString,
}

impl Args {
    pub fn parse(command: &'static Command, words: &[OsString]) -> Result<Self> {
        let mut args = Self { command, given: Vec::new(), foreign: foreign::Seen::default() };
        let mut words = words.iter();
        while let Some(word) = words.next() {
            match word.as_bytes() {
                b"--" => words.by_ref().try_for_each(|word| args.add_operand(word))?,
                [b'-', _, ..] => args.add_flag(word.as_bytes(), &mut words)?,
                _ => args.add_operand(word)?,
            }
        }
        for setting in command.settings() {
            if let Some(spelling) = setting.variable
                && args.values(*setting).next().is_none()
                && let Some(value) = std::env::var_os(spelling).filter(|value| !value.is_empty())
            {
                args.given.push(Given { flag: setting.flag, spelling, value });
            }
        }
        for switch in command.settings().filter(|setting| setting.placeholder.is_none()) {
            args.get::<bool>(*switch)?;
        }
        Ok(args)
    }

    fn add_flag(&mut self, word: &[u8], rest: &mut Words) -> Result<()> {
        let (name, attached) = match memchr::memchr(b'=', word) {
            Some(at) => (&word[..at], Some(OsStr::from_bytes(&word[at + 1..]))),
            // A number may touch its short flag, as in `-n64`.
            None if word[1] != b'-' && word.get(2).is_some_and(u8::is_ascii_digit) => {
                (&word[..2], Some(OsStr::from_bytes(&word[2..])))
            }
            None => (word, None),
        };
        let name = String::from_utf8_lossy(name).replace('_', "-");
        let spelled = |setting: &'static Setting| {
            setting.spellings().find(|spelling| *spelling == name).map(|found| (setting, found))
        };
        let Some((setting, spelling)) = self.command.settings().find_map(spelled) else {
            return self.add_foreign(&name, attached, rest);
        };
        let value = match (attached, setting.placeholder) {
            (Some(value), _) => value,
            (None, None) => OsStr::new("1"),
            (None, Some(_)) => rest.next().ok_or_else(|| {
                Error::usage(format!("{spelling} needs a value: {}", setting.synopsis()))
            })?,
        };
        self.given.push(Given { flag: setting.flag, spelling, value: value.to_owned() });
        Ok(())
    }

    /// Takes a flag of llama.cpp's whose value needs translating, or that stands for no setting.
    fn add_foreign(
        &mut self,
        name: &str,
        attached: Option<&OsStr>,
        rest: &mut Words,
    ) -> Result<()> {
        let translator = |setting: &'static Setting| {
            let (flags, translate) = setting.translation?;
            Some((setting.flag, flags.split(' ').find(|flag| *flag == name)?, translate))
        };
        let translators = Vec::from_iter(self.command.settings().filter_map(translator));
        let foreign = foreign::find(name).filter(|_| self.runs_a_model());
        if translators.is_empty() && foreign.is_none() {
            return Err(self.unknown(name));
        }
        let is_choice = |word: &OsString| word == "auto" || bool::from_arg(word).is_ok();
        let takes_next = match foreign.map_or(Takes::Value, |foreign| foreign.takes) {
            Takes::Nothing => false,
            Takes::Value => true,
            Takes::Choice => rest.as_slice().first().is_some_and(is_choice),
        };
        let value = match attached {
            None if takes_next => {
                rest.next().ok_or_else(|| Error::usage(format!("{name} needs a value")))?
            }
            attached => attached.unwrap_or_default(),
        };
        let (value, before) = (value.to_string_lossy(), self.given.len());
        self.given.extend(translators.into_iter().filter_map(|(flag, spelling, translate)| {
            Some(Given { flag, spelling, value: translate(value.trim())?.into() })
        }));
        match foreign {
            _ if self.given.len() > before => {}
            Some(foreign) => self.foreign.add(foreign, &value),
            None => return Err(Error::usage(format!("{name} cannot take '{value}'"))),
        }
        Ok(())
    }

    fn runs_a_model(&self) -> bool {
        self.command.has(MODEL) && self.command.has(THREADS)
    }

    fn unknown(&self, name: &str) -> Error {
        let error = Error::usage(format!("unknown flag {name}"));
        let is_long = |flag: &&str| flag.starts_with("--");
        let own = self.command.settings().flat_map(Setting::spellings);
        let flags = own.chain(foreign::flags().filter(|_| self.runs_a_model())).filter(is_long);
        let knows = |command: &&&Command| {
            name.len() > 2 && command.settings().flat_map(Setting::spellings).any(|it| it == name)
        };
        match (COMMANDS.iter().find(knows), nearest(name, flags)) {
            (Some(other), _) => {
                self.see_help(error.cure(format!("it is a flag of `{}`", other.invocation())))
            }
            (None, Some(flag)) => error.cure(format!("did you mean {flag}?")),
            (None, None) => self.see_help(error),
        }
    }

    fn add_operand(&mut self, word: &OsStr) -> Result<()> {
        match self.command.operand.filter(|operand| self.values(*operand).next().is_none()) {
            Some(Setting { flag, .. }) => {
                self.given.push(Given { flag, spelling: flag, value: word.to_owned() });
                Ok(())
            }
            None => {
                let error = Error::usage(format!("unexpected argument '{}'", word.display()));
                Err(self.see_help(error.cure("a value with spaces needs quotes around it")))
            }
        }
    }

    pub fn see_help(&self, error: Error) -> Error {
        error.cure(format!("see {} --help", self.command.invocation()))
    }

    fn values(&self, setting: Setting) -> impl Iterator<Item = &Given> {
        self.given.iter().filter(move |given| given.flag == setting.flag)
    }

    /// The flags by which a setting was given, in order.
    pub fn spellings(&self, setting: Setting) -> impl Iterator<Item = &'static str> {
        self.values(setting).map(|given| given.spelling)
    }

    /// The value that counts, unless it asks for the default.
    fn last(&self, setting: Setting) -> Option<&Given> {
        let is_automatic = |given: &Given| setting.automatic.is_some_and(|it| given.value == it);
        self.values(setting).last().filter(|given| !is_automatic(given))
    }

    /// Whether a switch is on, or any other setting has a value.
    pub fn has(&self, setting: Setting) -> bool {
        match setting.placeholder {
            Some(_) => self.last(setting).is_some(),
            None => matches!(self.get(setting), Ok(Some(true))),
        }
    }

    pub fn get<T: FromArg>(&self, setting: Setting) -> Result<Option<T>> {
        self.get_with(setting, T::from_arg)
    }

    pub fn required<T: FromArg>(&self, setting: Setting) -> Result<T> {
        let missing = || self.see_help(Error::usage(format!("missing {}", setting.synopsis())));
        self.get(setting)?.ok_or_else(missing)
    }

    /// Every value of a setting that may be repeated, in order.
    pub fn all<T: FromArg>(&self, setting: Setting) -> Result<Vec<T>> {
        self.values(setting).map(|given| given.convert(T::from_arg)).collect()
    }

    /// The last value that one of these flags gave a setting.
    pub fn given_as(&self, setting: Setting, flags: &[&str]) -> Option<&OsStr> {
        let given = self.values(setting).filter(|given| flags.contains(&given.spelling)).last();
        given.map(|given| &*given.value)
    }

    pub fn within<T>(&self, setting: Setting, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromArg + PartialOrd + Display,
    {
        self.get_with(setting, |text| match T::from_arg(text)? {
            value if range.contains(&value) => Ok(value),
            _ => Err(format!("a number from {} to {}", range.start(), range.end())),
        })
    }

    /// One of a list of names, in either case.
    pub fn choice<T: Copy>(&self, setting: Setting, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.get_with(setting, |text| choose(text, choices))
    }

    /// `convert` fails with what it expected, such as "a whole number".
    pub fn get_with<T>(
        &self,
        setting: Setting,
        convert: impl FnOnce(&OsStr) -> Result<T, String>,
    ) -> Result<Option<T>> {
        self.last(setting).map(|given| given.convert(convert)).transpose()
    }

    /// Refuses a command line that has more than one of `settings`.
    pub fn at_most_one(&self, settings: &[Setting]) -> Result<()> {
        let mut present = settings.iter().filter(|setting| self.has(**setting));
        match (present.next(), present.next()) {
            (Some(a), Some(b)) => {
                Err(Error::usage(format!("{} and {} cannot be used together", a.flag, b.flag)))
            }
            _ => Ok(()),
        }
    }
}

impl Given {
    fn convert<T>(&self, convert: impl FnOnce(&OsStr) -> Result<T, String>) -> Result<T> {
        convert(&self.value).map_err(|expected| {
            let Self { spelling, value, .. } = self;
            Error::usage(format!("{spelling} takes {expected}, not '{}'", value.display()))
        })
    }
}

/// A type that a setting can have.
pub trait FromArg: Sized {
    /// Fails with what was expected.
    fn from_arg(text: &OsStr) -> Result<Self, String>;
}

fn choose<T: Copy>(text: &OsStr, choices: &[(&str, T)]) -> Result<T, String> {
    let text = text.as_bytes().trim_ascii();
    let chosen = choices.iter().find(|(name, _)| text.eq_ignore_ascii_case(name.as_bytes()));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
        format!("one of {}", names.join(", "))
    })
}

impl FromArg for bool {
    fn from_arg(text: &OsStr) -> Result<Self, String> {
        let pairs = [("1", "0"), ("on", "off"), ("true", "false"), ("yes", "no")];
        choose(text, pairs.map(|(on, off)| [(on, true), (off, false)]).as_flattened())
    }
}

impl FromArg for String {
    fn from_arg(text: &OsStr) -> Result<Self, String> {
        text.to_str().map(str::to_owned).ok_or_else(|| "UTF-8 text".into())
    }
}

impl FromArg for PathBuf {
    /// Expands `~/`, which a shell leaves alone after `--flag=`.
    fn from_arg(text: &OsStr) -> Result<Self, String> {
        match (text.as_bytes(), std::env::home_dir()) {
            ([], _) => Err("a path".into()),
            ([b'~', b'/', rest @ ..], Some(home)) => Ok(home.join(OsStr::from_bytes(rest))),
            _ => Ok(text.into()),
        }
    }
}

/// A count, where -1 is no limit. So is -2, llama.cpp's "until the context is full".
pub struct Limit(pub usize);

impl FromArg for Limit {
    fn from_arg(text: &OsStr) -> Result<Self, String> {
        match text.as_bytes().trim_ascii() {
            b"-1" | b"-2" => Ok(Self(usize::MAX)),
            _ => usize::from_arg(text).map(Self),
        }
    }
}

impl FromArg for Size {
    fn from_arg(text: &OsStr) -> Result<Self, String> {
        Ok(text.to_string_lossy().parse()?)
    }
}

macro_rules! numbers {
    ($expected:literal: $($type:ty),*) => {$(
        impl FromArg for $type {
            fn from_arg(text: &OsStr) -> Result<Self, String> {
                let number = text.to_string_lossy().trim().parse::<Self>().ok();
                number.filter(|&number| (number as f64).is_finite()).ok_or_else(|| $expected.into())
            }
        }
    )*};
}

numbers!("a whole number": u32, u64, usize, i64);
numbers!("a port number": u16);
numbers!("a number, such as 0.5": f32, f64);
