//! The tokens that may be drawn, and the ways to leave out unlikely ones.

/// Under the names that Transformers gives them, in the order in which it applies them.
#[derive(Clone, Copy, Debug)]
pub struct Truncation {
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub typical_p: f64,
    pub epsilon_cutoff: f64,
    pub eta_cutoff: f64,
}

impl Default for Truncation {
    /// Keeps every token.
    fn default() -> Self {
        Self {
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
        }
    }
}

/// At least one token, each with a weight above zero. They stand in the order of their ids, in which
/// logits that differ by rounding move a draw by no more than that.
pub struct Distribution(Vec<(u32, f64)>);

impl Distribution {
    /// `top` is the greatest of the logits, and finite.
    pub fn softmax(logits: &[f32], top: f32, temperature: f64) -> Self {
        let weight = |&logit: &f32| (f64::from(logit - top) / temperature).exp();
        Self((0..).zip(logits.iter().map(weight)).filter(|&(_, weight)| weight > 0.0).collect())
    }

    pub fn truncate(&mut self, truncation: &Truncation) {
        let Truncation { top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff } = *truncation;
        if (1..self.0.len()).contains(&top_k) {
            let mut weights = Vec::from_iter(self.weights());
            self.keep_from(*weights.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1);
        }
        if top_p < 1.0 {
            // Those below this weigh too little together to be needed, and need no sorting.
            let total = self.total();
            self.keep_from((1.0 - top_p) * total / self.0.len() as f64);
            self.keep_first(top_p * total, |weight| -weight);
        }
        if min_p > 0.0 {
            self.keep_from(min_p * self.greatest());
        }
        if typical_p < 1.0 {
            let (total, entropy) = (self.total(), self.entropy());
            self.keep_first(typical_p * total, |weight| ((weight / total).ln() + entropy).abs());
        }
        if epsilon_cutoff > 0.0 && epsilon_cutoff < 1.0 {
            self.keep_from(epsilon_cutoff * self.total());
        }
        if eta_cutoff > 0.0 && eta_cutoff < 1.0 {
            let least = eta_cutoff.min(eta_cutoff.sqrt() * (-self.entropy()).exp());
            self.keep_from(least * self.total());
        }
    }

    /// The token at which the probabilities add up to `share`.
    pub fn quantile(&self, share: f64) -> u32 {
        self.0[self.reaching(share * self.total())].0
    }

    fn weights(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|&(_, weight)| weight)
    }

    fn total(&self) -> f64 {
        self.weights().sum()
    }

    fn greatest(&self) -> f64 {
        self.weights().fold(0.0, f64::max)
    }

    fn entropy(&self) -> f64 {
        let total = self.total();
        self.weights().map(|weight| weight / total * (total.ln() - weight.ln())).sum()
    }

    /// Keeps the tokens that weigh at least `least`, or else the likeliest.
    fn keep_from(&mut self, least: f64) {
        let least = least.min(self.greatest());
        self.0.retain(|&(_, weight)| weight >= least);
    }

    /// Keeps the fewest tokens that weigh `goal` together, taken by the rising `rank` of their weights.
    fn keep_first(&mut self, goal: f64, rank: impl Fn(f64) -> f64) {
        self.0.sort_by(|a, b| rank(a.1).total_cmp(&rank(b.1)));
        self.0.truncate(self.reaching(goal) + 1);
        self.0.sort_by_key(|&(token, _)| token);
    }

    /// The first token with which the weights add up to `goal`, or else the last.
    fn reaching(&self, goal: f64) -> usize {
        let mut sum = 0.0;
        let reaches = |weight| {
            sum += weight;
            sum >= goal
        };
        self.weights().position(reaches).unwrap_or(self.0.len() - 1)
    }
}
