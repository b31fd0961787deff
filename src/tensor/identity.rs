//! Tells whether two tensors are one, without reading them.

use super::{Bytes, Source, Tensor};
use std::{ptr, sync::Arc};

impl Tensor {
    /// Whether one is a clone of the other. Tensors that only have equal values are not.
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        let same = |a: &Bytes, b: &Bytes| ptr::eq::<[u8]>(&**a, &**b);
        (self.rows, self.cols, self.dtype) == (other.rows, other.cols, other.dtype)
            && match (&self.source, &other.source) {
                (Source::Stored(a), Source::Stored(b)) => same(a, b),
                (Source::Converted(a, ..), Source::Converted(b, ..)) => Arc::ptr_eq(a, b),
                (Source::Derived { recipe: a, first: i }, Source::Derived { recipe: b, first: j }) => Arc::ptr_eq(a, b) && i == j,
                (Source::Transposed { bytes: a, first: i, .. }, Source::Transposed { bytes: b, first: j, .. })
                | (Source::Grouped { integers: a, first: i, .. }, Source::Grouped { integers: b, first: j, .. }) => {
                    same(a, b) && i == j
                }
                _ => false,
            }
    }
}
