//! Compares two training runs.

use std::path::Path;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn::train::LearnerSummary;

/// Every number in a model, batch norm's statistics included.
pub fn weights(model: &impl Module) -> Vec<f64> {
    struct Collect(Vec<f64>);

    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.val().into_data().iter::<f64>());
        }
    }

    let mut collect = Collect(Vec::new());
    model.visit(&mut collect);
    collect.0
}

/// The metric that burn logged for each epoch of training, then for each of validation.
pub fn metric(directory: &Path, name: &str) -> Vec<f64> {
    let metrics = LearnerSummary::new(directory, &[name]).unwrap().metrics;
    metrics.train[0].entries.iter().chain(&metrics.valid[0].entries).map(|entry| entry.value).collect()
}

#[track_caller]
pub fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{what}: {actual:?}, not {expected:?}");
    let distance = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap();
    println!("{what}: the largest difference is {distance:.1e}");
    assert!(distance <= tolerance, "{what} differs by {distance:.1e}");
}
