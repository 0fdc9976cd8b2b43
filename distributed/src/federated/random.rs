//! Seeded draws that every release repeats, so that members agree on partitions and samples.

use std::f64::consts::TAU;

use hetr_graph::random::threefry;

pub struct Random {
    key: u64,
    count: u64,
}

impl Random {
    /// Draws for different purposes are independent, even of one seed.
    pub fn new(purpose: &[u8; 8], seed: u64, stream: u64) -> Self {
        Self { key: threefry(seed ^ u64::from_be_bytes(*purpose), stream), count: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.count += 1;
        threefry(self.key, self.count)
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, ((u128::from(self.bits()) * (last as u128 + 1)) >> 64) as usize);
        }
    }

    /// In `(0, 1]`.
    fn uniform(&mut self) -> f64 {
        ((self.bits() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    pub fn normal(&mut self) -> f64 {
        (-2.0 * self.uniform().ln()).sqrt() * (TAU * self.uniform()).cos()
    }

    /// The logarithm of a gamma variate, by Marsaglia and Tsang's method. For a small `shape` the
    /// variate itself would round to zero.
    pub fn log_gamma(&mut self, shape: f64) -> f64 {
        let d = shape + 2.0 / 3.0;
        loop {
            let x = self.normal();
            let v = (1.0 + x / (9.0 * d).sqrt()).powi(3);
            if v > 0.0 && self.uniform().ln() < 0.5 * x * x + d * (1.0 - v + v.ln()) {
                return (d * v).ln() + self.uniform().ln() / shape;
            }
        }
    }
}
