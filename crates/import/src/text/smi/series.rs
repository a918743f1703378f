//! How each GPU's and each process's memory went, over however many samples.

use std::collections::BTreeMap;

use crate::text::smi::{MOST_ROWS, Smi};

const MOST_POINTS: usize = 256;

/// What a series is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub gpu: Option<u32>,
    /// Absent for the whole GPU.
    pub pid: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// Its number in the series, from 0.
    pub sample: u64,
    pub seconds: Option<f64>,
    pub bytes: u64,
}

/// The lowest sample of each stretch. Stretches double in length as the series grows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    pub points: Vec<Point>,
    pub count: u64,
    doublings: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples(pub BTreeMap<Subject, Series>);

impl Samples {
    pub(in crate::text) fn add_table(&mut self, table: &Smi) {
        for gpu in &table.gpus {
            self.add(Subject { gpu: Some(gpu.index), pid: None }, table.seconds, gpu.used);
        }
        for process in table.processes().iter().filter(|process| process.pid.is_some()) {
            self.add(Subject { gpu: process.gpu, pid: process.pid }, table.seconds, process.bytes);
        }
    }

    pub(in crate::text) fn add(&mut self, subject: Subject, seconds: Option<f64>, bytes: Option<u64>) {
        if let Some(bytes) = bytes.filter(|_| self.0.len() < MOST_ROWS || self.0.contains_key(&subject)) {
            self.0.entry(subject).or_default().add(seconds, bytes);
        }
    }
}

impl Series {
    fn add(&mut self, seconds: Option<f64>, bytes: u64) {
        let point = Point { sample: self.count, seconds, bytes };
        self.count += 1;
        match self
            .points
            .last_mut()
            .filter(|last| last.sample >> self.doublings == point.sample >> self.doublings)
        {
            Some(last) if bytes <= last.bytes => *last = point,
            Some(_) => (),
            None => self.points.push(point),
        }
        if self.points.len() > MOST_POINTS {
            let lower = |pair: &[Point]| pair.iter().rev().min_by_key(|point| point.bytes).copied();
            self.points = self.points.chunks(2).filter_map(lower).collect();
            self.doublings += 1;
        }
    }
}
