//! The flags of `rankwise bench`.

use clap::ValueEnum;

use super::api::Api;
use super::workload::Operation;

/// What to time.
#[derive(clap::Args)]
pub struct Args {
    /// Ranks to start. Under a launcher, the launcher decides
    #[arg(short = 'n', long, default_value_t = 2, value_name = "N")]
    pub ranks: usize,
    /// How ranks exchange data [default: as RANKWISE_TRANSPORT says]
    #[arg(long)]
    pub transport: Option<Transport>,
    /// Operations to time
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "A,B",
        default_value = "allreduce,broadcast,barrier,allgather,allgatherv"
    )]
    pub ops: Vec<Operation>,
    /// Sizes of the whole buffer
    #[arg(long, value_delimiter = ',', value_name = "X,Y", default_value = "8,1024,32768,1048576,26214400")]
    pub bytes: Vec<usize>,
    /// The type of the elements
    #[arg(long, default_value = "f32")]
    pub element: ElementName,
    /// Which of the library's two worlds to call
    #[arg(long, default_value = "blocking")]
    pub api: Api,
    /// Print op,ranks,bytes,us instead of a table
    #[arg(long)]
    pub csv: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Transport {
    Auto,
    Shm,
    Tcp,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ElementName {
    F32,
    F16,
    Bf16,
}
