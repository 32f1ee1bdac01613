//! Scatter and allgather broadcast, after van de Geijn, pipelined and over hosts.
//!
//! The root deals its segments out to the other hosts in turn, and each passes those that it is dealt to the rest.
//! The root's host takes no part in the second hop, so it sends no more than in a chain.
//!
//! Cost: each byte enters each host once; the root sends `n` bytes and another host `n(h − 2)/(h − 1)`, each to all
//! the others. Two delays and `h − 2` segments pass after the root is done. Any `h` from 2.

use super::{
    broadcast::Broadcast,
    step::{Algorithm, Step, others},
};

pub(crate) struct ScatterAllgather<'a>(pub Broadcast<'a>);

impl Algorithm for ScatterAllgather<'_> {
    fn steps(&self) -> usize {
        self.0.segments() + (1 + usize::from(self.0.hosts.any_has_several())) * self.0.lag
    }

    fn window(&self) -> usize {
        self.0.lag
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let (call, distance, receivers) = (&self.0, self.0.distance(), self.0.hosts.count() - 1);
        // Proxies change with each deal, so that what a host is dealt spreads over all its ranks.
        let proxy = |distance, number: usize| call.proxy(distance, number / receivers);
        let dealt = |number: usize| 1 + number % receivers;
        if let Some((number, segment)) = call.after(0, index) {
            if call.rank == call.root {
                step.send(proxy(dealt(number), number), segment);
            } else if call.rank == proxy(dealt(number), number) {
                step.receive(call.root, segment);
            }
        }
        if let Some((number, segment)) = call.after(1, index)
            && distance > 0
            && call.rank == proxy(distance, number)
        {
            if distance == dealt(number) {
                for other in others(distance - 1, receivers) {
                    step.send(proxy(other + 1, number), segment);
                }
            } else {
                step.receive(proxy(dealt(number), number), segment);
            }
        }
        if let Some((number, segment)) = call.after(2, index) {
            call.share_within_host(number / receivers, segment, step);
        }
    }
}
