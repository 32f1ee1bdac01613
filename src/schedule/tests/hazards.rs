//! Checks that steps which may run at the same time share no memory that either writes.
//!
//! Each link keeps its frames in the order of their steps. So without such hazards, every order in which the window
//! may run computes the same as one step at a time.

use crate::schedule::{
    plan::Plan,
    step::{Buffer, Source, Span, Step},
};

pub fn overlap(one: Span, other: Span) -> bool {
    one.buffer == other.buffer && one.start.max(other.start) < one.range().end.min(other.range().end)
}

/// What a step reads, and what it writes.
fn accesses(step: &Step) -> [Vec<Span>; 2] {
    let local = step
        .sources
        .iter()
        .filter_map(|source| if let Source::Local(span) = source { Some(*span) } else { None });
    let reads = step.sends.iter().map(|send| send.from).chain(local).chain(step.copy.map(|(from, _)| from));
    let received = step.receives.iter().filter_map(|receive| receive.into);
    let writes = received.chain(step.copy.map(|(_, into)| into)).chain(step.fold.map(|fold| fold.into));
    let mut reads = Vec::from_iter(reads.filter(|span| span.len > 0 && span.buffer != Buffer::Input));
    reads.dedup();
    [reads, writes.filter(|span| span.len > 0).collect()]
}

pub fn check(plan: &Plan<'_>) {
    if plan.window > 1 {
        check_steps(plan.steps, |index, step| plan.write(index, step));
    }
}

fn check_steps(count: usize, write: impl Fn(usize, &mut Step)) {
    let (mut earlier, mut step) = (Vec::<[Vec<Span>; 2]>::new(), Step::default());
    let meet = |ours: &[Span], theirs: &[Span]| {
        ours.iter().any(|&one| theirs.iter().any(|&other| overlap(one, other)))
    };
    for index in 0..count {
        write(index, &mut step);
        assert!(step.after <= index, "step {index} depends on itself");
        let [reads, writes] = accesses(&step);
        for (other, [their_reads, their_writes]) in earlier.iter().enumerate().skip(step.after) {
            let hazard =
                meet(&reads, their_writes) || meet(&writes, their_reads) || meet(&writes, their_writes);
            assert!(!hazard, "step {index} needs step {other}, but does not depend on it");
        }
        earlier.push([reads, writes]);
    }
}

#[test]
#[should_panic = "does not depend on it"]
fn a_step_that_may_start_one_step_too_soon_is_caught() {
    let selectors = super::selectors(2, 1, super::TINY);
    let plan = selectors[0].plan(&crate::schedule::Collective::Allreduce { len: 200, widths: super::PLAIN });
    check_steps(plan.steps, |index, step| {
        plan.write(index, step);
        step.after = step.after.saturating_sub(1);
    });
}
