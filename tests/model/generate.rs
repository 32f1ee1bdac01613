//! Draws a program from a seed.
//!
//! No program can deadlock, because a step waits only for earlier steps, or for the same one on other ranks. The one
//! exception is a `send` beyond the eager limit, whose receives come directly after it.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::program::*;

/// What `send` promises to take without waiting, and what each message counts for besides its data.
const EAGER_LIMIT: usize = 256 << 10;
const OVERHEAD: usize = 64;

pub fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let size = rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7]).unwrap();
    let mut generator = Generator {
        program: Program {
            is_async: (0..size).map(|_| rng.bool()).collect(),
            worlds: vec![(0..size).collect()],
            steps: Vec::new(),
        },
        rng,
        ids: 0,
        unreceived: Vec::new(),
        unsent: Vec::new(),
        started_sends: Vec::new(),
        ready: Vec::new(),
        charged: BTreeMap::new(),
        entries: Vec::new(),
        leaver: None,
    };
    for _ in 0..60 {
        generator.anything();
    }
    if size > 1 && !seed.is_multiple_of(3) {
        generator.early_exit();
    }
    generator.end();
    generator.program
}

struct Generator {
    program: Program,
    rng: Rng,
    ids: usize,
    /// Messages that have a send and no receive yet, oldest first; and the reverse.
    unreceived: Vec<Message>,
    unsent: Vec<Message>,
    /// The ids of those in `unreceived` whose send was started.
    started_sends: Vec<usize>,
    /// The rank and id of each started call that needs no further step to finish.
    ready: Vec<(usize, usize)>,
    /// By world, sender and receiver: the most that can count against the eager limit.
    charged: BTreeMap<(usize, usize, usize), usize>,
    entries: Vec<Entry>,
    leaver: Option<usize>,
}

fn link(message: &Message) -> (usize, usize, usize) {
    (message.world, message.from, message.to)
}

fn cost(message: &Message) -> usize {
    message.len * message.element.size() + OVERHEAD
}

/// Removes the oldest of `messages` with the link and the tag of `like`, since those match in order.
fn take_oldest(messages: &mut Vec<Message>, like: &Message) -> Option<Message> {
    let at = messages.iter().position(|other| (link(other), other.tag) == (link(like), like.tag))?;
    Some(messages.remove(at))
}

impl Generator {
    fn anything(&mut self) {
        let world = self.rng.usize(..self.program.worlds.len());
        let is_whole = self.present(world).len() == self.program.worlds[world].len();
        if self.present(world).is_empty() {
            return;
        }
        match self.rng.u8(..40) {
            0..14 if is_whole => self.collective(world),
            14 if is_whole => {
                let call = self.call(world);
                self.push(Step::Buckets { world, call });
            }
            15 if is_whole && self.program.worlds.len() < 6 => self.divide(world),
            16 if is_whole => self.ring(world),
            17 | 18 if is_whole => self.refund(world),
            19 => self.fan_in(world),
            20 => self.burst(world),
            21 | 22 => self.store(),
            23 => {
                let (rank, millis) = (self.member(world), self.rng.u64(1..20));
                self.push(Step::Sleep { rank, millis });
            }
            24..28 => self.wait_for_one(),
            28..33 => self.match_one(),
            33..35 => {
                let message = self.message(world);
                self.post_receive(message);
            }
            _ => {
                let message = self.message(world);
                self.send(message);
            }
        }
    }

    fn push(&mut self, step: Step) {
        self.program.steps.push(step);
    }

    fn id(&mut self) -> usize {
        self.ids += 1;
        self.ids
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn present(&self, world: usize) -> Vec<usize> {
        self.program.worlds[world].iter().copied().filter(|&rank| Some(rank) != self.leaver).collect()
    }

    fn member(&mut self, world: usize) -> usize {
        self.pick(&self.present(world))
    }

    fn some_members(&mut self, world: usize) -> Vec<usize> {
        self.present(world).into_iter().filter(|_| self.rng.bool()).collect()
    }

    fn call(&mut self, world: usize) -> Collective {
        let (kind, size) = (self.pick(Kind::ALL), self.program.worlds[world].len());
        let element = match kind {
            Kind::ReduceScatterToF32 | Kind::ReduceScattervToF32 => Type::Bf16,
            _ => self.pick(Type::ALL),
        };
        let len = match self.rng.u8(..24) {
            0 => self.rng.usize(..160_000 / size),
            1..5 => self.rng.usize(..5000),
            5..10 => self.rng.usize(..3),
            _ => self.rng.usize(..200),
        };
        let (op, root) = (self.pick(element.ops()), self.rng.usize(..size));
        Collective { id: self.id(), kind, element, op, root, len }
    }

    fn collective(&mut self, world: usize) {
        let call = self.call(world);
        let started = match (call.kind, self.rng.u8(..3)) {
            (Kind::AllreduceOne | Kind::Allgather, _) | (_, 0) => Vec::new(),
            (_, 1) => self.present(world),
            _ => self.some_members(world),
        };
        self.ready.extend(started.iter().map(|&rank| (rank, call.id)));
        self.push(Step::Collective { world, call, started });
    }

    /// Tells the senders of `world`, by a barrier, which of their messages have been received.
    fn refund(&mut self, world: usize) {
        self.wait_for_all();
        let call = Collective { kind: Kind::Barrier, ..self.call(world) };
        self.push(Step::Collective { world, call, started: Vec::new() });
        self.charged.retain(|link, _| link.0 != world);
        for message in self.unreceived.iter().filter(|message| message.world == world) {
            *self.charged.entry(link(message)).or_default() += cost(message);
        }
    }

    fn divide(&mut self, world: usize) {
        let (how, mut members) = (self.pick(Division::ALL), self.present(world));
        let mut cut = members.len();
        if matches!(how, Division::Split | Division::SplitOptional) {
            self.rng.shuffle(&mut members);
            cut = self.rng.usize(1..=cut);
        }
        let first = self.program.worlds.len();
        let parts = [&members[..cut], if how == Division::SplitOptional { &[] } else { &members[cut..] }];
        self.program.worlds.extend(parts.into_iter().filter(|part| !part.is_empty()).map(Vec::from));
        self.push(Step::Divide { world, how, into: (first..self.program.worlds.len()).collect() });
    }

    fn message(&mut self, world: usize) -> Message {
        let element = self.pick(Type::ALL);
        let bytes = match self.rng.u8(..16) {
            0 => EAGER_LIMIT - OVERHEAD - 8 + self.rng.usize(..=16),
            1 => self.rng.usize(EAGER_LIMIT..3 * EAGER_LIMIT),
            2..5 => self.rng.usize(..EAGER_LIMIT / 3),
            5..8 => self.rng.usize(..4096),
            _ => self.rng.usize(..80),
        };
        // Few tags make messages queue behind each other. The tags between these are for `own_tag`.
        let tag = if self.rng.bool() { self.rng.u32(..3) } else { self.rng.u32(1 << 20..) };
        let (from, to) = (self.member(world), self.member(world));
        Message { id: self.id(), world, from, to, tag, element, len: bytes / element.size() }
    }

    /// A tag that no other step uses.
    fn own_tag(&mut self) -> u32 {
        3 + self.id() as u32
    }

    /// Counts `message` against the eager limit, and says whether its `send` is sure not to wait.
    fn charge(&mut self, message: &Message) -> bool {
        let charged = self.charged.entry(link(message)).or_default();
        *charged += cost(message);
        *charged <= EAGER_LIMIT
    }

    /// Sends `message`, after those with its tag whose receives are posted.
    fn send(&mut self, message: Message) {
        while let Some(posted) = take_oldest(&mut self.unsent, &message) {
            self.send_posted(posted);
        }
        let is_eager = self.charge(&message);
        let started = self.rng.u8(..4) == 0 || !is_eager && (message.from == message.to || self.rng.bool());
        self.push(Step::Send { message, started });
        self.unreceived.push(message);
        if started {
            self.started_sends.push(message.id);
        } else if !is_eager {
            self.receive_all_like(&message);
        }
    }

    fn send_posted(&mut self, message: Message) {
        self.charge(&message);
        let started = self.rng.bool();
        self.push(Step::Send { message, started });
        self.ready.push((message.to, message.id + RECEIVE));
        if started {
            self.ready.push((message.from, message.id));
        }
    }

    fn receive(&mut self, message: Message) {
        let how = self.pick(Receive::ALL);
        self.push(Step::Recv { message, how });
        if how == Receive::Started {
            self.ready.push((message.to, message.id + RECEIVE));
        }
        if self.started_sends.contains(&message.id) {
            self.ready.push((message.from, message.id));
        }
    }

    fn receive_all_like(&mut self, like: &Message) {
        while let Some(message) = take_oldest(&mut self.unreceived, like) {
            self.receive(message);
        }
    }

    /// Starts the receive of a message that a later step sends.
    fn post_receive(&mut self, message: Message) {
        self.receive_all_like(&message);
        self.push(Step::Recv { message, how: Receive::Started });
        self.unsent.push(message);
    }

    /// Gives a message, chosen in no order, the receive or the send that it lacks.
    fn match_one(&mut self) {
        let Some(like) = self.rng.choice([&self.unreceived[..], &self.unsent].concat()) else { return };
        self.match_oldest_like(&like);
    }

    fn match_oldest_like(&mut self, like: &Message) {
        if let Some(message) = take_oldest(&mut self.unreceived, like) {
            self.receive(message);
        } else if let Some(message) = take_oldest(&mut self.unsent, like) {
            self.send_posted(message);
        }
    }

    /// Many short messages on one link.
    fn burst(&mut self, world: usize) {
        let Message { from, to, .. } = self.message(world);
        for _ in 0..self.rng.usize(..120) {
            let message = Message { from, to, len: self.rng.usize(..100), ..self.message(world) };
            self.send(message);
        }
    }

    fn ring(&mut self, world: usize) {
        let (members, tag) = (self.present(world), self.own_tag());
        let (shift, element) = (self.rng.usize(..members.len()), self.pick(Type::ALL));
        let mut messages = Vec::new();
        for (at, &from) in members.iter().enumerate() {
            let (drawn, to) = (self.message(world), members[(at + shift) % members.len()]);
            let len = drawn.len * drawn.element.size() / element.size();
            let message = Message { from, to, tag, element, len, ..drawn };
            self.charge(&message);
            messages.push(message);
        }
        self.push(Step::Ring(messages));
    }

    fn fan_in(&mut self, world: usize) {
        let like = Message { tag: self.own_tag(), ..self.message(world) };
        let mut messages = Vec::new();
        for _ in 0..self.rng.usize(1..6) {
            let message = Message { id: self.id(), from: self.member(world), ..like };
            let started = !self.charge(&message) || self.rng.bool();
            self.push(Step::Send { message, started });
            if started {
                self.ready.push((message.from, message.id));
            }
            messages.push(message);
        }
        self.push(Step::RecvAny(messages));
    }

    fn store(&mut self) {
        let entry = Entry { id: self.id(), owner: self.member(0), len: self.rng.usize(..3000) };
        self.push(Step::Put(entry));
        self.entries.push(entry);
        let (rank, entry) = (self.member(0), self.pick(&self.entries.clone()));
        self.push(Step::Get { rank, entry });
        if self.leaver.is_none() && self.rng.bool() {
            let collecting = self.some_members(0);
            self.push(Step::Fence { collecting, known: self.entries.clone() });
        }
    }

    fn wait_for_one(&mut self) {
        if !self.ready.is_empty() {
            let (rank, id) = self.ready.swap_remove(self.rng.usize(..self.ready.len()));
            let how = self.pick(Waiting::ALL);
            self.push(Step::Wait { rank, id, how });
        }
    }

    fn wait_for_all(&mut self) {
        while !self.ready.is_empty() {
            self.wait_for_one();
        }
    }

    /// One rank leaves with as many messages unreceived as the eager limit allows, and the others go on.
    fn early_exit(&mut self) {
        let leaver = self.member(0);
        // It owes nothing more only for a `send` that has returned.
        loop {
            let is_owed = |message: &&Message| {
                message.to == leaver || message.from == leaver && self.started_sends.contains(&message.id)
            };
            let unsent = self.unsent.iter().find(|message| [message.from, message.to].contains(&leaver));
            let Some(&like) = self.unreceived.iter().find(is_owed).or(unsent) else { break };
            self.match_oldest_like(&like);
        }
        let world = self.rng.usize(..self.program.worlds.len());
        let world = if self.program.worlds[world].contains(&leaver) { world } else { 0 };
        self.refund(world);
        for _ in 0..self.rng.usize(1..150) {
            let message = Message { from: leaver, ..self.message(world) };
            let charged = self.charged.get(&link(&message)).unwrap_or(&0);
            if message.to != leaver && charged + cost(&message) <= EAGER_LIMIT {
                self.charge(&message);
                self.push(Step::Send { message, started: false });
                self.unreceived.push(message);
            }
        }
        let how = self.pick(Exit::ALL);
        self.push(Step::Exit { rank: leaver, how });
        self.leaver = Some(leaver);
        for rank in self.some_members(0) {
            self.push(Step::AwaitExit { rank, leaver });
        }
        for _ in 0..20 {
            self.anything();
        }
    }

    fn end(&mut self) {
        while !self.unreceived.is_empty() || !self.unsent.is_empty() {
            self.match_one();
        }
        self.wait_for_all();
        if let Some(leaver) = self.leaver {
            self.push(Step::Miss { leaver });
        }
        for rank in self.present(0) {
            let how = if self.leaver.is_some() { Exit::Return } else { self.pick(Exit::ALL) };
            self.push(Step::Exit { rank, how });
        }
    }
}
