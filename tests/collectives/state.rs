//! `sync_state`, while no rank dies.

use rankwise::ErrorKind::Mismatch;

use crate::{
    job::{assert_fails, on_ranks},
    model::data,
};

#[test]
fn only_the_ranks_that_are_behind_get_the_state_of_the_first_that_came_furthest() {
    // Small slices fill more than one pack, between large ones.
    let lens = [&[3, 0, 100_000, 1][..], &[30_000; 20], &[70_001, 5]].concat();
    on_ranks(&[1, 2, 5], move |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let own = |rank: usize| {
            Vec::from_iter(lens.iter().zip(0..).map(|(&len, at)| data::<f32>(rank + 7 * at, len)))
        };
        let states = Vec::from_iter((0..size).map(own));
        for steps in [[4, 4, 4, 4, 4], [3, 4, 3, 4, 4], [0, 1, 2, 9, 2], [1, 1, 1, 1, 0]] {
            let furthest = *steps[..size].iter().max().unwrap();
            let source = steps.iter().position(|&step| step == furthest).unwrap();
            let (mut step, mut state) = (steps[rank], states[rank].clone());
            world.sync_state(&mut step, &mut state).unwrap();
            assert_eq!(step, furthest);
            assert!(state == states[if steps[rank] == furthest { rank } else { source }], "{steps:?}");
        }
        let mut step = rank as u64;
        world.sync_state::<u8>(&mut step, &mut [[0; 0]; 0]).unwrap();
        assert_eq!(step, size as u64 - 1);
    });
}

#[test]
fn slices_of_other_lengths_are_a_mismatch_even_between_level_ranks() {
    on_ranks(&[3], |mut world| {
        assert_fails(&mut world, (Mismatch, &[1], &["sync_state(u8 × 5) with counts 3 and 2"]), |world| {
            let first = if world.rank() == 1 { 3 } else { 2 };
            world.sync_state(&mut 0, &mut [vec![0u8; first], vec![0; 5 - first]])
        });
    });
}
