//! What the processes above this one show of how it was started.

use super::variables::Variables;
use crate::sys;

/// The kind of Slurm step that a process really runs in. Its variables may be those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// One of `srun`.
    Tasks,
    /// A batch script, the shell of `salloc`, or a login.
    Script,
}

impl Step {
    fn named(name: &str) -> Option<Self> {
        match name {
            "batch" | "interactive" | "extern" => Some(Self::Script),
            _ => name.starts_with(|first: char| first.is_ascii_digit()).then_some(Self::Tasks),
        }
    }

    /// From a title such as `slurmstepd: [12.batch]`.
    fn of_title(title: &str) -> Option<Self> {
        let (job_and_step, _) = title.strip_prefix("slurmstepd: [")?.split_once([']', ' '])?;
        Self::named(job_and_step.rsplit_once('.')?.1)
    }

    /// From paths such as `/slurm/job_12/step_batch/task_0`.
    fn of_control_groups(paths: &str) -> Option<Self> {
        paths.split(['/', '\n']).find_map(|folder| Self::named(folder.strip_prefix("step_")?))
    }
}

#[derive(Default)]
pub(super) struct Ancestry {
    /// The environments that our parent, its parent and so on began with, up to Slurm's daemon or one that is hidden.
    pub environments: Vec<Variables>,
    pub step: Option<Step>,
    /// Whether `environments` has every process between this one and the daemon of `step`.
    pub reaches_step: bool,
}

impl Ancestry {
    pub fn ours() -> Self {
        let (mut environments, mut unbroken) = (Vec::new(), true);
        for ancestor in sys::ancestors() {
            if let step @ Some(_) = Step::of_title(&ancestor.title) {
                return Self { environments, step, reaches_step: unbroken };
            }
            match ancestor.environment {
                Some(block) if unbroken => environments.push(Variables::from_block(&block)),
                _ => unbroken = false,
            }
        }
        // Many clusters hide other users' processes.
        Self { environments, step: Step::of_control_groups(&sys::control_groups()), reaches_step: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn titles_and_control_groups_name_the_step() {
        assert_eq!(Step::of_title("slurmstepd: [12.batch]\0\0"), Some(Step::Script));
        assert_eq!(Step::of_title("slurmstepd: [12.batch stepmgr]"), Some(Step::Script));
        assert_eq!(Step::of_title("slurmstepd: [12.0+1]"), Some(Step::Tasks));
        assert_eq!(Step::of_title("grep\0slurmstepd: [12.0]"), None);
        let second_version = "0::/system.slice/slurmstepd.scope/job_12/step_batch/user/task_0\n";
        assert_eq!(Step::of_control_groups(second_version), Some(Step::Script));
        assert_eq!(Step::of_control_groups("3:cpu:/\n2:freezer:/slurm/job_1/step_4\n"), Some(Step::Tasks));
        assert_eq!(Step::of_control_groups("0::/build/step_one\n"), None);
    }
}
