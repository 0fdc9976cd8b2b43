//! Dividing a data set among clients.

use std::collections::BTreeMap;

use hetr_runtime::{Error, Result};

use super::random::Random;

/// A rule that gives every sample to exactly one client, and every client at least one sample.
///
/// ```
/// use hetr::federated::Partition;
///
/// // One class for each of two clients.
/// let mut rows = Partition::Labels(1).split(["cat", "dog", "cat", "dog"], 2, 0)?;
/// rows.sort();
/// assert_eq!(rows, [[0, 2], [1, 3]]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Partition {
    /// Random parts, whose sizes differ by at most one.
    Iid,
    /// Sorts by label, cuts into this many even shards in all, and deals them out at random.
    Shards(usize),
    /// Divides each class in Dirichlet proportions of this concentration. The smaller it is, the
    /// fewer classes a client has.
    Dirichlet(f64),
    /// The same, but a class goes only to the clients that are still under the average size. Sizes
    /// then differ less, and classes more.
    BalancedDirichlet(f64),
    /// Gives each client this many classes, and divides each class evenly among those who have it.
    Labels(usize),
    /// Random parts whose sizes are log-normal, with this standard deviation of the logarithm.
    Unbalanced(f64),
}

impl Partition {
    /// The rows of each of `clients`, in ascending order, given the label of every row.
    pub fn split<L: Ord>(
        self,
        labels: impl IntoIterator<Item = L>,
        clients: usize,
        seed: u64,
    ) -> Result<Vec<Vec<usize>>> {
        let (mut by_label, mut len) = (BTreeMap::<L, Vec<usize>>::new(), 0);
        for label in labels {
            by_label.entry(label).or_default().push(len);
            len += 1;
        }
        let mut classes = Vec::from_iter(by_label.into_values());
        self.check(len, classes.len(), clients).map_err(|needs| {
            Error::Setting(format!(
                "{self:?} cannot divide {len} samples of {} classes among {clients} clients: it \
                 needs {needs}",
                classes.len()
            ))
        })?;
        let random = &mut Random::new(b"division", seed, 0);
        classes.iter_mut().for_each(|rows| random.shuffle(rows));
        let (mut parts, mut all) = (vec![Vec::new(); clients], classes.concat());
        match self {
            Self::Iid | Self::Unbalanced(_) => {
                let spread = if let Self::Unbalanced(spread) = self { spread } else { 0.0 };
                random.shuffle(&mut all);
                deal(&all, parts.iter_mut().map(|part| (part, spread * random.normal())));
            }
            Self::Shards(count) => {
                let mut shards = vec![Vec::new(); count];
                deal(&all, shards.iter_mut().map(|shard| (shard, 0.0)));
                random.shuffle(&mut shards);
                shards.iter().zip(0..).for_each(|(rows, at)| parts[at % clients].extend(rows));
            }
            Self::Dirichlet(concentration) | Self::BalancedDirichlet(concentration) => {
                let full = if let Self::Dirichlet(_) = self { len } else { len.div_ceil(clients) };
                for rows in &classes {
                    let open = parts.iter_mut().filter(|part| part.len() < full);
                    deal(rows, open.map(|part| (part, random.log_gamma(concentration))));
                }
            }
            Self::Labels(count) => {
                let held = choose_classes(classes.len(), clients, count, random);
                for (class, rows) in classes.iter().enumerate() {
                    let holders =
                        parts.iter_mut().zip(&held).filter(|holder| holder.1.contains(&class));
                    deal(rows, holders.map(|(part, _)| (part, 0.0)));
                }
            }
        }
        // Drawing again until no part is empty might never end.
        while let Some(empty) = parts.iter().position(Vec::is_empty) {
            let row = parts.iter_mut().max_by_key(|part| part.len()).and_then(Vec::pop);
            parts[empty].extend(row);
        }
        parts.iter_mut().for_each(|part| part.sort_unstable());
        Ok(parts)
    }

    fn check(self, len: usize, classes: usize, clients: usize) -> Result<(), &'static str> {
        let (holds, needs) = match self {
            _ if clients == 0 || clients > len => (false, "a client, and a sample for each"),
            Self::Iid => (true, ""),
            Self::Shards(count) => (
                (clients..=len).contains(&count),
                "a shard for each client, and a sample for each shard",
            ),
            Self::Dirichlet(alpha) | Self::BalancedDirichlet(alpha) => {
                ((1e-9..=1e9).contains(&alpha), "a concentration of 1e-9 to 1e9")
            }
            Self::Labels(count) => (
                count <= classes && count.saturating_mul(clients) >= classes,
                "a client for every class, and no more labels than there are classes",
            ),
            Self::Unbalanced(sigma) => ((0.0..=1e9).contains(&sigma), "a deviation of 0 to 1e9"),
        };
        if holds { Ok(()) } else { Err(needs) }
    }
}

/// Cuts `rows` in proportion to weights, which are given as logarithms.
fn deal<'a>(rows: &[usize], takers: impl Iterator<Item = (&'a mut Vec<usize>, f64)>) {
    let takers = Vec::from_iter(takers);
    let top = takers.iter().map(|taker| taker.1).fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = takers.iter().map(|taker| (taker.1 - top).exp()).sum();
    let (mut sum, mut start) = (0.0, 0);
    for (part, weight) in takers {
        // The last sum is the total, bit for bit, so no row is left over.
        sum += (weight - top).exp();
        let end = (sum * rows.len() as f64 / total).round() as usize;
        part.extend(&rows[start..end]);
        start = end;
    }
}

/// The classes of each client: its number modulo `classes`, what more it takes for every class to
/// have a client, and then others at random.
fn choose_classes(
    classes: usize,
    clients: usize,
    count: usize,
    random: &mut Random,
) -> Vec<Vec<usize>> {
    let of_client = |client: usize| {
        let mut own = Vec::from_iter((client % classes..classes).step_by(clients));
        let mut others = Vec::from_iter((0..classes).filter(|class| !own.contains(class)));
        random.shuffle(&mut others);
        own.extend(&others[..count - own.len()]);
        own
    };
    (0..clients).map(of_client).collect()
}
