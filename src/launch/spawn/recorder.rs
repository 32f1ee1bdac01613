//! The supervisor's end of a spawned job: it records the ranks' output and endings, in place of printing them.

use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender},
    watch,
};

use crate::{
    Result,
    job::fault::Ending,
    launch::{
        console::Feedback,
        layout::Layout,
        protocol::{Event, Summary},
    },
    store::Store,
    text::escape,
};

/// A rank that has written this much to one stream waits until the parent takes it.
const UNREAD: usize = 8 << 20;

pub(in crate::launch) struct Recorder {
    pub id: String,
    pub parent: String,
    pub store: Store,
    /// What the parent asks for. It closes when the recorder is dropped.
    pub requests: Option<UnboundedReceiver<Feedback>>,
    pub(super) feedback: UnboundedSender<Feedback>,
    pub(super) record: watch::Sender<Record>,
}

pub(super) struct Record {
    pub ranks: Vec<RankRecord>,
    pub started: usize,
    /// How the job went, in words.
    pub summary: String,
    /// The job's status, once nothing is left of it.
    pub outcome: Option<Result<i32>>,
}

#[derive(Default)]
pub(super) struct RankRecord {
    pub host: String,
    pub pid: Option<u32>,
    /// Why its host could not start it.
    pub problem: Option<String>,
    pub ending: Option<Ending>,
    pub streams: [Unread; 2],
}

#[derive(Default)]
pub(super) struct Unread {
    pub bytes: Vec<u8>,
    /// The chunks that are acknowledged only when the bytes are taken.
    pub held: usize,
}

impl Record {
    pub fn new(layout: &Layout) -> Self {
        let ranks = layout.placements.iter().map(|placement| RankRecord {
            host: layout.hosts[placement.host].name.clone(),
            ..RankRecord::default()
        });
        Self { ranks: ranks.collect(), started: 0, summary: String::new(), outcome: None }
    }
}

impl Recorder {
    pub fn observe(&self, event: &Event, layout: &Layout) {
        self.record.send_modify(|record| match *event {
            Event::Started { rank, pid } if rank < record.ranks.len() => {
                record.started += usize::from(record.ranks[rank].pid.replace(pid).is_none());
            }
            Event::Failed { host, ref problem, .. } => {
                for (rank, _) in record
                    .ranks
                    .iter_mut()
                    .zip(&layout.placements)
                    .filter(|(_, placement)| placement.host == host)
                {
                    rank.problem.get_or_insert_with(|| escape(problem));
                }
            }
            Event::Output(source, ref chunk) if !chunk.is_empty() && source.rank < record.ranks.len() => {
                let unread = &mut record.ranks[source.rank].streams[source.stream as usize];
                unread.bytes.extend_from_slice(chunk);
                match unread.bytes.len() {
                    ..UNREAD => _ = self.feedback.send(Feedback::Written(source)),
                    _ => unread.held += 1,
                }
            }
            _ => {}
        });
    }

    pub fn ended(&self, rank: usize, ending: &Ending) {
        self.record.send_modify(|record| record.ranks[rank].ending = Some(ending.clone()));
    }

    pub fn publish_summary(self, summary: &Summary) {
        self.record.send_modify(|record| record.summary = summary.lines.join("; "));
    }
}
