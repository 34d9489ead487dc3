//! Reads the primitives that entries are made of.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use super::{EntryError, MAX_ENTRY_LEN};
use crate::model::{DataType, Reader};

/// The longest name that is believed: far above any real path, and low enough that a damaged length is
/// noticed at once.
const MAX_NAME_LEN: usize = 1 << 20;
const OBJECT: u8 = 12;

/// A [`Reader`] that also reads IoTDB's strings, counts and schemas, and checks their ranges.
pub struct FieldReader<'a>(Reader<'a>);

impl<'a> Deref for FieldReader<'a> {
    type Target = Reader<'a>;

    fn deref(&self) -> &Reader<'a> {
        &self.0
    }
}

impl DerefMut for FieldReader<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

pub(super) struct MeasurementSchema<'a> {
    pub name: Cow<'a, str>,
    pub type_code: u8,
}

/// Maps IoTDB's type code to a data type. An object becomes a blob, which holds its size and path.
#[inline(always)]
pub(super) fn data_type_of(code: u8) -> Option<DataType> {
    match code {
        OBJECT => Some(DataType::Blob),
        0..OBJECT => DataType::from_code(code),
        _ => None,
    }
}

/// Does the same as [`data_type_of`], and fails for an unknown code.
#[inline(always)]
pub(super) fn data_type(code: u8) -> Result<DataType, EntryError> {
    data_type_of(code).ok_or_else(|| EntryError::unknown("data type", code))
}

/// Checks that a count or length is between 0 and `limit`.
#[inline(always)]
fn within(number: i64, limit: usize) -> Result<usize, EntryError> {
    let checked = usize::try_from(number).ok().filter(|number| *number <= limit);
    checked
        .ok_or_else(|| EntryError::Invalid(format!("a count or length of {number} is outside 0 to {limit}")))
}

impl<'a> FieldReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Reader::new(bytes))
    }

    pub fn bool(&mut self) -> Result<bool, EntryError> {
        match self.u8()? {
            byte @ (0 | 1) => Ok(byte == 1),
            byte => Err(EntryError::Invalid(format!("a flag is {byte}, not 0 or 1"))),
        }
    }

    /// Reads a four-byte count or length.
    #[inline(always)]
    pub fn count(&mut self) -> Result<usize, EntryError> {
        within(self.i32()?.into(), MAX_ENTRY_LEN)
    }

    /// Reads a string with a four-byte length. Null reads as empty.
    #[inline(always)]
    pub fn name(&mut self) -> Result<Cow<'a, str>, EntryError> {
        let len = self.i32()?;
        Ok(self.text(len.into())?.unwrap_or_default())
    }

    /// Reads the bytes of one value.
    pub(super) fn value(&mut self, data_type: DataType) -> Result<&'a [u8], EntryError> {
        let len = match data_type.width() {
            Some(width) => width,
            None => self.count()?,
        };
        Ok(self.take(len)?)
    }

    /// Reads a measurement's name and type, and skips its encoding, compressor and properties.
    #[inline(always)]
    pub(super) fn schema(&mut self) -> Result<MeasurementSchema<'a>, EntryError> {
        let name = self.name()?;
        let [type_code, _encoding, _compressor] = self.array()?;
        for _ in 0..self.count()? {
            let _key = self.name()?;
            let _value = self.name()?;
        }
        Ok(MeasurementSchema { name, type_code })
    }

    /// Reads `count` items. The list grows with what was read, not with what the count claims.
    pub fn list<T>(
        &mut self,
        count: usize,
        mut item: impl FnMut(&mut Self) -> Result<T, EntryError>,
    ) -> Result<Vec<T>, EntryError> {
        let mut items = Vec::with_capacity(count.min(64));
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Reads a count that is stored as a variable-length number.
    pub(super) fn var_count(&mut self) -> Result<usize, EntryError> {
        within(self.signed_var()?, MAX_ENTRY_LEN)
    }

    /// Reads a string whose length is a variable-length number. Null reads as `None`.
    pub(super) fn var_text(&mut self) -> Result<Option<String>, EntryError> {
        let len = self.signed_var()?;
        Ok(self.text(len)?.map(Cow::into_owned))
    }

    /// Reads the segments of a device id, each of which may be null.
    pub fn device_id(&mut self) -> Result<Vec<Option<String>>, EntryError> {
        let segments = within(self.unsigned_var()?, MAX_NAME_LEN)?;
        self.list(segments, Self::var_text)
    }

    /// Reads `len` bytes as text, and replaces invalid UTF-8. A length of -1 stands for null.
    #[inline(always)]
    fn text(&mut self, len: i64) -> Result<Option<Cow<'a, str>>, EntryError> {
        if len == -1 {
            return Ok(None);
        }
        let bytes = self.take(within(len, MAX_NAME_LEN)?)?;
        // Strict decoding is tried first, because it is quicker than lossy decoding.
        Ok(Some(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)))
    }

    fn unsigned_var(&mut self) -> Result<i64, EntryError> {
        let mut number = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.u8()?;
            number |= i64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(EntryError::Invalid("a variable-length number has more than 5 bytes".into()))
    }

    fn signed_var(&mut self) -> Result<i64, EntryError> {
        self.unsigned_var().map(|zigzag| (zigzag >> 1) ^ -(zigzag & 1))
    }
}
