//! Checks of a call's arguments. Each error is the sentence that every rank will see.

use crate::Element;

pub(super) type Checked<T = ()> = Result<T, String>;

#[inline]
pub(super) fn rank(role: &str, rank: usize, size: usize) -> Checked {
    if rank < size {
        Ok(())
    } else {
        Err(format!("the {role} is {rank}, but the world has ranks 0 to {}", size - 1))
    }
}

#[inline]
pub(super) fn length(buffer: &str, len: usize, needed: usize) -> Checked {
    if len == needed {
        Ok(())
    } else {
        Err(format!("the {buffer} has {len} elements, but it must have {needed}"))
    }
}

pub(super) fn slices(list: &str, count: usize, size: usize) -> Checked {
    if count == size { Ok(()) } else { Err(format!("the {list} has {count} slices for {size} ranks")) }
}

/// The length of one of `size` equal blocks.
#[inline]
pub(super) fn share(len: usize, size: usize) -> Checked<usize> {
    if len.is_multiple_of(size) {
        Ok(len / size)
    } else {
        Err(format!("{len} elements do not divide evenly among {size} ranks"))
    }
}

/// Checks that `counts` divide `buffer` among the ranks, and lays them out.
#[inline]
pub(super) fn divide<T>(
    buffer: &[T],
    name: &str,
    counts: &[usize],
    size: usize,
    starts: &mut Vec<usize>,
) -> Checked {
    if counts.len() != size {
        return Err(format!("there are {} counts for {size} ranks", counts.len()));
    }
    length(name, buffer.len(), lay_out::<T>(counts, starts)?)
}

/// Writes where each block starts, in bytes, and then the end. Returns the total in elements.
#[inline]
pub(super) fn lay_out<T>(counts: &[usize], starts: &mut Vec<usize>) -> Checked<usize> {
    starts.clear();
    starts.push(0);
    let mut end = 0usize;
    for count in counts {
        let next = count.checked_mul(size_of::<T>()).and_then(|bytes| end.checked_add(bytes));
        end = next.ok_or("the counts add up to more than any buffer can hold")?;
        starts.push(end);
    }
    Ok(end / size_of::<T>())
}

/// A buffer for a result, whose length may come from peers.
pub(super) fn allocate<T: Element>(len: usize) -> Checked<Vec<T>> {
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(len)
        .map_err(|_| format!("there is no memory for a result of {len} elements"))?;
    buffer.resize(len, T::default());
    Ok(buffer)
}
