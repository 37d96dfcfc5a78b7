//! Where in an object the bytes of one buffer lie, and how such ranges are grouped into reads. There is no I/O here.

use std::ops::Range;

use headrace_fabric::device::Rows;
use headrace_proto::{CHUNK_BYTES, Error, MAX_OBJECT_BYTES, Result};

/// Ranges this close are fetched as one, because a request of its own costs a node as much as sending the gap.
const MERGE_GAP_BYTES: u64 = 64 << 10;
/// Farther than any object reaches. Capping at this keeps the arithmetic from overflowing.
const BEYOND: u64 = 2 * MAX_OBJECT_BYTES;
const CHUNK: u64 = CHUNK_BYTES as u64;

/// Where the bytes for a buffer start in an object, and whether they follow each other there. A `u64` converts to a
/// plain range at that offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    offset: u64,
    width: u64,
    stride: u64,
}

impl Place {
    /// Takes `width` bytes at `offset`, and as many again every `stride` bytes, such as some columns of a matrix.
    ///
    /// # Errors
    /// Unless `0 < width <= stride`.
    pub fn strided(offset: u64, width: u64, stride: u64) -> Result<Self> {
        if width == 0 || width > stride {
            return Err(Error::invalid(format!(
                "rows of {width} bytes cannot start every {stride} bytes; make the width 1 or more, and at most the stride"
            )));
        }
        Ok(if width == stride {
            offset.into()
        } else {
            Self { offset, width: width.min(BEYOND), stride: stride.min(BEYOND) }
        })
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// How many of the buffer's bytes lie before `end` in the object, if the buffer is long enough.
    pub(crate) fn len_before(&self, end: u64) -> usize {
        let distance = end - self.offset;
        (distance / self.stride * self.width + (distance % self.stride).min(self.width)) as usize
    }

    /// Where byte `at` of the buffer lies in the object.
    fn locate(&self, at: usize) -> u64 {
        self.offset + at as u64 / self.width * self.stride + at as u64 % self.width
    }

    /// Cuts the buffer's first `len` bytes into parts that one read each can serve. Yields each part's bytes of the
    /// buffer, and their extent in the object.
    pub(crate) fn cut(self, len: usize) -> impl Iterator<Item = (Range<usize>, Range<u64>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            if done == len {
                return None;
            }
            let start = self.locate(done);
            let mut end = len.min(self.len_before((start / CHUNK + 1) * CHUNK));
            if self.stride - self.width > MERGE_GAP_BYTES {
                end = end.min((done + 1).next_multiple_of(self.width as usize));
            }
            Some((std::mem::replace(&mut done, end)..end, start..self.locate(end - 1) + 1))
        })
    }

    /// Where `bytes` of the buffer lie, counted from `base` in the object: the rest of a row, whole rows, and the start
    /// of a last one. Any of the three may be empty.
    pub(crate) fn rows(&self, bytes: Range<usize>, base: u64) -> [Rows; 3] {
        let (width, stride) = (self.width as usize, self.stride as usize);
        let whole_from = bytes.start.next_multiple_of(width).min(bytes.end);
        let count = (bytes.end - whole_from) / width;
        let whole_to = whole_from + count * width;
        let start = |at| (self.locate(at) - base) as usize;
        [
            Rows::one(start(bytes.start), whole_from - bytes.start),
            Rows { start: start(whole_from), width, stride, count },
            Rows::one(start(whole_to), bytes.end - whole_to),
        ]
    }
}

impl From<u64> for Place {
    fn from(offset: u64) -> Self {
        Self { offset, width: BEYOND, stride: BEYOND }
    }
}

/// Groups parts into windows: ranges within one chunk that are each fetched at once. They come in the object's order.
pub(crate) fn windows<P>(mut parts: Vec<P>, extent: impl Fn(&P) -> Range<u64>) -> Vec<(Range<u64>, Vec<P>)> {
    parts.sort_by_key(|part| extent(part).start);
    let mut windows: Vec<(Range<u64>, Vec<P>)> = Vec::new();
    for part in parts {
        let next = extent(&part);
        match windows.last_mut() {
            Some((window, parts))
                if window.start / CHUNK == next.start / CHUNK && next.start <= window.end + MERGE_GAP_BYTES =>
            {
                window.end = window.end.max(next.end);
                parts.push(part);
            }
            _ => windows.push((next, vec![part])),
        }
    }
    windows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn windows_of(ranges: &[(Place, usize)]) -> Vec<Range<u64>> {
        let parts = ranges.iter().flat_map(|(place, len)| place.cut(*len)).collect();
        windows(parts, |(_, extent)| extent.clone()).into_iter().map(|(window, _)| window).collect()
    }

    #[test]
    fn near_ranges_share_a_read_unless_a_chunk_ends_between_them() {
        let far = 20 + MERGE_GAP_BYTES + 1;
        let ranges = [(far, 5), (10, 10), (0, 15), (CHUNK - 2, 4), (CHUNK + 2 + MERGE_GAP_BYTES, 1), (7, 0)];
        assert_eq!(
            windows_of(&ranges.map(|(offset, len)| (offset.into(), len))),
            [0..20, far..far + 5, CHUNK - 2..CHUNK, CHUNK..CHUNK + 3 + MERGE_GAP_BYTES]
        );
    }

    #[test]
    fn narrow_rows_cost_a_part_for_each_chunk_and_distant_rows_a_read_each() {
        assert_eq!(Place::strided(0, 2, 8).unwrap().cut(3 * CHUNK_BYTES / 4).count(), 3);
        let distant = Place::strided(1, 10, 1 << 20).unwrap();
        assert_eq!(windows_of(&[(distant, 25)]), [1..11, (1 << 20) + 1..(1 << 20) + 11, (2 << 20) + 1..(2 << 20) + 6]);
    }

    #[test]
    fn the_rows_of_all_parts_name_each_byte_of_the_buffer_in_order() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (offset, width) = (CHUNK - random.u64(..300), random.u64(1..40));
            let stride = width + random.choice([0, 1, 50, MERGE_GAP_BYTES + 1, CHUNK, u64::MAX - width]).unwrap();
            let place = Place::strided(offset, width, stride).unwrap();
            let size = offset + random.choice([0, 7, 500, 3 * CHUNK]).unwrap();
            let wanted = (0..random.u64(..400))
                .map(|at| u128::from(offset) + u128::from(at / width) * u128::from(stride) + u128::from(at % width))
                .collect::<Vec<_>>();
            let expected: Vec<_> = wanted.iter().filter(|&&at| at < size.into()).map(|&at| at as u64).collect();

            let mut named = Vec::new();
            for (bytes, extent) in place.cut(wanted.len().min(place.len_before(size))) {
                assert_eq!(extent.start / CHUNK, (extent.end - 1) / CHUNK, "seed {seed}");
                let middle = random.usize(bytes.start..=bytes.end);
                for rows in [bytes.start..middle, middle..bytes.end].map(|half| place.rows(half, extent.start)).concat()
                {
                    for row in 0..rows.count {
                        let start = extent.start + (rows.start + row * rows.stride) as u64;
                        named.extend(start..start + rows.width as u64);
                    }
                }
                assert_eq!(named.last(), Some(&(extent.end - 1)), "seed {seed}");
            }
            assert_eq!(named, expected, "seed {seed}");
        }
    }
}
