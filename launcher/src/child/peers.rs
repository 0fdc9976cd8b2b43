//! How an accelerator that is being opened reaches the others of its kind.

use hetr_backends::{Error, Peers};
use hetr_comm::{Communicator, Transport};
use hetr_graph::Device;

use super::Setup;

pub struct Kin<'a, T> {
    communicator: &'a mut Communicator<T>,
    devices: &'a [Device],
    is_near: &'a [bool],
    ranks: Vec<usize>,
}

impl<'a, T: Transport> Kin<'a, T> {
    /// Unless the device is no accelerator, or the only one. The accelerators' own library encrypts
    /// nothing, so it links those of other hosts only on a trusted network.
    pub fn of(
        communicator: &'a mut Communicator<T>,
        Setup { devices, is_near, trusts_network, .. }: &'a Setup,
    ) -> Option<Self> {
        let own = &devices[communicator.rank()];
        let is_kin = |&rank: &usize| {
            devices[rank].kind() == own.kind() && (is_near[rank] || *trusts_network)
        };
        let ranks = Vec::from_iter((0..devices.len()).filter(is_kin));
        (own.is_accelerator() && ranks.len() > 1).then_some(Self {
            communicator,
            devices,
            is_near,
            ranks,
        })
    }
}

impl<T: Transport> Peers for Kin<'_, T> {
    fn devices(&self) -> Vec<Device> {
        self.ranks.iter().map(|&rank| self.devices[rank].clone()).collect()
    }

    fn position(&self) -> usize {
        self.ranks.partition_point(|&rank| rank < self.communicator.rank())
    }

    fn shares_host(&self, peer: usize) -> bool {
        self.is_near[self.ranks[peer]]
    }

    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (mut all, position) = (own.repeat(self.ranks.len()), self.position());
        let span = |peer: usize| peer * own.len()..(peer + 1) * own.len();
        let others = self.ranks.iter().enumerate().filter(|&(peer, _)| peer != position);
        let (sends, receives): (Vec<_>, Vec<_>) =
            others.map(|(peer, &rank)| ((rank, span(position)), (rank, span(peer)))).unzip();
        let exchanged = self.communicator.exchange_in(&mut &mut all[..], &sends, &receives);
        exchanged
            .map_err(|error| Error::Unavailable(format!("cannot reach the other GPUs: {error}")))?;
        Ok(all.chunks(own.len()).map(Vec::from).collect())
    }
}
