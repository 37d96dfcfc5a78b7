//! Several buffers treated as one run of bytes, which can be cut anywhere and put together again.

use std::collections::VecDeque;

use crate::Buffer;

/// Memory that can be cut in two and joined again, as a [`Buffer`] can.
pub trait Divisible: Sized {
    fn size(&self) -> usize;
    /// See [`Buffer::split_to`].
    fn split_to(&mut self, len: usize) -> Self;
    /// See [`Buffer::join`].
    fn join(&mut self, next: Self) -> Result<(), Self>;
}

impl Divisible for Buffer {
    fn size(&self) -> usize {
        self.len()
    }

    fn split_to(&mut self, len: usize) -> Self {
        Self::split_to(self, len)
    }

    fn join(&mut self, next: Self) -> Result<(), Self> {
        Self::join(self, next)
    }
}

/// Buffers in a row. After cuts are [appended](Self::append) in order, the original buffers come back.
#[derive(Debug)]
pub struct Scatter<B = Buffer> {
    pieces: VecDeque<Piece<B>>,
    len: usize,
}

#[derive(Debug)]
struct Piece<B> {
    buffer: B,
    /// Cut from the end of the piece before, not merely next to it.
    continues: bool,
}

impl Scatter {
    /// Whether any part is [lent](Buffer::lent).
    pub fn is_lent(&self) -> bool {
        self.buffers().any(Buffer::is_lent)
    }

    /// The first `len` bytes, piece by piece.
    pub fn slices(&self, mut len: usize) -> impl Iterator<Item = &[u8]> {
        self.buffers().map(move |buffer| {
            let taken = len.min(buffer.len());
            len -= taken;
            &buffer[..taken]
        })
    }

    /// The bytes from `offset` on, piece by piece.
    pub fn slices_mut(&mut self, mut offset: usize) -> impl Iterator<Item = &mut [u8]> {
        self.pieces.iter_mut().filter_map(move |piece| {
            let skipped = offset.min(piece.buffer.len());
            offset -= skipped;
            Some(&mut piece.buffer[skipped..]).filter(|rest| !rest.is_empty())
        })
    }

    /// Copies `bytes` in at `offset`, as far as they fit.
    pub fn write(&mut self, offset: usize, mut bytes: &[u8]) {
        for slice in self.slices_mut(offset) {
            let (front, rest) = bytes.split_at(slice.len().min(bytes.len()));
            slice[..front.len()].copy_from_slice(front);
            bytes = rest;
            if bytes.is_empty() {
                break;
            }
        }
    }
}

impl<B: Divisible> Scatter<B> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn buffers(&self) -> impl ExactSizeIterator<Item = &B> {
        self.pieces.iter().map(|piece| &piece.buffer)
    }

    /// The caller must leave each buffer's length as it is.
    pub(crate) fn buffers_mut(&mut self) -> impl Iterator<Item = &mut B> {
        self.pieces.iter_mut().map(|piece| &mut piece.buffer)
    }

    pub fn into_buffers(self) -> impl Iterator<Item = B> {
        self.pieces.into_iter().map(|piece| piece.buffer)
    }

    /// The same run of bytes, and the same cuts, in another type of buffer.
    pub(crate) fn convert<C>(self, convert: impl Fn(B) -> C) -> Scatter<C> {
        let piece = |Piece { buffer, continues }| Piece { buffer: convert(buffer), continues };
        Scatter { pieces: self.pieces.into_iter().map(piece).collect(), len: self.len }
    }

    /// Takes the first `len` bytes.
    ///
    /// # Panics
    /// If there are fewer.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "cannot take {len} bytes of {}", self.len);
        if len == self.len {
            return std::mem::take(self);
        }
        let mut front = Self::default();
        while front.len < len {
            let missing = len - front.len;
            let first = &mut self.pieces[0];
            front.push(if first.buffer.size() > missing {
                Piece {
                    buffer: first.buffer.split_to(missing),
                    continues: std::mem::replace(&mut first.continues, true),
                }
            } else {
                self.pieces.pop_front().expect("just seen")
            });
        }
        self.len -= len;
        front
    }

    /// Drops the first buffer, the last, or both.
    pub fn drop_ends(&mut self, first: bool, last: bool) {
        let ends = [self.pieces.pop_front_if(|_| first), self.pieces.pop_back_if(|_| last)];
        self.len -= ends.iter().flatten().map(|piece| piece.buffer.size()).sum::<usize>();
    }

    pub fn append(&mut self, next: Self) {
        if self.pieces.is_empty() {
            *self = next;
        } else {
            next.pieces.into_iter().for_each(|piece| self.push(piece));
        }
    }

    fn push(&mut self, Piece { buffer, continues }: Piece<B>) {
        self.len += buffer.size();
        let joined = match self.pieces.back_mut() {
            Some(last) if continues => last.buffer.join(buffer),
            _ => Err(buffer),
        };
        if let Err(buffer) = joined {
            self.pieces.push_back(Piece { buffer, continues });
        }
    }
}

impl<B> Default for Scatter<B> {
    fn default() -> Self {
        Self { pieces: VecDeque::new(), len: 0 }
    }
}

impl<B: Divisible> From<B> for Scatter<B> {
    fn from(buffer: B) -> Self {
        Self { len: buffer.size(), pieces: [Piece { buffer, continues: false }].into() }
    }
}

impl<B: Divisible> FromIterator<B> for Scatter<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        let mut scatter = Self::default();
        buffers.into_iter().for_each(|buffer| scatter.push(Piece { buffer, continues: false }));
        scatter
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_put_back_in_order_give_the_original_buffers() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lens: Vec<usize> = (0..random.usize(1..6)).map(|_| random.usize(0..20)).collect();
            let mut memory = Buffer::from(vec![0; lens.iter().sum()]);
            let mut rest: Scatter = lens.iter().map(|&len| memory.split_to(len)).collect();
            let bytes: Vec<u8> = (0..rest.len() as u8).collect();

            let mut whole: Scatter = Scatter::default();
            while !rest.is_empty() {
                let mut cut = rest.split_to(random.usize(..=rest.len()));
                cut.write(0, &bytes[whole.len()..]);
                whole.append(cut);
            }
            whole.append(rest);
            assert_eq!(whole.slices(usize::MAX).collect::<Vec<_>>().concat(), bytes);
            assert_eq!(whole.into_buffers().map(|buffer| buffer.len()).collect::<Vec<_>>(), lens);
        }
    }
}
