//! Field tables, with RabbitMQ's type tags rather than the specification's.
//!
//! A table stays in its wire form, so it passes through the broker byte for byte.

use std::fmt;
use std::sync::Arc;

use super::{Malformed, NESTING_MAX, Put, Reader, text};

/// A field's value. Integers of every width are one case, and so are floats.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Void,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal { scale: u8, digits: u32 },
    Timestamp(u64),
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    Array(Array<'a>),
    Table(Table<'a>),
}

impl<'a> Value<'a> {
    /// Reads a tag and its value, without looking inside a table or an array.
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(match reader.u8()? {
            b'V' => Self::Void,
            b't' => Self::Bool(reader.u8()? != 0),
            b'b' => Self::Int(reader.u8()?.cast_signed().into()),
            b'B' => Self::Int(reader.u8()?.into()),
            b's' | b'U' => Self::Int(reader.u16()?.cast_signed().into()),
            b'u' => Self::Int(reader.u16()?.into()),
            b'I' => Self::Int(reader.u32()?.cast_signed().into()),
            b'i' => Self::Int(reader.u32()?.into()),
            b'l' | b'L' => Self::Int(reader.u64()?.cast_signed()),
            b'f' => Self::Float(f32::from_bits(reader.u32()?).into()),
            b'd' => Self::Float(f64::from_bits(reader.u64()?)),
            b'D' => Self::Decimal { scale: reader.u8()?, digits: reader.u32()? },
            b'T' => Self::Timestamp(reader.u64()?),
            b'S' => Self::Str(reader.long_str()?),
            b'x' => Self::Bytes(reader.long_str()?),
            b'A' => Self::Array(Array(reader.long_str()?)),
            b'F' => Self::Table(Table(reader.long_str()?)),
            other => return Err(Malformed::FieldType(other)),
        })
    }

    /// Checks a tag and its value, with all that is inside it. `depth` is how many tables and arrays it lies in.
    #[inline(always)]
    fn check(reader: &mut Reader<'a>, depth: usize) -> Result<(), Malformed> {
        // Nearly all headers are text.
        if let [b'S', rest @ ..] = reader.rest() {
            *reader = Reader::new(rest);
            return reader.long_str().map(drop);
        }
        *reader = Self::check_other(*reader, depth)?;
        Ok(())
    }

    #[inline(never)]
    fn check_other(mut reader: Reader<'a>, depth: usize) -> Result<Reader<'a>, Malformed> {
        match Self::read(&mut reader)? {
            Self::Table(_) | Self::Array(_) if depth == NESTING_MAX => return Err(Malformed::TooDeep),
            Self::Table(table) => table.check(depth + 1, |_| {})?,
            Self::Array(array) => {
                let mut values = Reader::new(array.0);
                while !values.rest().is_empty() {
                    Self::check(&mut values, depth + 1)?;
                }
            }
            _ => {}
        }
        Ok(reader)
    }

    /// Writes a tag and the value, using only tags that every client can read.
    pub fn write(self, out: &mut Vec<u8>) {
        let mut fixed = |tag: u8, bytes: &[u8]| {
            out.push(tag);
            out.extend_from_slice(bytes);
        };
        let (tag, bytes) = match self {
            Self::Void => return fixed(b'V', &[]),
            Self::Bool(value) => return fixed(b't', &[value.into()]),
            Self::Int(value) => return fixed(b'l', &value.to_be_bytes()),
            Self::Float(value) => return fixed(b'd', &value.to_be_bytes()),
            Self::Timestamp(value) => return fixed(b'T', &value.to_be_bytes()),
            Self::Decimal { scale, digits } => {
                fixed(b'D', &[scale]);
                return out.put_u32(digits);
            }
            Self::Str(bytes) => (b'S', bytes),
            Self::Bytes(bytes) => (b'x', bytes),
            Self::Array(array) => (b'A', array.0),
            Self::Table(table) => (b'F', table.0),
        };
        out.push(tag);
        out.put_long_str(bytes);
    }

    pub fn as_int(self) -> Option<i64> {
        if let Self::Int(value) = self { Some(value) } else { None }
    }

    pub fn as_str(self) -> Option<&'a [u8]> {
        if let Self::Str(value) = self { Some(value) } else { None }
    }

    pub fn as_table(self) -> Option<Table<'a>> {
        if let Self::Table(value) = self { Some(value) } else { None }
    }

    pub fn as_array(self) -> Option<Array<'a>> {
        if let Self::Array(value) = self { Some(value) } else { None }
    }
}

/// Values are equal if they mean the same, so the width of a number does not count, at any depth. The order of a
/// table's fields does.
impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Self::Void, Self::Void) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a == b || a.to_bits() == b.to_bits(),
            (Self::Decimal { scale: a, digits: x }, Self::Decimal { scale: b, digits: y }) => (a, x) == (b, y),
            (Self::Timestamp(a), Self::Timestamp(b)) => a == b,
            (Self::Str(a), Self::Str(b)) | (Self::Bytes(a), Self::Bytes(b)) => a == b,
            (Self::Array(a), Self::Array(b)) => a.iter().eq(b.iter()),
            (Self::Table(a), Self::Table(b)) => a.iter().eq(b.iter()),
            _ => false,
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(value: &'a str) -> Self {
        Self::Str(value.as_bytes())
    }
}

/// A short description, for error messages.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Void => f.write_str("void"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Decimal { .. } => f.write_str("a decimal"),
            Self::Timestamp(_) => f.write_str("a timestamp"),
            Self::Str(value) => write!(f, "'{}'", text(value)),
            Self::Bytes(_) => f.write_str("a byte array"),
            Self::Array(_) => f.write_str("an array"),
            Self::Table(_) => f.write_str("a table"),
        }
    }
}

/// The values of an array, known to be well formed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Array<'a>(&'a [u8]);

impl<'a> Array<'a> {
    pub fn iter(self) -> impl Iterator<Item = Value<'a>> + Clone {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Value::read(&mut reader).ok())
    }
}

/// The fields of a table, known to be well formed. Two tables are equal if their bytes are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

impl<'a> Table<'a> {
    /// Checks a table's fields, given without the length in front.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self(bytes).check(1, |_| {}).map(|()| Self(bytes))
    }

    /// For bytes that have been checked before, or that the caller is about to check.
    #[inline]
    pub(super) fn unchecked(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Checks its fields, and shows `on_key` each one's key. `depth` counts this table, and those that it lies in.
    #[inline(always)]
    pub(super) fn check(self, depth: usize, mut on_key: impl FnMut(&'a [u8])) -> Result<(), Malformed> {
        let mut reader = Reader::new(self.0);
        while !reader.rest().is_empty() {
            on_key(reader.short_str()?);
            Value::check(&mut reader, depth)?;
        }
        Ok(())
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> + Clone {
        self.fields().map(|(key, value, _)| (key, value))
    }

    /// Each key and value, with the bytes that encode the two.
    fn fields(self) -> impl Iterator<Item = (&'a [u8], Value<'a>, &'a [u8])> + Clone {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || {
            let start = reader.rest();
            let (key, value) = (reader.short_str().ok()?, Value::read(&mut reader).ok()?);
            Some((key, value, &start[..start.len() - reader.rest().len()]))
        })
    }

    /// The value of the first field with this key.
    pub fn get(self, key: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find(|(name, _)| *name == key.as_ref()).map(|(_, value)| value)
    }

    pub fn to_owned(self) -> OwnedTable {
        OwnedTable(if self.is_empty() { Arc::default() } else { self.0.into() })
    }

    /// The same fields ordered by key, so that tables that differ only in order become equal.
    pub fn sorted(self) -> OwnedTable {
        let mut fields: Vec<_> = self.fields().collect();
        fields.sort_by_key(|(key, ..)| *key);
        let bytes: Vec<u8> = fields.iter().flat_map(|(.., bytes)| *bytes).copied().collect();
        Table(&bytes).to_owned()
    }
}

/// A table that owns its bytes. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnedTable(Arc<[u8]>);

impl OwnedTable {
    pub fn view(&self) -> Table<'_> {
        Table(&self.0)
    }
}

/// Encodes a table one field at a time.
#[derive(Debug, Default)]
pub struct TableBuilder(Vec<u8>);

impl TableBuilder {
    pub fn clear(&mut self) -> &mut Self {
        self.0.clear();
        self
    }

    pub fn put<'v>(&mut self, key: impl AsRef<[u8]>, value: impl Into<Value<'v>>) -> &mut Self {
        self.0.put_short_str(key.as_ref());
        value.into().write(&mut self.0);
        self
    }

    /// For a field that RabbitMQ reads only with this width.
    pub(crate) fn put_short(&mut self, key: &str, value: i16) -> &mut Self {
        self.0.put_short_str(key.as_bytes());
        self.0.push(b's');
        self.0.put_u16(value.cast_unsigned());
        self
    }

    /// In 32 bits if it fits, for a field that RabbitMQ writes so. A typed client would not take a wider one.
    pub(crate) fn put_int(&mut self, key: &str, value: i64) -> &mut Self {
        let Ok(narrow) = i32::try_from(value) else { return self.put(key, Value::Int(value)) };
        self.0.put_short_str(key.as_bytes());
        self.0.push(b'I');
        self.0.put_u32(narrow.cast_unsigned());
        self
    }

    pub fn put_array<'v>(&mut self, key: impl AsRef<[u8]>, values: impl IntoIterator<Item = Value<'v>>) -> &mut Self {
        self.0.put_short_str(key.as_ref());
        self.0.push(b'A');
        self.0.put_sized(|out| values.into_iter().for_each(|value| value.write(out)));
        self
    }

    /// Copies, byte for byte, the fields of `table` whose keys `keep` accepts.
    pub fn copy(&mut self, table: Table<'_>, keep: impl Fn(&[u8]) -> bool) -> &mut Self {
        for (_, _, bytes) in table.fields().filter(|(key, ..)| keep(key)) {
            self.0.extend_from_slice(bytes);
        }
        self
    }

    pub fn view(&self) -> Table<'_> {
        Table(&self.0)
    }
}
