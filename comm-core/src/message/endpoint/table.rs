//! Storage whose ids take four bytes, even inside an `Option`.
//!
//! A program may have a million messages pending, so the size of their records matters. A table
//! reuses its free places, so a call in a steady state allocates nothing.

use std::cmp::Ordering;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use slab::Slab;

/// A rank or an index, in four bytes. The stored number is the value plus 1, so that
/// `Option<Small>` can use 0 for `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Small(NonZeroU32);

impl Small {
    #[inline]
    pub fn new(value: usize) -> Self {
        let stored = u32::try_from(value + 1).ok().and_then(NonZeroU32::new);
        Self(stored.expect("memory runs out long before there are 2^32 ranks or requests"))
    }

    #[inline]
    pub fn get(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// The index of a `T` in its [`Table`]. Once a value is removed, another value may get its id.
pub(crate) struct Id<T>(Small, PhantomData<fn() -> T>);

impl<T> Id<T> {
    #[inline]
    fn new(index: usize) -> Self {
        Self(Small::new(index), PhantomData)
    }

    /// The id as a number that is never 0.
    pub fn to_bits(self) -> u32 {
        self.0.0.get()
    }

    /// The inverse of [`to_bits`](Self::to_bits), which gives `None` for 0.
    pub fn from_bits(bits: u32) -> Option<Self> {
        Some(Self(Small(NonZeroU32::new(bits)?), PhantomData))
    }
}

// These traits are not derived, since a derive would require `T` to implement them too.
impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Id<T> {}

impl<T> PartialOrd for Id<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Id<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

/// Values of `T`, under ids of the type `Id<K>`.
pub(super) struct Table<T, K = T>(Slab<T>, PhantomData<fn() -> K>);

impl<T, K> Table<T, K> {
    pub fn new() -> Self {
        Self(Slab::new(), PhantomData)
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id<K> {
        Id::new(self.0.insert(value))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id<K>) -> T {
        self.0.remove(id.0.get())
    }

    #[inline]
    pub fn get(&self, id: Id<K>) -> Option<&T> {
        self.0.get(id.0.get())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All values, in the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = (Id<K>, &T)> {
        self.0.iter().map(|(index, value)| (Id::new(index), value))
    }

    pub fn reserve(&mut self, additional: usize) {
        self.0.reserve(additional);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<T, K> Index<Id<K>> for Table<T, K> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<K>) -> &T {
        &self.0[id.0.get()]
    }
}

impl<T, K> IndexMut<Id<K>> for Table<T, K> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<K>) -> &mut T {
        &mut self.0[id.0.get()]
    }
}
