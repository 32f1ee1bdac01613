//! Other systems do not say what threads wait for. `linux.rs` documents each item.

pub fn thread_id() -> u32 {
    0
}

pub enum SleepingThreads {}

impl SleepingThreads {
    pub fn find() -> Option<Self> {
        None
    }

    pub fn wakeable(&self) -> impl Iterator<Item = u32> {
        std::iter::empty()
    }

    pub fn have_not_run(&self) -> bool {
        false
    }
}
