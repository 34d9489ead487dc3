//! How IoTDB stores a device, which a mirror needs in order to store it alike.

use super::{Reader, Short, put_prefixed};

/// The data model and alignment of a batch's device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Layout<'a> {
    /// The batch comes from a broker, or from logic that does more than filter.
    #[default]
    Unknown,
    /// A device of the tree model whose series have timestamps of their own.
    Tree,
    /// A device of the tree model whose series share their timestamps.
    Aligned,
    /// A device of a table, with its tags as [`put_tag`] writes them.
    Table(&'a [u8]),
}

/// One tag column of a table, with what the device's path cannot say about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tag<'a> {
    /// The column's name. It is empty in a delete, whose log entry has no names.
    pub name: &'a str,
    /// Whether the value is null. A path spells that like the text `null`.
    pub is_null: bool,
}

/// Appends a tag to the bytes of a [`Layout::Table`].
pub fn put_tag(tags: &mut Vec<u8>, tag: Tag<'_>) {
    tags.push(tag.is_null.into());
    put_prefixed(tags, tag.name.as_bytes());
}

impl<'a> Layout<'a> {
    pub fn of_tree(is_aligned: bool) -> Self {
        if is_aligned { Self::Aligned } else { Self::Tree }
    }

    /// Returns the number that stands for the variant. These numbers are stored in the journal.
    pub fn code(self) -> u8 {
        match self {
            Self::Unknown => 0,
            Self::Tree => 1,
            Self::Aligned => 2,
            Self::Table(_) => 3,
        }
    }

    /// Appends what the layout has besides its code.
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        if let Self::Table(tags) = self {
            put_prefixed(out, tags);
        }
    }

    /// Reads what [`Self::write`] has written for this code.
    #[inline]
    pub fn read(code: u8, reader: &mut Reader<'a>) -> Result<Self, Short> {
        match code {
            0 => Ok(Self::Unknown),
            1 => Ok(Self::Tree),
            2 => Ok(Self::Aligned),
            3 => Ok(Self::Table(reader.prefixed()?)),
            _ => Err(Short),
        }
    }

    /// Iterates over a table's tags in their order. Other layouts have none.
    pub fn tags(self) -> impl Iterator<Item = Tag<'a>> {
        let mut reader = Reader::new(if let Self::Table(tags) = self { tags } else { &[] });
        std::iter::from_fn(move || {
            let is_null = reader.u8().ok()? != 0;
            Some(Tag { name: str::from_utf8(reader.prefixed().ok()?).ok()?, is_null })
        })
    }
}
