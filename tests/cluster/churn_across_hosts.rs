//! The jobs of [`churn`], with each node on a host of its own. One falls silent by being unplugged from the switch.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    churn,
    harness::{Cluster, Ended, Running, ranks_run, this_test},
};

const HOSTS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

struct Nodes<'a> {
    cluster: &'a Cluster,
    dir: PathBuf,
    /// Until each has been waited for.
    launchers: Vec<Option<Running<'a>>>,
    unplugged: Vec<usize>,
}

impl Nodes<'_> {
    fn set_port(&self, node: usize, setting: &str) {
        self.cluster.sh("a", &format!("nsenter --target 1 --net ip link set to-{} {setting}", HOSTS[node]));
    }

    /// Makes the hosts ready for the next job.
    fn clear(self) {
        for &node in &self.unplugged {
            for (pid, _) in self.cluster.processes(HOSTS[node]) {
                let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
            }
            self.set_port(node, "master switch");
            self.cluster.sh(HOSTS[node], "ip neighbour flush all");
        }
        self.cluster.sh("a", "ip neighbour flush all");
        for launcher in self.launchers.into_iter().flatten() {
            launcher.wait();
        }
    }
}

impl churn::Hosts for Nodes<'_> {
    fn dir(&self) -> &Path {
        &self.dir
    }

    fn start(&mut self, options: &str, variables: [(&str, String); 3]) {
        let mut command =
            self.cluster.run(HOSTS[self.launchers.len()], &format!("{options} --addr a:29500 --wdir"));
        let launcher = self.cluster.start(command.arg(&self.dir).args(this_test()).envs(variables));
        self.launchers.push(Some(launcher));
    }

    fn kill(&mut self, node: usize) {
        self.launchers[node].as_ref().unwrap().signal(Signal::KILL);
    }

    fn silence(&mut self, node: usize) {
        self.set_port(node, "nomaster");
        self.unplugged.push(node);
    }

    fn log(&self) -> String {
        self.launchers[0].as_ref().unwrap().stream("err")
    }

    fn wait(&mut self, node: usize) -> Ended {
        self.launchers[node].take().unwrap().wait()
    }
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn no_healthy_rank_is_ended_while_hosts_come_and_go() {
    ranks_run(|| {
        churn::train();
        Ok(())
    });
    let cluster = Cluster::new(HOSTS.len());
    for seed in churn::seeds(4) {
        let dir = cluster.path(&format!("seed{seed}"));
        fs::create_dir(&dir).unwrap();
        let mut nodes = Nodes { cluster: &cluster, dir, launchers: Vec::new(), unplugged: Vec::new() };
        churn::run(seed, &mut nodes);
        nodes.clear();
    }
    cluster.assert_clean();
}
