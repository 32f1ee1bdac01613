//! Finds the cycles in a wait-for graph, in time linear in its edges.

use super::work::step;
use crate::ordered::Map;

/// What one node of the graph waits for.
pub(super) struct Edges<N> {
    pub on: Vec<N>,
    /// Whether any one of them can end the wait. Otherwise it takes all of them.
    pub any: bool,
}

/// The nodes that can never go on, less those that only wait behind them, in order. A node that is not in `graph` can
/// go on.
pub(super) fn cycles<N: Copy + Ord>(graph: &Map<N, Edges<N>>) -> Vec<N> {
    let mut waiters: Map<N, Vec<N>> = Map::default();
    for (&node, edges) in graph.iter() {
        for &target in &edges.on {
            step();
            waiters.get_or_default(target).push(node);
        }
    }
    let waiters_of = |node: N| waiters.get(&node).map_or(&[][..], Vec::as_slice);

    let needed = |edges: &Edges<N>| if edges.any { edges.on.len().min(1) } else { edges.on.len() };
    let counts =
        waiters.keys().chain(graph.keys()).map(|&node| (node, graph.get(&node).map_or(0, needed))).collect();
    let stuck = peel(counts, waiters_of);

    let stuck_waiters =
        |node| waiters_of(node).iter().filter(|waiter| stuck.binary_search(waiter).is_ok()).count();
    peel(stuck.iter().map(|&node| (node, stuck_waiters(node))).collect(), |node| &graph[&node].on)
}

/// Removes each node whose count is 0, which takes 1 from the counts of its `next` nodes. Returns the rest, in order.
fn peel<'a, N: Copy + Ord + 'a>(mut counts: Map<N, usize>, next: impl Fn(N) -> &'a [N]) -> Vec<N> {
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
    counts.iter().filter(|(_, count)| **count > 0).map(|(&node, _)| node).collect()
}
