//! Finds the cycles in a wait-for graph, in time linear in its edges.

use std::collections::{BTreeMap, BTreeSet};

use super::work::step;

/// What one node of the graph waits for.
pub(super) struct Edges<N> {
    pub on: Vec<N>,
    /// Whether any one of them can end the wait. Otherwise it takes all of them.
    pub any: bool,
}

/// The nodes that can never go on, less those that only wait behind them. A node that is not in `graph` can go on.
pub(super) fn cycles<N: Copy + Ord>(graph: &BTreeMap<N, Edges<N>>) -> BTreeSet<N> {
    let mut waiters: BTreeMap<N, Vec<N>> = BTreeMap::new();
    for (&node, edges) in graph {
        for &target in &edges.on {
            step();
            waiters.entry(target).or_default().push(node);
        }
    }
    let waiters_of = |node: N| waiters.get(&node).map_or(&[][..], Vec::as_slice);

    let needed = |edges: &Edges<N>| if edges.any { edges.on.len().min(1) } else { edges.on.len() };
    let mut counts: BTreeMap<N, usize> = waiters.keys().map(|&node| (node, 0)).collect();
    counts.extend(graph.iter().map(|(&node, edges)| (node, needed(edges))));
    let stuck = peel(counts, waiters_of);

    let stuck_waiters = |node| waiters_of(node).iter().filter(|waiter| stuck.contains(waiter)).count();
    peel(stuck.iter().map(|&node| (node, stuck_waiters(node))).collect(), |node| &graph[&node].on)
}

/// Removes each node whose count is 0, which takes 1 from the counts of its `next` nodes. Returns those that remain.
fn peel<'a, N: Copy + Ord + 'a>(mut counts: BTreeMap<N, usize>, next: impl Fn(N) -> &'a [N]) -> BTreeSet<N> {
    let mut removed: Vec<N> =
        counts.iter().filter(|(_, count)| **count == 0).map(|(&node, _)| node).collect();
    while let Some(node) = removed.pop() {
        for other in next(node) {
            step();
            if let Some(count @ 1..) = counts.get_mut(other) {
                *count -= 1;
                if *count == 0 {
                    removed.push(*other);
                }
            }
        }
    }
    counts.into_iter().filter(|(_, count)| *count > 0).map(|(node, _)| node).collect()
}
