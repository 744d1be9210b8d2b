//! Batches that are bounded both in count and in bytes.

/// Draws from `items` until it has `max_count` of them or `max_bytes`, or they run out.
/// An item that is larger than `max_bytes` still makes a batch.
pub fn fill<T>(
    items: impl IntoIterator<Item = T>,
    max_count: usize,
    max_bytes: usize,
    size: impl Fn(&T) -> usize,
) -> Vec<T> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for item in items {
        bytes += size(&item);
        batch.push(item);
        if batch.len() >= max_count || bytes >= max_bytes {
            break;
        }
    }
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_keep_their_bounds_and_drop_nothing() {
        let mut sizes = [1, 1, 1, 1, 99, 6, 6, 2].into_iter();
        let batches: Vec<_> = (0..5).map(|_| fill(&mut sizes, 3, 10, |size| *size)).collect();
        assert_eq!(batches, [vec![1, 1, 1], vec![1, 99], vec![6, 6], vec![2], vec![]]);
    }
}
