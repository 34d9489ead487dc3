//! Quick ways to read and write a DOUBLE such as `-12.5`, which most readings are.
//!
//! A decimal of up to 15 digits and its power of ten are both exact as DOUBLEs, so their quotient is
//! rounded correctly. No other decimal as short gives the same DOUBLE, so it is also the shortest form.

const SCALE: u64 = 100_000_000;
/// Eight digits after the point leave seven before it. Smaller numbers are written with an exponent.
const WRITTEN: std::ops::Range<f64> = 1e-4..1e7;

/// Writes nothing and returns false unless the number has at most eight places.
#[inline(always)]
pub(super) fn put(out: &mut Vec<u8>, number: f64) -> bool {
    let size = number.abs();
    let scaled = (size * SCALE as f64 + 0.5) as i64;
    if !WRITTEN.contains(&size) || scaled as f64 / SCALE as f64 != size {
        return false;
    }
    let [whole, fraction] = [scaled as u64 / SCALE, scaled as u64 % SCALE].map(eight_digits);
    // Each keeps one digit.
    let leading = (whole | 1 << 56).trailing_zeros() / 8;
    let trailing = (fraction | 1).leading_zeros() / 8;
    let zeros = u64::from_le_bytes([b'0'; 8]);
    if number < 0.0 {
        out.push(b'-');
    }
    out.extend_from_slice(&((whole | zeros) >> (8 * leading)).to_le_bytes());
    out.truncate(out.len() - leading as usize);
    out.push(b'.');
    out.extend_from_slice(&(fraction | zeros).to_le_bytes());
    out.truncate(out.len() - trailing as usize);
    true
}

/// One digit a byte, with the first in the lowest. Each step splits all groups of digits in two at once.
#[inline]
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | ((fours - hundreds * 100) << 16);
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | ((twos - tens * 10) << 8)
}

/// Reads the start of `bytes` if it is like `-12.5`, with at most 15 digits, and gives what follows.
#[inline(always)]
pub(super) fn read(bytes: &[u8]) -> Option<(f64, &[u8])> {
    let (mut digits, mut divisor) = (0u64, 1u64);
    let start = usize::from(bytes.first() == Some(&b'-'));
    let mut end = start;
    while let Some(digit @ b'0'..=b'9') = bytes.get(end) {
        (digits, end) = (digits.wrapping_mul(10).wrapping_add(u64::from(digit - b'0')), end + 1);
    }
    if bytes.get(end) != Some(&b'.') || end == start || (end > start + 1 && bytes.get(start) == Some(&b'0')) {
        return None;
    }
    end += 1;
    while let Some(digit @ b'0'..=b'9') = bytes.get(end) {
        (digits, end) = (digits.wrapping_mul(10).wrapping_add(u64::from(digit - b'0')), end + 1);
        divisor = divisor.wrapping_mul(10);
    }
    if divisor == 1 || end - start > 16 {
        return None;
    }
    let number = digits as i64 as f64 / divisor as i64 as f64;
    Some((if start == 1 { -number } else { number }, bytes.get(end..)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(20_000))]

        #[test]
        fn what_is_written_is_the_shortest_form(digits in any::<i64>(), width in 1..17u32, places in 0..13i32, next in 0..2u64) {
            let decimal = (digits % 10i64.pow(width)) as f64 / 10f64.powi(places);
            let (number, mut out) = (f64::from_bits(decimal.to_bits() + next), Vec::new());
            if put(&mut out, number) {
                prop_assert_eq!(String::from_utf8(out).unwrap(), serde_json::to_string(&number).unwrap());
            } else {
                prop_assert!(out.is_empty() && (next > 0 || places > 8 || !WRITTEN.contains(&number.abs())));
            }
        }

        #[test]
        fn a_short_decimal_is_the_double_that_json_gives(text in r"-?[0-9]{0,10}\.?[0-9]{0,14}") {
            let is_short = text.contains('.') && text.matches(char::is_numeric).count() <= 15;
            let expected = serde_json::from_str::<f64>(&text).ok().filter(|_| is_short);
            let read = read(text.as_bytes()).map(|(number, rest)| (number.to_bits(), rest.len()));
            prop_assert_eq!(read, expected.map(|number| (number.to_bits(), 0)));
        }
    }
}
