//! The devices among which one op exchanges its parts, as one of them sees it.
//!
//! The op is one event in the global order, and all members go through the same exchanges within
//! it, so it cannot deadlock any more than a transfer can.

use std::cell::Cell;

use hetr_graph::op::{Message, Reshape};
use hetr_graph::program::Sparse;
use hetr_graph::{Device, Emitter, Region, Type, Val};

use crate::placed::Assignment;

pub struct Group<'a, 'e> {
    pub emitter: &'e Emitter,
    pub assignment: &'a Assignment,
    /// This device in the op's mesh.
    pub member: usize,
    /// The mesh axes along which the others differ from it.
    pub axes: Vec<usize>,
    /// The next number for a transfer.
    pub numbers: &'a Cell<usize>,
}

impl<'e> Group<'_, 'e> {
    pub fn size(&self) -> usize {
        self.assignment.placement.mesh.count(&self.axes)
    }

    /// The place of this device.
    pub fn own(&self) -> usize {
        self.assignment.placement.mesh.position(self.member, &self.axes)
    }

    fn member_at(&self, place: usize) -> usize {
        self.assignment.placement.mesh.moved(self.member, &self.axes, place)
    }

    pub fn device(&self, place: usize) -> &Device {
        &self.assignment.placement.mesh.devices[self.member_at(place)]
    }

    /// What the device at `place` holds of an operand.
    pub fn region(&self, operand: usize, place: usize) -> Region {
        self.assignment.operands[operand].region(self.member_at(place))
    }

    /// One exchange, with at most one message to and one from each place. What is for this device
    /// itself or empty does not travel.
    pub fn exchange(
        &self,
        sends: Vec<(usize, Val<'e>)>,
        receives: Vec<(usize, Type)>,
        sparse: Option<Sparse>,
    ) -> Vec<Val<'e>> {
        let (emitter, transfer) = (self.emitter, self.numbers.replace(self.numbers.get() + 1));
        for &(place, value) in
            sends.iter().filter(|(place, x)| *place != self.own() && x.elements() > 0)
        {
            let to = self.device(place).clone();
            emitter.push(Message::Send { transfer, to, sparse }, &[value], Type::unit());
        }
        let kept = sends.iter().find(|(place, _)| *place == self.own());
        let receive = |(place, ty): (usize, Type)| match kept {
            Some(&(own, value)) if own == place => value,
            _ if ty.elements() == 0 => emitter.full(&ty, 0),
            _ => {
                let from = self.device(place).clone();
                emitter.push(Message::Receive { transfer, from, sparse }, &[], ty)
            }
        };
        receives.into_iter().map(receive).collect()
    }
}

/// `x`, computed at this point. Fusion would otherwise put off a running sum, and keep all its terms.
pub fn stored(x: Val<'_>) -> Val<'_> {
    x.emitter.push(Reshape {}, &[x], x.ty())
}
