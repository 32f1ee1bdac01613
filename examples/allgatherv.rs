//! Gathers parts whose lengths no rank knows beforehand.
//!
//! ```text
//! rankwise run -n 4 target/debug/examples/allgatherv
//! ```
//!
//! Each rank searches one stretch of numbers for primes, and all end up with the whole list.

use rankwise::blocking::World;

const STRETCH: usize = 25;

fn primes(numbers: std::ops::Range<usize>) -> Vec<usize> {
    numbers.filter(|&n| n > 1 && (2..=n.isqrt()).all(|factor| n % factor != 0)).collect()
}

fn main() -> rankwise::Result<()> {
    let mut world = World::init()?;
    let mine = primes(world.rank() * STRETCH..(world.rank() + 1) * STRETCH);

    let all = world.allgatherv(&mine)?;
    assert_eq!(all.part(world.rank()), mine);
    assert_eq!(all.as_slice(), primes(0..world.size() * STRETCH));

    // Once the counts are known to all, a gather can fill a buffer of the caller's.
    let squares: Vec<usize> = mine.iter().map(|prime| prime * prime).collect();
    let mut all_squares = vec![0; all.as_slice().len()];
    world.allgatherv_into(&squares, all.counts(), &mut all_squares)?;
    assert!(all_squares.iter().zip(all.as_slice()).all(|(&square, prime)| square == prime * prime));

    if world.rank() == 0 {
        println!("counts: {:?}", all.counts());
        println!("primes: {:?}", all.as_slice());
    }
    world.close()
}
