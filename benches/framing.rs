//! Frames on their own: `cargo bench --bench framing`.
//!
//! One thread drives both ends of a loopback connection, so this is the cost of a frame without any waiting.

use std::{
    hint::black_box,
    net::{TcpListener, TcpStream},
};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

#[path = "../src/transport"]
#[expect(unused, reason = "these modules are private to the library, and only a part of them is timed")]
mod transport {
    pub mod frame;
    mod step;
    pub mod tcp;
    pub(crate) use step::{Break, Step};
}

#[expect(unused, reason = "frames are timed as copies")]
#[path = "../src/sys/splice/portable.rs"]
mod splice;

mod signature {
    pub type Label = [u64; 3];
}

mod sys {
    pub use super::splice::{MORE, Splicer};
    pub const SEND: rustix::net::SendFlags = rustix::net::SendFlags::empty();
}

use transport::{Step, frame::Header, tcp::TcpLink};

fn header(criterion: &mut Criterion) {
    let header = Header::data([1, 2, 3], 4096);
    criterion.bench_function("header/encode and decode", |bencher| {
        bencher.iter(|| Header::decode(&black_box(black_box(header).encode())));
    });
}

fn linked() -> std::io::Result<[TcpLink; 2]> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let ends = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    Ok(ends.map(TcpLink::new))
}

fn frames(criterion: &mut Criterion) {
    let [mut near, mut far] = linked().expect("loopback works");
    let mut group = criterion.benchmark_group("tcp");
    // Several small frames share one read.
    for (burst, len) in [(1, 8), (16, 8), (1, 1 << 10), (1, 32 << 10), (1, 256 << 10)] {
        let (header, payload, mut arrived) = (Header::data([1, 2, 3], len), vec![1; len], vec![0; len]);
        group.throughput(Throughput::Bytes((burst * len) as u64));
        group.bench_function(BenchmarkId::new(format!("{burst} frames"), len), |bencher| {
            bencher.iter(|| {
                let (mut sent, mut received) = (0, 0);
                while received < burst {
                    while sent < burst
                        && near.send(&header, &payload).expect("the link is open") == Step::Done
                    {
                        sent += 1;
                    }
                    received += usize::from(
                        far.receive(&header, &mut arrived).expect("the link is open") == Step::Done,
                    );
                }
            });
        });
    }
}

criterion_group!(benches, header, frames);
criterion_main!(benches);
