//! The documented training loop, with buckets and subgroups, under every harm that `testing::Scenario` can do.

use std::{panic::catch_unwind, time::Duration};

use rankwise::{
    Buckets, Config, ErrorKind, Op, Result, StepStart, Transport, blocking::World, testing::Scenario,
};

const STEPS: u64 = 3;
const SAMPLES: u64 = 12;
/// The second is long enough to be copied by itself.
const TENSORS: [(&str, usize); 2] = [("head", 3), ("body", 33_000)];

/// Only both ends of a tensor are trained, which keeps a debug build quick.
type Weights = [Vec<u64>; 2];

fn first_weights() -> Weights {
    TENSORS.map(|(_, len)| vec![1; len])
}

fn slope(weights: &Weights, step: u64, samples: impl Iterator<Item = u64>) -> u64 {
    let scale = weights[0][0] ^ weights[1][32_999];
    samples.fold(0, |sum: u64, sample| sum.wrapping_add((scale ^ step).wrapping_mul(sample * sample + 1)))
}

fn descend(weights: &mut Weights, slopes: [u64; 2]) {
    for (tensor, slope) in weights.iter_mut().zip(slopes) {
        for at in [0, tensor.len() - 1] {
            tensor[at] = tensor[at].wrapping_mul(31).wrapping_add(slope);
        }
    }
}

/// What any number of ranks must arrive at, worked out with no world.
fn expected() -> Weights {
    let mut weights = first_weights();
    for step in 0..STEPS {
        let slope = slope(&weights, step, 0..SAMPLES);
        descend(&mut weights, [slope, slope.wrapping_mul(2)]);
    }
    weights
}

struct Groups {
    pair: World,
    gradients: Buckets<u64>,
}

fn take_step(world: &mut World, groups: &mut Option<Groups>, step: u64, weights: &mut Weights) -> Result<()> {
    let Groups { pair, gradients } = match groups {
        Some(groups) => groups,
        None => groups.insert(Groups {
            pair: world.split(world.rank() / 2, 0)?,
            gradients: world.register_buckets(&TENSORS, Op::Sum, 0)?,
        }),
    };
    let ours = slope(weights, step, (world.rank() as u64..SAMPLES).step_by(world.size()));
    let of_pair = pair.allreduce_one(ours, Op::Sum)?;
    for ((name, _), factor) in TENSORS.into_iter().zip(1..) {
        gradients.get_mut(name)?[0] = if pair.rank() == 0 { of_pair.wrapping_mul(factor) } else { 0 };
        world.mark_ready(gradients, name)?;
    }
    world.finish_buckets(gradients)?;
    // A death here leaves the other pair a step ahead.
    pair.send_recv(&[0], pair.size() - 1 - pair.rank(), &mut [0], pair.size() - 1 - pair.rank(), 0)?;
    descend(weights, [gradients.get("head")?[0], gradients.get("body")?[0]]);
    Ok(())
}

#[derive(Clone, Debug, PartialEq)]
struct Trained {
    is_right: bool,
    members: Vec<usize>,
    failed_steps: usize,
}

/// `before_step` returns whether to go on.
fn train_with(mut world: World, before_step: impl Fn(&World, u64) -> bool) -> Option<Trained> {
    let (mut step, mut weights, mut groups, mut failed_steps) = (0, first_weights(), None, 0);
    if world.is_newcomer() {
        // Neither counts, although the step is ahead.
        (step, weights[0][0]) = (2 * (world.rank() as u64 % 2), 77);
    }
    loop {
        match world.begin_step(&mut step, &mut weights).unwrap() {
            StepStart::SameWorld => {}
            StepStart::NewWorld => groups = None,
            StepStart::Left => return None,
        }
        if step == STEPS {
            break;
        }
        if !before_step(&world, step) {
            return None;
        }
        match take_step(&mut world, &mut groups, step, &mut weights) {
            Ok(()) => step += 1,
            Err(error) if error.is_recoverable() => failed_steps += 1,
            Err(error) => panic!("{error:?}"),
        }
    }
    let members = (0..world.size()).map(|rank| world.job_rank(rank)).collect();
    Some(Trained { is_right: weights == expected(), members, failed_steps })
}

fn train(world: World) -> Trained {
    train_with(world, |_, _| true).unwrap()
}

/// Checks that those with a result have the right weights, and know each other as the members. Returns them.
#[track_caller]
fn finishers(results: &[Option<Trained>]) -> Vec<usize> {
    let ranks = Vec::from_iter((0..results.len()).filter(|&rank| results[rank].is_some()));
    assert!(results.iter().flatten().all(|result| result.is_right && result.members == ranks), "{results:?}");
    ranks
}

#[test]
fn loop_survives_a_death_at_every_call() {
    for transport in [Transport::Auto, Transport::Tcp] {
        let mut sizes = Vec::new();
        let scenario = Scenario::new(3).config(Config::new().transport(transport));
        let deaths = scenario.run_with_each_death(train, |results| sizes.push(finishers(&results).len()));
        assert!(deaths >= 3 * 7 * STEPS as usize, "{deaths}");
        assert_eq!(sizes, [&[3][..], &vec![2; deaths]].concat());
    }
}

#[test]
fn loop_survives_a_death_at_every_call_while_a_newcomer_joins_and_another_replaces_the_dead() {
    let mut is_first = true;
    Scenario::new(2).newcomer(8).respawn().run_with_each_death(train, |results| {
        let dead = usize::from(!std::mem::take(&mut is_first));
        assert_eq!((finishers(&results).len(), results.len()), (3, 3 + dead));
    });
}

#[test]
fn loop_survives_a_second_death_at_every_call_of_the_recovery() {
    // Call 12 is the first step's last, which rank 2 finishes alone, and so it has the only copy of that step.
    let scenario = Scenario::new(4).kill(3, 12);
    let deaths = scenario.run_with_each_death(train, |results| assert!(finishers(&results).len() >= 2));
    assert!(deaths > 70, "{deaths}");
}

#[test]
fn loop_survives_a_rank_that_hangs_in_the_world_or_in_a_subgroup() {
    std::thread::scope(|scope| {
        for call in [1, 8, 10, 12, 13] {
            scope.spawn(move || {
                let scenario = Scenario::new(4).config(Config::new().timeout(Duration::from_secs(2)));
                assert_eq!(finishers(&scenario.hang(1, call).respawn().run(train)), [0, 2, 3, 4]);
            });
        }
    });
}

#[test]
fn loop_survives_an_early_exit() {
    let results = Scenario::new(3)
        .run(|world| train_with(world, |world, step| (world.job_rank(world.rank()), step) != (0, 1)));
    assert_eq!(finishers(&Vec::from_iter(results.into_iter().flatten())), [1, 2]);
}

#[test]
fn early_exit_with_a_posted_receive_is_no_deadlock() {
    let results = Scenario::new(3).run(|mut world| {
        if world.rank() == 1 {
            drop(world.start_recv([0u8], 0, 0));
            return None;
        }
        let error = world.barrier().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLeft, &[1][..]), "{error}");
        Some(world.shrink().unwrap())
    });
    assert_eq!(results, [Some(vec![1]), None, Some(vec![1])].map(Some));
}

#[test]
fn ranks_that_ask_to_leave_cost_no_step_and_hand_over_to_a_newcomer_first() {
    let results = Scenario::new(2).newcomer(8).run(|world| {
        train_with(world, |world, _| {
            if !world.is_newcomer() {
                world.request_leave();
            }
            true
        })
    });
    assert_eq!(
        results,
        [Some(None), Some(None), Some(Some(Trained { is_right: true, members: vec![2], failed_steps: 0 }))]
    );
}

#[test]
fn rank_that_leaves_after_a_failed_step_closes_without_an_error() {
    let results = Scenario::new(3).run(|mut world| {
        assert_eq!(world.begin_step::<u8>(&mut 0, &mut [[0]]).unwrap(), StepStart::NewWorld);
        match world.rank() {
            0 => return None,
            1 => world.request_leave(),
            _ => {}
        }
        assert!(world.barrier().unwrap_err().is_recoverable());
        let start = world.begin_step::<u8>(&mut 0, &mut [[0]]).unwrap();
        Some((start, world.close().is_ok()))
    });
    assert_eq!(results[1..], [StepStart::Left, StepStart::NewWorld].map(|start| Some(Some((start, true)))));
}

#[test]
fn source_that_dies_in_mid_copy_leaves_an_older_state_or_a_clear_error_and_never_half_of_one() {
    let sync = |mut world: World| -> Result<(u64, Vec<u8>)> {
        let mut step = if world.rank() == 0 { 8 } else { 7 };
        let mut state = [(); 3].map(|()| vec![step as u8; 300_000]);
        while let Err(error) = world.sync_state(&mut step, &mut state) {
            if !error.is_recoverable() {
                return Err(error);
            }
            world.shrink()?;
        }
        assert!(state.iter().all(|slice| *slice == state[0]));
        Ok((step, vec![state[0][0], state[0][299_999]]))
    };
    // Call 1 compares the steps, and each copy of three slices takes three more.
    for (call, step) in [(1, 7), (3, 7), (4, 7), (5, 8), (7, 8)] {
        let results = Scenario::new(3).kill(0, call).run(sync);
        let states = Vec::from_iter(results.into_iter().flatten().map(Result::unwrap));
        assert_eq!(states, vec![(step, vec![step as u8; 2]); 2], "call {call}");
    }
    let error = Scenario::new(2).kill(0, 3).run(sync).remove(1).unwrap().unwrap_err();
    assert!(error.kind() == ErrorKind::Aborted && error.to_string().contains("no whole copy"), "{error}");
}

#[test]
fn begin_step_refuses_steps_that_differ_and_gives_the_cause_where_it_cannot_shrink() {
    let errors = rankwise::testing::run(2, |mut world| {
        assert_eq!(world.begin_step::<u8>(&mut 0, &mut [[0]]).unwrap(), StepStart::NewWorld);
        assert_eq!(world.begin_step::<u8>(&mut 0, &mut [[0]]).unwrap(), StepStart::SameWorld);
        world.begin_step::<u8>(&mut (world.rank() as u64), &mut [[0]]).unwrap_err()
    });
    assert!(
        errors
            .iter()
            .all(|error| error.kind() == ErrorKind::Mismatch && error.to_string().contains("step 1"))
    );

    let errors = rankwise::testing::run(2, |mut world| {
        (world.rank() == 0).then(|| world.begin_step::<u8>(&mut 0, &mut [[0]]).unwrap_err().kind())
    });
    assert_eq!(errors, [Some(ErrorKind::RankLeft), None]);
    let errors =
        Scenario::new(2).min_ranks(2).kill(1, 1).run(|mut world| world.begin_step::<u8>(&mut 0, &mut [[0]]));
    assert!(errors[0].clone().unwrap().unwrap_err().to_string().contains("only 1 of 2 ranks are left"));
}

#[test]
fn scenario_finds_a_loop_that_is_wrong_and_names_the_death() {
    let message = |run: fn()| *catch_unwind(run).unwrap_err().downcast::<String>().unwrap();
    let wrong = message(|| {
        // It does not repeat the step that has failed.
        let count =
            |mut world: World| (0..3).filter(|_| world.barrier().is_ok() || world.shrink().is_err()).count();
        Scenario::new(2).run_with_each_death(count, |counts| {
            assert!(counts.iter().flatten().all(|&count| count == 3), "lost a step")
        });
    });
    assert_eq!(wrong, "with rank 0 killed at its call 1: lost a step");
    let unreached = message(|| drop(Scenario::new(2).kill(1, 2).run(|mut world| world.barrier())));
    assert_eq!(unreached, "rank 1 never came to its call 2");
}
