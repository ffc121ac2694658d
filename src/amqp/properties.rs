//! The properties of a message, such as its headers and delivery mode.
//!
//! On the wire they are 16 bits of flags, and then a value for each flag that is set. A message keeps them in that form,
//! and they are decoded where one of them is needed.

use super::{Malformed, Put, Reader, Table};

/// Each row has a property's flag bit, its name and type, and the functions that read and write it.
macro_rules! properties {
    ($($bit:literal $name:ident: $type:ty = $read:expr, $write:expr;)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> { $(pub $name: Option<$type>),* }

        impl<'a> Properties<'a> {
            /// Decodes properties whose headers have been checked before, without walking those again.
            #[inline(always)]
            pub fn parse_trusted(bytes: &'a [u8]) -> Result<Self, Malformed> {
                let mut reader = Reader::new(bytes);
                let flags = reader.u16()?;
                // Most messages have no property after `delivery_mode`. This copy then tests for none of those.
                if flags & 0x0fff == 0 { Self::read(flags & 0xf000, reader) } else { Self::read(flags, reader) }
            }

            #[inline(always)]
            fn read(flags: u16, mut reader: Reader<'a>) -> Result<Self, Malformed> {
                let properties = Self {
                    $($name: if flags & 1 << $bit == 0 { None } else { Some($read(&mut reader)?) }),*
                };
                reader.finish().map(|()| properties)
            }

            /// These, with `other`'s for those that are absent.
            pub(crate) fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.or(other.$name)),* }
            }

            pub fn write(&self, out: &mut Vec<u8>) {
                out.put_u16($(u16::from(self.$name.is_some()) << $bit)|*);
                $(if let Some(value) = self.$name {
                    $write(out, value);
                })*
            }
        }
    };
}

properties! {
    15 content_type: &'a [u8] = Reader::short_str, Put::put_short_str;
    14 content_encoding: &'a [u8] = Reader::short_str, Put::put_short_str;
    13 headers: Table<'a> = read_table, write_table;
    12 delivery_mode: u8 = Reader::u8, Put::put_u8;
    11 priority: u8 = Reader::u8, Put::put_u8;
    10 correlation_id: &'a [u8] = Reader::short_str, Put::put_short_str;
    9 reply_to: &'a [u8] = Reader::short_str, Put::put_short_str;
    8 expiration: &'a [u8] = Reader::short_str, Put::put_short_str;
    7 message_id: &'a [u8] = Reader::short_str, Put::put_short_str;
    6 timestamp: u64 = Reader::u64, Put::put_u64;
    // The protocol calls this one `type`.
    5 kind: &'a [u8] = Reader::short_str, Put::put_short_str;
    4 user_id: &'a [u8] = Reader::short_str, Put::put_short_str;
    3 app_id: &'a [u8] = Reader::short_str, Put::put_short_str;
    2 cluster_id: &'a [u8] = Reader::short_str, Put::put_short_str;
}

impl<'a> Properties<'a> {
    /// The most bytes that any client could receive.
    pub const LEN_MAX: usize = super::frame::ContentHeader::PROPERTIES_MAX;

    /// Decodes the property flags and the properties that they announce.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self::parse_with(bytes, |_| {})
    }

    /// The same, and shows `on_header` the name of each header on the way.
    #[inline(always)]
    pub fn parse_with(bytes: &'a [u8], on_header: impl FnMut(&'a [u8])) -> Result<Self, Malformed> {
        let properties = Self::parse_trusted(bytes)?;
        if let Some(headers) = properties.headers {
            headers.check(1, on_header)?;
        }
        Ok(properties)
    }

    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.delivery_mode == Some(2)
    }

    /// The properties that are text, under RabbitMQ's names.
    pub(crate) fn texts_mut(&mut self) -> [(&'static str, &mut Option<&'a [u8]>); 10] {
        [
            ("content_type", &mut self.content_type),
            ("content_encoding", &mut self.content_encoding),
            ("correlation_id", &mut self.correlation_id),
            ("reply_to", &mut self.reply_to),
            ("expiration", &mut self.expiration),
            ("message_id", &mut self.message_id),
            ("type", &mut self.kind),
            ("user_id", &mut self.user_id),
            ("app_id", &mut self.app_id),
            ("cluster_id", &mut self.cluster_id),
        ]
    }
}

#[inline(always)]
fn read_table<'a>(reader: &mut Reader<'a>) -> Result<Table<'a>, Malformed> {
    reader.long_str().map(Table::unchecked)
}

fn write_table(out: &mut Vec<u8>, table: Table<'_>) {
    out.put_long_str(table.bytes());
}
