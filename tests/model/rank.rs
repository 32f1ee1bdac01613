//! One rank's part of a program.

use std::{collections::BTreeMap, thread::sleep, time::Duration};

use rankwise::ErrorKind;

use crate::{
    api::{RUNTIME, Started, World, call, new_world, plain, started_world},
    collectives::{buckets, run as collective},
    messages::{rank_in, recv, recv_any, send, send_recv},
    program::{Division, Entry, Exit, Program, RECEIVE, Step, typed},
    values::data,
};

struct Rank<'a> {
    rank: usize,
    members: &'a [Vec<usize>],
    /// Those that this rank is in, by their number in the program.
    worlds: BTreeMap<usize, World>,
    started: BTreeMap<usize, Started>,
}

/// Says which step was under way when this rank panicked.
struct Context<'a>(usize, usize, &'a Step);

impl Drop for Context<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("rank {} failed in step {}: {:?}", self.0, self.1, self.2);
        }
    }
}

pub fn run(program: &Program, rank: usize) {
    let world = match program.is_async[rank] {
        true => World::Async(RUNTIME.block_on(rankwise::World::init()).unwrap()),
        false => World::Blocking(rankwise::blocking::World::init().unwrap()),
    };
    let mut this = Rank { rank, members: &program.worlds, worlds: BTreeMap::new(), started: BTreeMap::new() };
    this.enter(0, world);
    for (index, step) in program.steps.iter().enumerate() {
        let _context = Context(rank, index, step);
        match *step {
            Step::Exit { rank: leaver, how } if leaver == rank => return this.exit(how),
            _ => this.take(step),
        }
    }
    unreachable!("every rank has an exit");
}

fn key(entry: Entry) -> String {
    entry.id.to_string()
}

fn value(entry: Entry) -> Vec<u8> {
    data(entry.id * 8, entry.len)
}

#[track_caller]
fn assert_left(error: &rankwise::Error, leaver: usize) {
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLeft, &[leaver][..]), "{error}");
}

impl<'a> Rank<'a> {
    fn world(&mut self, number: usize) -> (&mut World, &'a [usize]) {
        (self.worlds.get_mut(&number).unwrap(), &self.members[number])
    }

    fn enter(&mut self, number: usize, world: World) {
        let (members, new) = (&self.members[number], &world);
        assert_eq!(plain!(new.rank()), rank_in(members, self.rank));
        assert_eq!(&Vec::from_iter((0..plain!(new.size())).map(|rank| plain!(new.job_rank(rank)))), members);
        self.worlds.insert(number, world);
    }

    fn keep(&mut self, id: usize, started: Option<Started>) {
        self.started.extend(started.map(|started| (id, started)));
    }

    fn take(&mut self, step: &Step) {
        let own = self.rank;
        match *step {
            Step::Collective { world, call, ref started } if self.worlds.contains_key(&world) => {
                let started =
                    typed!(call.element, collective(self.world(world).0, call, started.contains(&own)));
                self.keep(call.id, started);
            }
            Step::Buckets { world, call } if self.worlds.contains_key(&world) => {
                typed!(call.element, buckets(self.world(world).0, call));
            }
            Step::Divide { world, how: Division::SplitOptional, ref into }
                if self.worlds.contains_key(&world) =>
            {
                let key = self.members[into[0]].iter().position(|&member| member == own);
                let started = (into[0] + own) % 2 == 1;
                let child = self.world(world).0.split_optional(key.map(|_| 0), key.unwrap_or(0), started);
                assert_eq!(child.is_some(), key.is_some());
                if let Some(child) = child {
                    self.enter(into[0], child);
                }
            }
            Step::Divide { world, how, ref into } if self.worlds.contains_key(&world) => {
                let number = *into.iter().find(|&&number| self.members[number].contains(&own)).unwrap();
                let key = rank_in(&self.members[number], own);
                let parent = self.world(world).0;
                let child = match how {
                    _ if (number + own) % 2 == 1 => match how {
                        Division::Split | Division::SplitOptional => {
                            started_world!(parent.start_split(number, key))
                        }
                        Division::Duplicate => started_world!(parent.start_duplicate()),
                        Division::ByHost => started_world!(parent.start_split_by_host()),
                    },
                    Division::Split | Division::SplitOptional => new_world!(parent.split(number, key)),
                    Division::Duplicate => new_world!(parent.duplicate()),
                    Division::ByHost => new_world!(parent.split_by_host()),
                };
                self.enter(number, child);
            }
            Step::Send { message, started } if message.from == own => {
                let (world, members) = self.world(message.world);
                let started = typed!(message.element, send(world, members, message, started));
                self.keep(message.id, started);
            }
            Step::Recv { message, how } if message.to == own => {
                let (world, members) = self.world(message.world);
                let started = typed!(message.element, recv(world, members, message, how));
                self.keep(message.id + RECEIVE, started);
            }
            Step::Ring(ref messages) if self.worlds.contains_key(&messages[0].world) => {
                let sent = *messages.iter().find(|message| message.from == own).unwrap();
                let received = *messages.iter().find(|message| message.to == own).unwrap();
                let (world, members) = self.world(sent.world);
                typed!(sent.element, send_recv(world, members, sent, received));
            }
            Step::RecvAny(ref messages) if messages[0].to == own => {
                let (world, members) = self.world(messages[0].world);
                typed!(messages[0].element, recv_any(world, members, messages.clone()));
            }
            Step::Wait { rank, id, how } if rank == own => self.started.remove(&id).unwrap()(how),
            Step::Sleep { rank, millis } if rank == own => sleep(Duration::from_millis(millis)),
            _ => self.take_in_first_world(step),
        }
    }

    fn take_in_first_world(&mut self, step: &Step) {
        let (own, world) = (self.rank, self.world(0).0);
        match *step {
            Step::Put(entry) if entry.owner == own => call!(world.put(&key(entry), &value(entry))).unwrap(),
            Step::Get { rank, entry } if rank == own => {
                assert!(call!(world.get(entry.owner, &key(entry))).unwrap() == value(entry));
            }
            Step::Fence { ref collecting, ref known } if collecting.contains(&own) => {
                let all = call!(world.fence_and_collect(crate::TIMEOUT)).unwrap();
                assert!(known.iter().all(|&entry| all[entry.owner][&key(entry)] == value(entry)));
            }
            Step::Fence { .. } => call!(world.fence(crate::TIMEOUT)).unwrap(),
            Step::AwaitExit { rank, leaver } if rank == own => {
                let error = call!(world.get(leaver, "never put")).unwrap_err();
                assert_left(&error, leaver);
            }
            Step::Miss { leaver } => {
                // The failure breaks the world for all, so it waits until all are done. By then a faster
                // rank's barrier may have failed, and a `get` gives that error.
                call!(world.put("done", &[])).unwrap();
                for rank in (0..plain!(world.size())).filter(|&rank| rank != leaver) {
                    if let Err(error) = call!(world.get(rank, "done")) {
                        assert_left(&error, leaver);
                    }
                }
                let error = call!(world.barrier()).unwrap_err();
                assert_left(&error, leaver);
            }
            _ => {}
        }
    }

    fn exit(self, how: Exit) {
        assert!(self.started.is_empty(), "every started call is checked");
        match how {
            Exit::Close => {
                for world in self.worlds.into_values() {
                    call!(world.close()).unwrap();
                }
            }
            Exit::Drop => {
                drop(self.worlds);
                // The process outlives its worlds, as it does not after a return.
                sleep(Duration::from_millis(30));
            }
            Exit::Return => {}
        }
    }
}
