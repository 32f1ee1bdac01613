//! The sweep's output: a table for people, or CSV for `benches/peers/compare`.

use std::io::{self, Write};

use super::args::Args;
use super::workload::Operation;
use crate::output::name;

pub struct Printer {
    csv: bool,
    ranks: usize,
}

impl Printer {
    /// Prints the heading.
    pub fn start(args: &Args, ranks: usize) -> io::Result<Self> {
        let mut out = io::stdout();
        if args.csv {
            writeln!(out, "op,ranks,bytes,us")?;
        } else {
            let transport = args
                .transport
                .map(|transport| format!(", transport {}", name(transport)))
                .unwrap_or_default();
            writeln!(out, "{ranks} rank(s), {}, {} API{transport}", name(args.element), name(args.api))?;
            if cfg!(debug_assertions) {
                writeln!(out, "This is a debug build: build with --release for times that mean something.")?;
            }
            writeln!(
                out,
                "GB/s is the buffer's size over the time; bus GB/s counts the bytes that a rank must receive.\n"
            )?;
            writeln!(
                out,
                "{:<15}{:>12}{:>14}{:>10}{:>10}",
                "op", "bytes", "µs per call", "GB/s", "bus GB/s"
            )?;
        }
        Ok(Self { csv: args.csv, ranks })
    }

    pub fn row(&self, operation: Operation, bytes: usize, seconds: f64) -> io::Result<()> {
        let (op, micros) = (name(operation), seconds * 1e6);
        if self.csv {
            return writeln!(io::stdout(), "{op},{},{bytes},{micros:.3}", self.ranks);
        }
        let rate = bytes as f64 / seconds / 1e9;
        let rates = match operation.traffic(self.ranks) {
            Some(traffic) => format!("{rate:>10.2}{:>10.2}", rate * traffic),
            None => format!("{:>10}{:>10}", "-", "-"),
        };
        writeln!(io::stdout(), "{op:<15}{bytes:>12}{micros:>14.2}{rates}")
    }
}
