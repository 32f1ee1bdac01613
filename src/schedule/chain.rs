//! Pipelined chain broadcast, over hosts.
//!
//! Each segment goes from the root's host to the next, and so on. The rank that receives it for a host passes it
//! on, and shares it with the other ranks there. Segment `s` leaves the host at distance `d` in step `s + d × lag`,
//! so the root need not wait for the signature exchange, nor a host for more than the segment itself.
//!
//! Cost: each byte enters and leaves each host once, and a host sends to one other. The last host is done `h − 1`
//! delays and `h − 2` segments after the root. Any `h` from 2.

use super::{
    broadcast::Broadcast,
    step::{Algorithm, Step},
};

pub(crate) struct Chain<'a>(pub Broadcast<'a>);

impl Algorithm for Chain<'_> {
    fn steps(&self) -> usize {
        let Self(call @ Broadcast { hosts, lag, .. }) = self;
        call.segments() + (hosts.count() - 2 + usize::from(hosts.any_has_several())) * lag
    }

    fn window(&self) -> usize {
        self.0.lag
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let (call, distance) = (&self.0, self.0.distance());
        if let Some((number, segment)) = call.after(distance, index) {
            if call.proxy(distance, number) == call.rank && distance + 1 < call.hosts.count() {
                step.send(call.proxy(distance + 1, number), segment);
            }
            call.share_within_host(number, segment, step);
        }
        if distance > 0
            && let Some((number, segment)) = call.after(distance - 1, index)
            && call.proxy(distance, number) == call.rank
        {
            step.receive(call.proxy(distance - 1, number), segment);
        }
    }
}
