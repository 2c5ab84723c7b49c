//! Metadata values, kept in the types that the file gave them.

use std::fmt;

pub(super) const TEXT_ID: u32 = 8;
pub(super) const ARRAY_ID: u32 = 9;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(Number),
    Text(String),
    Numbers(Numbers),
    Texts(Strings),
}

macro_rules! numbers {
    ($($variant:ident($type:ty) = $id:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Number { Bool(bool), $($variant($type)),* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum NumberType { Bool = 7, $($variant = $id),* }

        impl NumberType {
            pub(super) fn from_id(id: u32) -> Option<Self> {
                [Self::Bool, $(Self::$variant),*].into_iter().find(|&kind| kind as u32 == id)
            }

            pub(super) fn bytes(self) -> usize {
                match self { Self::Bool => 1, $(Self::$variant => size_of::<$type>()),* }
            }

            pub(super) fn parse(self, bytes: &[u8]) -> Number {
                match self {
                    Self::Bool => Number::Bool(bytes[0] != 0),
                    $(Self::$variant => {
                        Number::$variant(<$type>::from_le_bytes(std::array::from_fn(|i| bytes[i])))
                    })*
                }
            }
        }

        impl Number {
            pub(super) fn kind(self) -> NumberType {
                match self {
                    Self::Bool(_) => NumberType::Bool,
                    $(Self::$variant(_) => NumberType::$variant),*
                }
            }

            pub(super) fn append_to(self, out: &mut Vec<u8>) {
                match self {
                    Self::Bool(value) => out.push(value.into()),
                    $(Self::$variant(value) => out.extend(value.to_le_bytes())),*
                }
            }
        }

        impl fmt::Display for Number {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    Self::Bool(value) => write!(f, "{value}"),
                    $(Self::$variant(value) => write!(f, "{value:?}")),*
                }
            }
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::Number(Number::$variant(value))
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(values: Vec<$type>) -> Self {
                    let bytes = values.into_iter().flat_map(<$type>::to_le_bytes).collect();
                    Self::Numbers(Numbers { kind: NumberType::$variant, bytes })
                }
            }
        )*
    };
}

numbers! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

impl Number {
    /// The value of an integer of any width, or of a bool as 0 or 1.
    pub fn integer(self) -> Option<i128> {
        Some(match self {
            Self::Bool(value) => value.into(),
            Self::U8(value) => value.into(),
            Self::I8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::U64(value) => value.into(),
            Self::I64(value) => value.into(),
            Self::F32(_) | Self::F64(_) => return None,
        })
    }

    pub fn float(self) -> Option<f64> {
        match self {
            Self::F32(value) => Some(value.into()),
            Self::F64(value) => Some(value),
            _ => self.integer().map(|value| value as f64),
        }
    }
}

/// An array of numbers, as the file's bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Numbers {
    pub(super) kind: NumberType,
    pub(super) bytes: Vec<u8>,
}

impl Numbers {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Number> {
        self.bytes.chunks_exact(self.kind.bytes()).map(|bytes| self.kind.parse(bytes))
    }
}

/// An array of strings in one allocation. They are bytes, since a token need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        (index < self.len()).then(|| self.at(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.at(index))
    }

    pub fn push(&mut self, string: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(string.as_ref());
        self.ends.push(self.bytes.len() as u32);
    }

    fn at(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        items.into_iter().for_each(|item| strings.push(item));
        strings
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Number(Number::Bool(value))
    }
}

impl From<Vec<bool>> for Value {
    fn from(values: Vec<bool>) -> Self {
        let bytes = values.into_iter().map(u8::from).collect();
        Self::Numbers(Numbers { kind: NumberType::Bool, bytes })
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Strings> for Value {
    fn from(strings: Strings) -> Self {
        Self::Texts(strings)
    }
}

/// One short line, however large the value is.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => f.write_str(&excerpt(text)),
            Self::Numbers(numbers) => write_list(f, numbers.iter()),
            Self::Texts(strings) => {
                write_list(f, strings.iter().map(|bytes| excerpt(&String::from_utf8_lossy(bytes))))
            }
        }
    }
}

fn excerpt(text: &str) -> String {
    const SHOWN_CHARS: usize = 60;
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}… ({} bytes)", &text[..end], text.len()),
        None => format!("{text:?}"),
    }
}

fn write_list(
    f: &mut fmt::Formatter<'_>,
    items: impl ExactSizeIterator<Item = impl fmt::Display>,
) -> fmt::Result {
    const SHOWN_ITEMS: usize = 6;
    let count = items.len();
    let shown: Vec<_> = items.take(SHOWN_ITEMS).map(|item| item.to_string()).collect();
    if count > SHOWN_ITEMS {
        write!(f, "[{}, …] ({count} values)", shown.join(", "))
    } else {
        write!(f, "[{}]", shown.join(", "))
    }
}
