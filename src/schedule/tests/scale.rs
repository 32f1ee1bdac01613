//! How costs grow with the number of ranks, and the tables of `docs/scale.md`.

use super::costs::{Cluster, Costs};
use crate::schedule::{Blocks, Collective, Widths};

pub const F32: Widths = Widths { element: 4, partial: 4 };
pub const BF16: Widths = Widths { element: 2, partial: 4 };

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/scale.md");
const SIZES: [usize; 7] = [2, 8, 16, 64, 512, 2049, 4096];
const LARGE: usize = 4 << 20;

/// The call named `name` on a buffer of about `len` bytes, and its exact length. Roots are in the middle.
pub fn call(name: &str, size: usize, len: usize, widths: Widths) -> (Collective<'static>, usize) {
    let (block, root) = ((len / size / 8).max(1) * 8, size / 2);
    let (blocks, whole) = (Blocks::Equal(block), Blocks::Only { rank: root, len });
    match name {
        "barrier" => (Collective::Barrier, 0),
        "allreduce" => (Collective::Allreduce { len, widths }, len),
        "broadcast" => (Collective::Allgather { blocks: whole, in_place: true }, len),
        "reduce" => (Collective::ReduceScatter { blocks: whole, widths }, len),
        "allgather" => (Collective::Allgather { blocks, in_place: false }, block * size),
        "reduce_scatter" => (Collective::ReduceScatter { blocks, widths }, block * size),
        "gather" => (Collective::Gather { blocks, root }, block * size),
        "scatter" => (Collective::Scatter { blocks, root }, block * size),
        "alltoall" => (Collective::Alltoall { sends: blocks, receives: blocks }, block * size),
        "reduce_scatter_to_f32" => (Collective::ReduceScatterWidening { blocks, widths }, block * size),
        "scan" => (Collective::Scan { len, widths, inclusive: true }, len),
        _ => panic!("there is no call named {name}"),
    }
}

pub const LOGARITHMIC: [&str; 10] = [
    "barrier",
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "reduce_scatter",
    "gather",
    "scatter",
    "alltoall",
    "reduce_scatter_to_f32",
];

fn check_growth(size: usize, per_host: usize) {
    let (cluster, log) = (Cluster::new(size, per_host), size.ilog2() as usize);
    for name in LOGARITHMIC {
        // The larger length is one segment, and too much to be piggybacked.
        for len in [8, if name == "alltoall" { 64 * size } else { 192 << 10 }] {
            let Costs { steps, links, .. } = cluster.costs(call(name, size, len, F32).0);
            assert!(steps <= 4 * log, "{name} of {len} takes {steps} steps on {size} ranks");
            assert!(links <= 8 * log, "{name} of {len} takes {links} links on {size} ranks");
        }
    }
    // Its segments are shorter, and it is never piggybacked on an exchange of several levels.
    let Costs { steps, links, .. } = cluster.costs(call("scan", size, 8, F32).0);
    assert!(
        steps <= 4 * log && links <= 8 * log,
        "scan takes {steps} steps and {links} links on {size} ranks"
    );
}

#[test]
fn steps_and_links_grow_as_the_logarithm_of_the_ranks() {
    for (size, per_host) in [(64, 8), (65, 1), (100, 4), (129, 8), (257, 257), (513, 8)] {
        check_growth(size, per_host);
    }
}

#[test]
#[ignore = "full tier: needs an optimised build"]
fn steps_and_links_grow_as_the_logarithm_of_thousands_of_ranks() {
    for size in [1097, 2049, 3000, 4096] {
        [1, 8].into_iter().for_each(|per_host| check_growth(size, per_host));
    }
}

#[test]
fn a_large_reduction_on_ragged_hosts_keeps_within_its_scratch() {
    for (size, per_host, len) in [(6, 3, 40 << 20), (35, 7, 12 << 20)] {
        for name in ["allreduce", "reduce"] {
            Cluster::new(size, per_host).costs(call(name, size, len, BF16).0);
        }
    }
}

#[test]
fn hosts_combine_first_and_data_enters_a_host_once() {
    for (size, per_host) in [(16, 4), (64, 8), (128, 4)] {
        let (cluster, len) = (Cluster::new(size, per_host), 256 << 10);
        let costs = |name| cluster.costs(call(name, size, len, F32).0);
        let foreign = len - len * per_host / size;
        assert_eq!(costs("allreduce").host_sends, 2 * foreign);
        assert!(costs("reduce_scatter").host_sends < 2 * foreign);
        assert!(costs("reduce").host_sends < 2 * foreign);
        assert_eq!(costs("allgather").host_receives, foreign);
        assert_eq!(costs("broadcast").host_receives, len);
    }
}

/// [`Cluster::costs`] has the assertions.
#[test]
fn steps_fit_the_ring_and_scratch_is_bounded_however_many_share_a_host() {
    for (size, per_host) in [(2, 2), (8, 8), (10, 8), (16, 15), (32, 32), (33, 33), (34, 17), (66, 64)] {
        let cluster = Cluster::new(size, per_host);
        for name in ["allreduce", "reduce_scatter", "reduce_scatter_to_f32", "reduce", "allgather", "scan"] {
            cluster.costs(call(name, size, 3 << 20, BF16).0);
        }
    }
}

/// The calls of the page, and the least bytes that a rank and a host could send, in multiples of `n`.
const CALLS: [(&str, &str); 7] = [
    ("barrier", ""),
    ("allreduce", "2(p−1)/p, 2(h−1)/h"),
    ("allgather", "(p−1)/p, (h−1)/h"),
    ("broadcast", "1, 1"),
    ("reduce_scatter", "(p−1)/p, (h−1)/h"),
    ("gather", "1/p, 1/h"),
    ("alltoall", "(p−1)/p, 8(h−1)/h"),
];

/// The rows of both tables, as their cells, with a column for each of `sizes`.
fn rows(sizes: &[usize]) -> [Vec<Vec<String>>; 2] {
    let clusters = Vec::from_iter(sizes.iter().map(|&size| (size, Cluster::new(size, 8))));
    let (mut steps, mut bytes) = (Vec::new(), Vec::new());
    for (name, least) in CALLS {
        let lengths: &[_] =
            if name == "barrier" { &[("", 0)] } else { &[(", small", 8), (", large", LARGE)] };
        for &(label, len) in lengths {
            let mut step_row = vec![format!("{name}{label}")];
            let mut byte_row = vec![format!("{name}{label}"), least.to_string()];
            for (size, cluster) in &clusters {
                let (collective, len) = call(name, *size, len, F32);
                let costs = cluster.costs(collective);
                let times = |bytes: usize| bytes as f64 / len as f64;
                step_row.push(format!("{}, {}", costs.steps, costs.links));
                byte_row.push(format!("{:.2}, {:.2}", times(costs.rank_sends), times(costs.host_sends)));
            }
            steps.push(step_row);
            bytes.extend((len > 0).then_some(byte_row));
        }
    }
    [steps, bytes]
}

/// The page's counted rows: the lines between each table's rule and its bound or its end.
fn counted(page: &[String]) -> [std::ops::Range<usize>; 2] {
    ["| steps, links |", "| bytes per rank, per host |"].map(|head| {
        let start = page.iter().position(|line| line.starts_with(head)).expect("the page lacks a table") + 2;
        let is_counted = |line: &&String| line.starts_with('|') && !line.starts_with("| *");
        start..start + page[start..].iter().take_while(is_counted).count()
    })
}

fn check_page(sizes: &[usize]) {
    let mut page = Vec::from_iter(std::fs::read_to_string(PAGE).unwrap().lines().map(String::from));
    let selectors =
        rows(sizes).map(|rows| Vec::from_iter(rows.iter().map(|row| format!("| {} |", row.join(" | ")))));
    if sizes == SIZES && std::env::var_os("WRITE_SCALE").is_some() {
        for (lines, selector) in counted(&page).into_iter().zip(&selectors).rev() {
            page.splice(lines, selector.iter().cloned());
        }
        std::fs::write(PAGE, page.join("\n") + "\n").unwrap();
    }
    for (lines, selector) in counted(&page).into_iter().zip(selectors) {
        assert_eq!(lines.len(), selector.len(), "docs/scale.md is stale; it says how to rewrite it");
        for (line, row) in page[lines].iter().zip(selector) {
            assert!(
                line.starts_with(&row),
                "docs/scale.md is stale; it says how to rewrite it\n{line}\n{row}"
            );
        }
    }
}

#[test]
fn the_page_has_what_the_plans_give_up_to_64_ranks() {
    check_page(&SIZES[..4]);
}

#[test]
#[ignore = "full tier: needs an optimised build"]
fn the_page_has_what_the_plans_give_up_to_4096_ranks() {
    check_page(&SIZES);
}
